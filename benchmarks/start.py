"""Seconds until a workload has trained once on each of its lengths, each time in a new process.

eager    without Hotpass
cold     with an empty cache
restart  with the cache that the cold start left
later    what is compiled after that, in a run over many more lengths and a short last batch

All three processes of a workload import torch and build the model at once. Then they are timed in
turn. With --jobs, several workloads go side by side, which lengthens their starts a little.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

RUNS = ("eager", "cold", "restart")


def train(name: str, run: str, options: argparse.Namespace) -> None:
    import torch
    from workloads import workloads

    device = "cuda" if torch.cuda.is_available() else "cpu"
    job = workloads(device)[name]
    if options.layers:
        job.config.num_hidden_layers = options.layers
        if getattr(job.config, "layer_types", None):
            job.config.layer_types = job.config.layer_types[:1] * options.layers
    model, generator = job.build(device), torch.Generator().manual_seed(1)
    model.config.use_cache = options.use_cache
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def one_round() -> None:
        for inputs in job.batches(device, generator):
            with job.precision(device):
                loss = model(**inputs).loss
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


def measure(name: str) -> list[str]:
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as running:
        settings = {"HOTPASS_CACHE_DIR": cache, "HOTPASS_STRICT": "1"}
        settings["CUDA_CACHE_PATH"] = os.path.join(cache, "cuda")
        children = [
            running.enter_context(
                subprocess.Popen(
                    [sys.executable, *sys.argv, "--run", name, run],
                    env=os.environ | settings,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for run in RUNS
        ]
        for child in children:
            child.stdout.readline()
        cells = [child.communicate("go\n")[0] for child in children]
    pairs = zip(cells, children, strict=True)
    return ["failed" if child.returncode else cell for cell, child in pairs]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", help="names from race.py, with commas between them")
    parser.add_argument("--jobs", type=int, default=1, help="how many workloads run at once")
    parser.add_argument("--layers", type=int, help="another depth")
    parser.add_argument("--lengths", type=int, default=0, help="how many more lengths to train on")
    parser.add_argument("--use-cache", action="store_true", help="return a key-value cache")
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        return train(*options.run, options)
    names, failed = options.workloads.split(","), False
    print("workload", "layers", *RUNS, "later", sep="\t", flush=True)
    with ThreadPoolExecutor(options.jobs) as pool:
        for name, cells in zip(names, pool.map(measure, names), strict=True):
            print(name, options.layers or "-", *cells, sep="\t", flush=True)
            failed |= "failed" in cells
    sys.exit(failed)


if __name__ == "__main__":
    main()
