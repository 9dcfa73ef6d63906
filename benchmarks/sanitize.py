"""Trains a workload for two steps at reduced depth and batch, to be run under compute-sanitizer.

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --kernel-name kns=hotpass \\
        python benchmarks/sanitize.py roberta

Without torch's caching allocator, each buffer is an allocation whose bounds the sanitizer knows.
"""

import argparse

import torch
from workloads import workloads

import hotpass


def main() -> None:
    jobs = workloads("cuda")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workload", choices=jobs)
    parser.add_argument("--lengths", type=int, nargs="+", default=[499, 131])
    arguments = parser.parse_args()
    job = jobs[arguments.workload]
    job.config.num_hidden_layers, job.batch, job.lengths = 2, 2, tuple(arguments.lengths)
    model = hotpass.compile(job.build("cuda"))
    for inputs in job.batches("cuda", torch.Generator().manual_seed(1)):
        with job.precision("cuda"):
            loss = model(**inputs).loss
        loss.backward()
        print(f"loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
