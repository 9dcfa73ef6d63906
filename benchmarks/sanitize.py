"""Trains a workload for two steps at reduced depth and batch, to be run under compute-sanitizer.

docs/gpus.md has the commands.
"""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from workloads import workloads

import hotpass


def float32_matmuls() -> list[Callable]:
    """Executors that keep cuBLAS to float32, and so to kernels that use no tensor cores."""

    def executor(operator: Any) -> Callable:
        def multiply(*args: Any, **kwargs: Any) -> torch.Tensor:
            wide = [x.float() if torch.is_tensor(x) and x.is_floating_point() else x for x in args]
            return operator(*wide, **kwargs).to(args[0].dtype)

        return hotpass.executor(operator)(multiply)

    aten = torch.ops.aten
    return [executor(operator.default) for operator in (aten.mm, aten.addmm, aten.bmm)]


def main() -> None:
    jobs = workloads("cuda")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workload", choices=jobs)
    parser.add_argument("--lengths", type=int, nargs="+", default=[499, 131])
    parser.add_argument("--float32-matmuls", action="store_true")
    arguments = parser.parse_args()
    job = jobs[arguments.workload]
    job.config.num_hidden_layers, job.batch, job.lengths = 2, 2, tuple(arguments.lengths)
    model = hotpass.compile(
        job.build("cuda"), executors=float32_matmuls() if arguments.float32_matmuls else None
    )
    for inputs in job.batches("cuda", torch.Generator().manual_seed(1)):
        with job.precision("cuda"):
            loss = model(**inputs).loss
        loss.backward()
        print(f"loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
