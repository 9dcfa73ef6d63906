"""Seconds until a workload has trained once on each of its lengths, each time in a new process.

eager    without Hotpass
cold     with an empty cache
restart  with the cache that the cold start left
later    what is compiled after that, in a run over many more lengths and a short last batch

The processes of --jobs workloads import torch and build their models at once. Then each is timed
alone. cuDNN's search is off, since it takes as long in eager.
"""

import argparse
import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from race import parse_workloads

RUNS = ("eager", "cold", "restart")


def train(name: str, run: str, options: argparse.Namespace) -> None:
    import torch
    from field import field
    from workloads import workloads

    device = "cuda" if torch.cuda.is_available() else "cpu"
    job = (workloads(device) | field(device))[name]
    if options.layers:
        job.config.num_hidden_layers = options.layers
        if getattr(job.config, "layer_types", None):
            job.config.layer_types = job.config.layer_types[:1] * options.layers
    model, generator = job.build(device), torch.Generator().manual_seed(1)
    torch.backends.cudnn.benchmark = False
    if options.use_cache:
        model.config.use_cache = True
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def one_round() -> None:
        for inputs in job.batches(device, generator):
            with job.precision(device):
                loss = job.loss(model, inputs)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()

    print("ready", flush=True)
    if not sys.stdin.readline():  # the benchmark has been stopped
        return
    began = time.perf_counter()
    if run != "eager":
        import hotpass

        hotpass.compile(model)
    one_round()
    print(f"{time.perf_counter() - began:.1f}", end="")
    if options.lengths and run == "restart":
        from hotpass._runtime.kernels import compiled_count

        before, graphs = compiled_count(), dict(torch._dynamo.utils.counters["stats"])
        job.lengths = tuple(range(17, 17 + options.lengths))
        one_round()
        job.batch, job.lengths = max(job.batch - 1, 2), (40,)
        one_round()
        traced = torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs["unique_graphs"]
        print(f"\t{compiled_count() - before} kernels, {traced} graphs", end="")


def launch(name: str, run: str, cache: str) -> subprocess.Popen:
    settings = {"HOTPASS_CACHE_DIR": cache, "HOTPASS_STRICT": "1"}
    settings["CUDA_CACHE_PATH"] = os.path.join(cache, "cuda-eager" if run == "eager" else "cuda")
    return subprocess.Popen(
        [sys.executable, *sys.argv, "--run", name, run],
        env=os.environ | settings,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def finish(child: subprocess.Popen) -> str:
    cell = child.communicate("go\n")[0]
    return "failed" if child.returncode else cell


def measure(names: list[str], runs: list[str]) -> Iterator[tuple[str, list[str]]]:
    with contextlib.ExitStack() as running:
        children = {}
        for name in names:
            cache = running.enter_context(tempfile.TemporaryDirectory())
            children[name] = [running.enter_context(launch(name, run, cache)) for run in runs]
        for child in itertools.chain(*children.values()):
            child.stdout.readline()
        for name in names:
            yield name, [finish(child) for child in children[name]]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", type=parse_workloads, help="as for race.py")
    parser.add_argument("--jobs", type=int, default=1, help="how many workloads are built at once")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--layers", type=int, help="another depth")
    parser.add_argument("--lengths", type=int, default=0, help="how many more lengths to train on")
    parser.add_argument("--use-cache", action="store_true", help="return a key-value cache")
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        return train(*options.run, options)
    failed = False
    print("workload", "layers", *options.runs, "later", sep="\t", flush=True)
    for first in range(0, len(options.workloads), options.jobs):
        for name, cells in measure(options.workloads[first : first + options.jobs], options.runs):
            print(name, options.layers or "-", *cells, sep="\t", flush=True)
            failed |= "failed" in cells
    sys.exit(failed)


if __name__ == "__main__":
    main()
