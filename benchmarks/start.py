"""Seconds until a workload has trained once on each of its lengths, each time in a new process.

eager    without Hotpass
cold     with an empty cache
restart  with the cache that the cold start left
later    kernels compiled after that, in a run over many more lengths and a short last batch
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time


def train(name: str, layers: int | None, compiled: bool, lengths: int) -> None:
    import torch
    from workloads import workloads

    device = "cuda" if torch.cuda.is_available() else "cpu"
    job = workloads(device)[name]
    if layers:
        job.config.num_hidden_layers = layers
        if getattr(job.config, "layer_types", None):
            job.config.layer_types = job.config.layer_types[:1] * layers
    model, generator = job.build(device), torch.Generator().manual_seed(1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def one_round() -> None:
        for inputs in job.batches(device, generator):
            with job.precision(device):
                loss = model(**inputs).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()

    began = time.perf_counter()
    if compiled:
        import hotpass

        hotpass.compile(model)
    one_round()
    print(f"{time.perf_counter() - began:.1f}", end="")
    if lengths:
        from hotpass._kernels import compiled_count

        before, graphs = compiled_count(), dict(torch._dynamo.utils.counters["stats"])
        job.lengths = tuple(range(17, 17 + lengths))
        one_round()
        job.batch, job.lengths = max(job.batch - 1, 2), (40,)
        one_round()
        traced = torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs["unique_graphs"]
        print(f"\t{compiled_count() - before} kernels, {traced} graphs", end="")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workload")
    parser.add_argument("--layers", type=int, help="another depth")
    parser.add_argument("--lengths", type=int, default=0, help="how many more lengths to train on")
    parser.add_argument("--run", choices=["eager", "cold", "restart"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.run:
        lengths = arguments.lengths if arguments.run == "restart" else 0
        return train(arguments.workload, arguments.layers, arguments.run != "eager", lengths)
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"HOTPASS_CACHE_DIR": cache, "HOTPASS_STRICT": "1"}
        cells = [
            subprocess.check_output(
                [sys.executable, *sys.argv, "--run", run], env=environment, text=True
            )
            for run in ("eager", "cold", "restart")
        ]
    print("workload", "layers", "eager", "cold", "restart", "later", sep="\t")
    print(arguments.workload, arguments.layers or "-", *cells, sep="\t")


if __name__ == "__main__":
    main()
