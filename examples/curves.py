"""What the fine-tuning examples share."""

import sys
from collections.abc import Iterable

import torch


def compare_curves(eager: Iterable[float], compiled: Iterable[float], tolerance: float) -> None:
    """Prints two runs' losses side by side, and exits with an error if they part."""
    print(f"{'step':>4}{'eager':>10}{'hotpass':>10}{'gap':>10}")
    gaps = []
    for step, (wanted, got) in enumerate(zip(eager, compiled, strict=True), start=1):
        gaps.append(abs(got - wanted))
        print(f"{step:4}{wanted:10.4f}{got:10.4f}{gaps[-1]:10.1e}", flush=True)
    largest = torch.tensor(gaps).max().item()  # Unlike Python's max, this keeps a NaN.
    print(f"The largest gap is {largest:.1e}.")
    if not largest <= tolerance:
        sys.exit(f"The curves part by more than {tolerance}.")
