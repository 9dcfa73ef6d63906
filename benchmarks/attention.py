"""Times attention, forward plus backward, beside cuDNN, ATen's kernels and flex under Inductor.

Each peer runs the variants that it can. Workers compile side by side, and then time one at a time.
A time is the median over several runs of calls that are queued behind a busy GPU, so it leaves out
the host. A GPU's clock depends on what it has just run, so the contestants take turns in a shuffled
order. The last two columns are the fastest peer's time over each of ours.
"""

import argparse
import json
import math
import multiprocessing
import os
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import hotpass

LIBRARIES = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
OURS = (
    "kernel",
    "hotpass",
)  # our kernel alone, and with the libraries that may be timed against it
CONTESTANTS = (*OURS, *LIBRARIES, "flex")
LONGEST_WAIT = 1 << 32  # cycles of the GPU
Step = Callable[[], Any]


@dataclass(frozen=True)
class Variant:
    batch: int
    heads: int
    length: int
    width: int
    key_heads: int | None = None
    value_width: int | None = None
    mask: str | None = None
    score: str | None = None
    dropout: float = 0.0


VARIANTS = {
    "causal, 64": Variant(16, 12, 1024, 64, mask="causal"),
    "causal, 128, grouped": Variant(2, 32, 4096, 128, key_heads=8, mask="causal"),
    "causal, 256": Variant(4, 8, 4096, 256, key_heads=4, mask="causal"),
    "causal, 192 and 128": Variant(2, 16, 4096, 192, value_width=128, mask="causal"),
    "full, 40": Variant(4, 8, 4096, 40),
    "full, 64, short": Variant(64, 12, 197, 64),
    "full, 72": Variant(32, 16, 256, 72),
    "full, 128": Variant(4, 16, 4096, 128),
    "dropout, 64": Variant(32, 12, 512, 64, dropout=0.1),
    "padded, 64": Variant(32, 16, 512, 64, mask="padding"),
    "window, 128": Variant(2, 16, 8192, 128, mask="window"),
    "documents, 128": Variant(1, 16, 16384, 128, mask="documents"),
    "prefix, 64": Variant(8, 16, 2048, 64, mask="prefix"),
    "soft cap, 128": Variant(2, 16, 4096, 128, mask="causal", score="cap"),
    "alibi, 128": Variant(2, 16, 4096, 128, mask="causal", score="alibi"),
    "learned bias, 64": Variant(16, 12, 512, 64, score="bias"),
}


