"""Times a linear recurrence alone, forward and backward, in bfloat16 on a GPU.

The contestants take turns. `step` includes the host, and `kernels` is the GPU's own time. The error
is the largest over the output and all gradients, relative to the norm of a float64 run.
flash-linear-attention takes minutes to tune itself, and runs Mamba2's recurrence as `simple_gla`.
"""

import argparse
import importlib.util
import statistics
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from timing import mean_milliseconds
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import hotpass
from hotpass.recurrence import linear_recurrence

ROUNDS, STEPS = 5, 10


class Shape(NamedTuple):
    delta_rule: bool
    batch: int
    length: int
    key_heads: int
    heads: int
    key_width: int
    value_width: int


# Each has 8,192 tokens.
SHAPES = {
    "delta-1x8192": Shape(True, 1, 8192, 16, 16, 128, 128),  # Qwen3.5 0.8B
    "delta-4x2048": Shape(True, 4, 2048, 16, 16, 128, 128),
    "delta-grouped": Shape(True, 1, 8192, 16, 32, 128, 128),  # Qwen3-Next
    "mamba2": Shape(False, 2, 4096, 1, 48, 128, 64),  # Granite 4 tiny
}


def ours(shape: Shape) -> Callable:
    return lambda *inputs: linear_recurrence(*inputs, delta_rule=shape.delta_rule)[0]


def with_fla(shape: Shape) -> Callable:
    from fla.ops import chunk_gated_delta_rule, chunk_simple_gla

    def run(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        if shape.delta_rule:
            return chunk_gated_delta_rule(q, k, v, log_decay, beta, scale=1.0)[0]
        q, k = (x.repeat_interleave(shape.heads // shape.key_heads, 2) for x in (q, k))
        return chunk_simple_gla(q, k, (v * beta[..., None]).to(v.dtype), log_decay, scale=1.0)[0]

    return run


CONTESTANTS: dict[str, Callable[[Shape], Callable]] = {
    "hotpass": lambda shape: hotpass.compile(ours(shape), dynamic=False),
    "fla": with_fla,
    "eager": ours,
}


def make_inputs(shape: Shape, device: str) -> tuple[list[Tensor], Tensor]:
    def random(*sizes: int) -> Tensor:
        return torch.randn(shape.batch, shape.length, *sizes, device=device)

    q, k = (F.normalize(random(shape.key_heads, shape.key_width), dim=-1) for _ in "qk")
    v, tangent = (random(shape.heads, shape.value_width) for _ in range(2))
    inputs = [x.bfloat16() for x in (q, k, v)]
    inputs += [F.logsigmoid(random(shape.heads) + 3), random(shape.heads).sigmoid()]
    return [x.requires_grad_() for x in inputs], tangent.bfloat16()


def step(function: Callable, inputs: list[Tensor], tangent: Tensor) -> list[Tensor]:
    out = function(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, tangent)]


def error_of(function: Callable, shape: Shape, inputs: list[Tensor], tangent: Tensor) -> float:
    wide = [x.detach().double().requires_grad_() for x in inputs]
    pairs = zip(
        step(function, inputs, tangent), step(ours(shape), wide, tangent.double()), strict=True
    )
    return max(((got - want).norm() / want.norm()).item() for got, want in pairs)


def kernel_microseconds(function: Callable, inputs: list[Tensor], tangent: Tensor) -> Counter[str]:
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        step(function, inputs, tangent)
        torch.cuda.synchronize()
    times: Counter[str] = Counter()
    for event in recorded.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            times[event.name] += event.device_time
    return times


def race(title: str, functions: dict[str, Callable], inputs: list[Tensor], tangent: Tensor) -> None:
    rounds = [
        [mean_milliseconds(partial(step, f, inputs, tangent), STEPS) for f in functions.values()]
        for _ in range(ROUNDS)
    ]
    for (name, function), times in zip(functions.items(), zip(*rounds, strict=True), strict=True):
        kernels = kernel_microseconds(function, inputs, tangent)
        print(
            f"{title:14} {name:8} step {statistics.median(times):6.3f} ms"
            f"  kernels {kernels.total() / 1000:6.3f} ms"
        )
        for kernel, time in kernels.most_common(12):
            print(f"{time:30.0f} us  {kernel[:64]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = ["hotpass", "fla"] if importlib.util.find_spec("fla") else ["hotpass"]
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=usual)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")

    print(torch.cuda.get_device_name())
    for title in options.shapes:
        torch.manual_seed(0)
        shape = SHAPES[title]
        inputs, tangent = make_inputs(shape, "cuda")
        functions = {name: CONTESTANTS[name](shape) for name in options.contestants}
        for name, function in functions.items():
            print(f"{title:14} {name:8} error {error_of(function, shape, inputs, tangent):.4f}")
        race(title, functions, inputs, tangent)


if __name__ == "__main__":
    main()
