"""Times our GEMM for Hopper beside cuBLASLt, alone and with the work that follows it.

The shapes are those of the race's jobs. A plain row is one GEMM. In a fused row, "library" is
cuBLASLt and then a generated kernel. Each form runs from a CUDA graph for `--seconds`, twice and
in turn with the other, so that the GPU reaches its power limit; the second time counts.
"""

import argparse
import json
import multiprocessing
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import hotpass

SKIPS = {"library": "hopper-gemm,replay", "ours": "gemm-library,replay"}
CALLS_IN_GRAPH = 8
Step = Callable[[], Any]


@dataclass(frozen=True)
class Problem:
    """A linear layer from `inputs` to `outputs` features."""

    form: str
    tokens: int
    inputs: int
    outputs: int


def forms(problem: Problem) -> dict[str, Step]:
    def new(*sizes: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(sizes, device="cuda", dtype=dtype)

    tokens, inputs, outputs = problem.tokens, problem.inputs, problem.outputs
    x, w, b = new(tokens, inputs), new(outputs, inputs) * inputs**-0.5, new(outputs)
    other = new(tokens, outputs) if outputs < 20_000 else None
    turned = w.T.contiguous()
    stream = other.float() if problem.form == "residual and norm" else None
    cos, sin = new(tokens, 1, 128), new(tokens, 1, 128)

    def gelu() -> Any:
        h = F.linear(x, w, b)
        return h, F.gelu(h)

    def gelu_gradient() -> Any:
        gradient = torch.ops.aten.gelu_backward(x @ turned, other)
        return gradient, gradient.sum(0)

    def swiglu() -> Any:
        up = x @ w.T
        return up, F.silu(other) * up

    def rope() -> Any:
        heads = (x @ w.T).unflatten(1, (-1, 128))
        return heads * cos + torch.cat([-heads[..., 64:], heads[..., :64]], -1) * sin

    def norm() -> Any:
        total = stream + F.linear(x, w, b)
        return total, F.layer_norm(total, (outputs,)).bfloat16()

    def dropout() -> Any:
        total = other + F.dropout(F.linear(x, w, b), 0.1)
        return total, F.layer_norm(total, (outputs,))

    def head() -> Any:
        logits = x @ w.T
        peak = logits.float().amax(1, keepdim=True)
        return logits, peak + (logits.float() - peak).exp().sum(1, keepdim=True).log()

    return {
        "forward": lambda: x @ w.T,
        "input gradient": lambda: other @ w,
        "weight gradient": lambda: other.T @ x,
        "bias and GELU": gelu,
        "GELU and bias gradients": gelu_gradient,
        "SwiGLU": swiglu,
        "RoPE": rope,
        "residual and norm": norm,
        "dropout, residual and norm": dropout,
        "log-sum-exp": head,
    }


LAYERS = (
    (16384, 768, 768),
    (16384, 768, 3072),
    (4096, 2048, 8192),
    (8192, 5120, 5120),
    (8192, 5120, 13824),
)
PLAIN = ("forward", "input gradient", "weight gradient")
PROBLEMS = (
    *(Problem(form, *layer) for layer in LAYERS for form in PLAIN),
    Problem("bias and GELU", 16384, 768, 3072),
    Problem("GELU and bias gradients", 16384, 768, 3072),
    Problem("residual and norm", 16384, 768, 768),
    Problem("residual and norm", 16384, 3072, 768),
    Problem("log-sum-exp", 16384, 768, 32768),
    Problem("log-sum-exp", 16384, 768, 50257),
    Problem("bias and GELU", 4096, 2048, 8192),
    Problem("GELU and bias gradients", 4096, 2048, 8192),
    Problem("dropout, residual and norm", 4096, 2048, 2048),
    Problem("SwiGLU", 8192, 5120, 13824),
    Problem("RoPE", 8192, 5120, 5120),
)


def prepare(problem: Problem) -> dict[str, torch.cuda.CUDAGraph]:
    function = forms(problem)[problem.form]
    graphs = {}
    for contestant, skipped in SKIPS.items():
        os.environ["HOTPASS_SKIP"] = skipped
        torch.compiler.reset()
        compiled = hotpass.compile(function, dynamic=False)
        compiled()
        graphs[contestant] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[contestant]):
            for _ in range(CALLS_IN_GRAPH):
                compiled()
        graphs[contestant].function = function  # It holds the operands.
    return graphs


def microseconds(graph: torch.cuda.CUDAGraph, seconds: float) -> float:
    torch.cuda.synchronize()
    start, replays = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        for _ in range(4):
            graph.replay()
        torch.cuda.synchronize()
        replays += 4
    return 1e6 * elapsed / (replays * CALLS_IN_GRAPH)


def work(problems: list[Problem], seconds: float, all_ready: Any, turn: Any) -> dict[Problem, Any]:
    try:
        prepared = {problem: prepare(problem) for problem in problems}
        torch.cuda.synchronize()
    finally:
        all_ready.wait()
    with turn:
        return {
            problem: {c: microseconds(graphs[c], seconds) for c in 2 * [*SKIPS]}
            for problem, graphs in prepared.items()
        }


def table_of(times: dict[Problem, dict[str, float]]) -> dict[str, Any]:
    """As benchmarks/record.json holds it."""
    rows = []
    for p, row in times.items():
        rate = 2e-6 * p.tokens * p.inputs * p.outputs / row["ours"]
        figures = [f"{figure:.0f}" for figure in (row["library"], row["ours"], rate)]
        shape = f"{p.tokens}, {p.inputs}, {p.outputs}"
        rows.append([p.form, shape, *figures, f"{row['library'] / row['ours']:.2f}x"])
    return {
        "commands": ["python benchmarks/gemm.py"],
        "machine": f"{torch.cuda.get_device_name()}, torch {torch.__version__}",
        "columns": ["Work", "Tokens, in, out", "Library, µs", "Ours, µs", "TFLOP/s", "Speedup"],
        "rows": rows,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the forms whose names contain this")
    parser.add_argument("--seconds", type=float, default=0.5, help="of each of the two turns")
    parser.add_argument("--jobs", type=int, default=8, help="workers")
    parser.add_argument("--record", type=Path, help="also write the table to this JSON file")
    arguments = parser.parse_args()
    problems = [problem for problem in PROBLEMS if arguments.only in problem.form]
    jobs = min(arguments.jobs, len(problems))
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(jobs) as pool:
        shared = arguments.seconds, manager.Barrier(jobs), manager.Lock()
        shares = pool.starmap(work, [(problems[k::jobs], *shared) for k in range(jobs)], 1)
    times = {problem: row for share in shares for problem, row in share.items()}
    table = table_of({problem: times[problem] for problem in problems})
    for form, shape, *cells in (table["columns"], *table["rows"]):
        print(f"{form:28}{shape:20}" + "".join(f"{cell:>13}" for cell in cells))
    if arguments.record:
        arguments.record.write_text(json.dumps(table, indent=1, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main()
