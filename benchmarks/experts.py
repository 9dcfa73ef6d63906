"""Times one mixture-of-experts layer, forward and backward, in bfloat16 on a GPU.

The layer is the one of transformers' Qwen3-MoE, with its router. Only the experts' GEMMs count
as work. The contestants take turns, and each is checked against a float64 loop over the experts:
the error is the largest over the output and all gradients, relative to the norm.
"""

import argparse
import copy
import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from timing import mean_milliseconds
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import hotpass

CONTESTANTS: dict[str, Callable] = {
    "hotpass": hotpass.compile,
    "inductor": torch.compile,
    "eager": lambda layer: layer,
}
ROUNDS, STEPS = 7, 10


class Layer(Qwen3MoeSparseMoeBlock):
    """Also gives the experts that it chose, since a rounding can tip that choice."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        _, gates, chosen = self.gate(x)
        return self.experts(x, chosen, gates), chosen


def step(layer: nn.Module, x: Tensor, tangent: Tensor) -> tuple[list[Tensor], Tensor]:
    y, chosen = layer(x)
    return [y, *torch.autograd.grad(y, [x, *layer.parameters()], tangent)], chosen


def exact_step(layer: nn.Module, x: Tensor, tangent: Tensor, chosen: Tensor) -> list[Tensor]:
    inputs = [t.detach().double().requires_grad_() for t in (x, *layer.parameters())]
    x, first, second, router = inputs
    gates = F.linear(x, router).gather(1, chosen).softmax(-1)
    tokens, results = [], []
    for expert, (up, down) in enumerate(zip(first, second, strict=True)):
        rows, choice = torch.where(chosen == expert)
        gate, value = F.linear(x[rows], up).chunk(2, -1)
        tokens.append(rows)
        results.append(F.linear(F.silu(gate) * value, down) * gates[rows, choice, None])
    y = torch.zeros_like(x).index_add(0, torch.cat(tokens), torch.cat(results))
    return [y, *torch.autograd.grad(y, inputs, tangent.double())]


def error_of(layer: nn.Module, x: Tensor, tangent: Tensor) -> float:
    results, chosen = step(layer, x, tangent)
    pairs = zip(results, exact_step(layer, x, tangent, chosen), strict=True)
    return max(((got - want).norm() / want.norm()).item() for got, want in pairs)


def print_kernels(layer: nn.Module, x: Tensor, tangent: Tensor) -> None:
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        step(layer, x, tangent)
        torch.cuda.synchronize()
    for event in recorded.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            print(f"{event.device_time:9.0f} us  {event.name[:80]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=CONTESTANTS)
    sizes = {"tokens": 24576, "width": 1536, "expert-width": 256, "experts": 128, "top-k": 8}
    for name, size in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=size, help=f"default: {size}")
    parser.add_argument("--kernels", action="store_true", help="also list each one's kernels")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")

    config = Qwen3MoeConfig(
        hidden_size=options.width,
        moe_intermediate_size=options.expert_width,
        num_experts=options.experts,
        num_experts_per_tok=options.top_k,
        norm_topk_prob=True,
        experts_implementation="grouped_mm",
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        layer = Layer(config).bfloat16()
        x, tangent = torch.randn(2, options.tokens, options.width, dtype=torch.bfloat16)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=parameter.size(-1) ** -0.5)
    x.requires_grad_()

    layers = {name: CONTESTANTS[name](copy.deepcopy(layer)) for name in options.contestants}
    errors = {name: error_of(layer, x, tangent) for name, layer in layers.items()}
    rounds = [
        [mean_milliseconds(partial(step, layer, x, tangent), STEPS) for layer in layers.values()]
        for _ in range(ROUNDS)
    ]
    flops = 18 * options.tokens * options.top_k * options.width * options.expert_width
    print(torch.cuda.get_device_name())
    for name, times in zip(layers, zip(*rounds, strict=True), strict=True):
        time = statistics.median(times)
        speed = flops / time / 1e9
        print(f"{name:9} {time:7.2f} ms {speed:5.0f} TFLOP/s  error {errors[name]:.4f}")
        if options.kernels:
            print_kernels(layers[name], x, tangent)


if __name__ == "__main__":
    main()