class Problem:
    """One variant's tensors, and its mask and score function in the forms that the peers take."""

    def __init__(self, variant: Variant) -> None:
        torch.manual_seed(0)
        self.variant = v = variant
        key_heads, value_width = v.key_heads or v.heads, v.value_width or v.width
        shapes = (v.heads, v.width), (key_heads, v.width), (key_heads, value_width)
        self.heads = [self._random(v.batch, v.length, *shape).transpose(1, 2) for shape in shapes]
        self.gradient = self._random(v.batch, v.length, v.heads, value_width)
        self.bias = self._random(v.heads, v.length, v.length) if v.score == "bias" else None
        self.learned = [x.requires_grad_() for x in (*self.heads, self.bias) if x is not None]
        self.slopes = 2.0 ** -torch.linspace(0.5, 8, v.heads, device="cuda")
        self.ends = torch.randint(v.length // 2, v.length, (v.batch,), device="cuda")
        self.documents = (torch.rand(v.length, device="cuda") < 1 / 1500).cumsum(0)

    @staticmethod
    def _random(*sizes: int) -> Tensor:
        return torch.randn(sizes, device="cuda", dtype=torch.bfloat16)

    def sees(self, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        match self.variant.mask:
            case "padding":
                return k < self.ends[b]
            case "window":
                return (k <= q) & (q - k < 1024)
            case "documents":
                return (k <= q) & (self.documents[q] == self.documents[k])
            case "prefix":
                return (k <= q) | (k < self.ends[b] // 2)
        return k <= q

    def modify(self, score: Any, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        if self.variant.score == "cap":
            return 50 * torch.tanh(score / 50)
        return score + (self.slopes[h] * (k - q) if self.bias is None else self.bias[h, q, k])

    def by_flex(self) -> Callable[..., Any]:
        v = self.variant
        if v.dropout:
            raise NotImplementedError("flex attention has no dropout")
        sizes = v.batch, None, v.length, v.length
        mask = (
            create_block_mask(lambda b, h, q, k: self.sees(b, h, q, k), *sizes) if v.mask else None
        )
        modify = (lambda s, b, h, q, k: self.modify(s, b, h, q, k)) if v.score else None

        def attend(*heads: Tensor) -> Tensor:
            out = flex_attention(*heads, modify, mask, enable_gqa=bool(v.key_heads))
            return out.transpose(1, 2)

        return attend

    def by_sdpa(self) -> Callable[..., Any]:
        """A mask or a fixed bias is made once, and is not timed."""
        v = self.variant
        if v.score == "cap":
            raise NotImplementedError("scaled_dot_product_attention has no soft cap")
        b, h, q, k = (
            torch.arange(size, device="cuda").view(-1, *[1] * (3 - axis))
            for axis, size in enumerate((v.batch, v.heads, v.length, v.length))
        )
        is_causal = v.mask == "causal" and not v.score
        mask = self.sees(b, h, q, k) if v.mask and not is_causal else None
        if v.score == "alibi":
            mask = self.modify(0, b, h, q, k).masked_fill(k > q, -math.inf).bfloat16()

        def attend(*heads: Tensor) -> Tensor:
            given = mask if self.bias is None else self.bias
            given = None if given is None else given[(None,) * (4 - given.dim())]
            return F.scaled_dot_product_attention(
                *heads, given, v.dropout, is_causal, enable_gqa=bool(v.key_heads)
            ).transpose(1, 2)

        return attend

    def step(self, contestant: str) -> Step:
        v = self.variant
        if contestant == "flex":
            attend = torch.compile(self.by_flex(), dynamic=False)
        elif contestant in OURS:
            os.environ["HOTPASS_SKIP"] = "attention-libraries" if contestant == "kernel" else ""
            needs_flex = v.score in ("cap", "alibi") or v.mask in ("window", "documents", "prefix")
            attend = self.by_flex() if needs_flex else self.by_sdpa()
            attend.__code__ = attend.__code__.replace()  # Graphs are kept for each code object.
            attend = hotpass.compile(attend, dynamic=False)
        else:
            attend = sdpa_kernel(LIBRARIES[contestant])(self.by_sdpa())
        return lambda: torch.autograd.grad(attend(*self.heads), self.learned, self.gradient)


def one_run(step: Step, calls: int) -> float:
    """Milliseconds for each call. The GPU waits until the host has queued them all."""
    cycles = calls * 1_500_000
    while cycles < LONGEST_WAIT:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(cycles)
        start.record()
        for _ in range(calls):
            step()
        end.record()
        is_ahead = not start.query()
        end.synchronize()
        if is_ahead:
            return start.elapsed_time(end) / calls
        cycles *= 2
    raise RuntimeError("the host never gets ahead of the GPU, so the step must wait for it")


def milliseconds(steps: dict[str, Step], calls: int = 8, runs: int = 9) -> dict[str, float]:
    times: dict[str, list[float]] = {contestant: [] for contestant in steps}
    for step in 3 * [*steps.values()]:  # with the GPU to itself, Hotpass now times the libraries
        step()
    for run in range(runs):
        for contestant in random.Random(run).sample([*steps], len(steps)):
            times[contestant].append(one_run(steps[contestant], calls))
    return {contestant: statistics.median(each) for contestant, each in times.items()}


def prepare(problem: Problem, contestants: list[str]) -> dict[str, Step]:
    """Leaves out the peers that do not take the variant."""
    steps = {}
    for contestant in contestants:
        try:
            step = problem.step(contestant)
            for _ in range(2):
                step()
            steps[contestant] = step
        except RuntimeError:
            if contestant in OURS:
                raise
    return steps


def work(names: list[str], contestants: list[str], all_ready: Any, turn: Any) -> dict[str, Any]:
    torch._dynamo.config.recompile_limit = len(VARIANTS)
    try:
        prepared = {name: prepare(Problem(VARIANTS[name]), contestants) for name in names}
        torch.cuda.synchronize()
    finally:
        all_ready.wait()
    with turn:
        return {name: milliseconds(steps) for name, steps in prepared.items()}


def table_of(times: dict[str, dict[str, float]]) -> dict[str, Any]:
    """As benchmarks/record.json holds it."""
    rows: list[list[str]] = []
    ratios: dict[str, list[float]] = {ours: [] for ours in OURS}
    for name, row in times.items():
        best = min((time for c, time in row.items() if c not in OURS), default=None)
        own = {ours: best / row[ours] for ours in OURS if best and ours in row}
        for ours, ratio in own.items():
            ratios[ours].append(ratio)
        cells = [f"{row[c]:.3f}" if c in row else "" for c in CONTESTANTS]
        rows.append([name, *cells, *(f"{own[c]:.2f}x" if c in own else "" for c in OURS)])
    means = [f"{statistics.geometric_mean(each):.2f}x" if each else "" for each in ratios.values()]
    rows.append(["Geometric mean", *[""] * len(CONTESTANTS), *means])
    return {
        "commands": ["python benchmarks/attention.py"],
        "machine": f"{torch.cuda.get_device_name()}, torch {torch.__version__}",
        "columns": ["Variant", *(f"{c}, ms" for c in CONTESTANTS), *(f"peer / {c}" for c in OURS)],
        "rows": rows,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the variants whose names contain this")
    parser.add_argument("--contestants", default=",".join(CONTESTANTS))
    parser.add_argument("--jobs", type=int, default=8, help="workers")
    parser.add_argument("--record", type=Path, help="also write the table to this JSON file")
    arguments = parser.parse_args()
    names = [name for name in VARIANTS if arguments.only in name]
    jobs = min(arguments.jobs, len(names))
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(jobs) as pool:
        shared = arguments.contestants.split(","), manager.Barrier(jobs), manager.Lock()
        shares = pool.starmap(work, [(names[k::jobs], *shared) for k in range(jobs)], chunksize=1)
    times = {name: row for share in shares for name, row in share.items()}
    table = table_of({name: times[name] for name in names})
    for name, *cells in (table["columns"], *table["rows"]):
        print(f"{name:22}" + "".join(f"{cell:>15}" for cell in cells))
    if arguments.record:
        arguments.record.write_text(json.dumps(table, indent=1) + "\n")


if __name__ == "__main__":
    main()
