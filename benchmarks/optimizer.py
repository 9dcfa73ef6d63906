"""Milliseconds to clip a workload's gradients and step AdamW: torch's fused kernels, and compiled.

The learning rate changes at every step.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from workloads import workloads

import hotpass


def measure(model: torch.nn.Module, compile: Callable, device: str) -> tuple[float, float]:
    """The seconds of the first step, and the median milliseconds of later ones."""
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, fused=True)
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)

    @compile
    def update() -> None:
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()

    def seconds(steps: int) -> float:
        began = time.perf_counter()
        for _ in range(steps):
            optimizer.param_groups[0]["lr"] *= 0.999
            update()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - began) / steps

    return seconds(1), 1e3 * statistics.median(seconds(10) for _ in range(5))


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    jobs = workloads(device)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=jobs)
    print("workload", "fused_ms", "hotpass_ms", "share", "cold_s", sep="\t")
    for name in parser.parse_args().workloads:
        model = jobs[name].build(device)
        _, fused = measure(model, lambda function: function, device)
        cold, ours = measure(model, hotpass.compile, device)
        print(name, *(f"{x:.2f}" for x in (fused, ours, ours / fused, cold)), sep="\t", flush=True)


if __name__ == "__main__":
    main()
