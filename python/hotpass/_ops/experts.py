"""The operators that mixtures of experts are made of. They run in eager, and the core knows them.

Each token goes to `k` experts, which makes `k` rows. `order` lists the rows sorted by expert,
`place` is its inverse, and `ends` says where each expert's rows end. Rows with no expert come last.
"""

from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("hotpass", "FRAGMENT")
_ops = torch.ops.hotpass


def _route(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """`order`, `place` and `ends`."""
    ids = ids.flatten()
    torch._assert_async((ids >= 0).all(), "an expert's id is below zero")
    ids, order = ids.clamp(max=experts).sort(stable=True)
    limits = torch.arange(experts, dtype=ids.dtype, device=ids.device)
    return order, inverse(order), torch.searchsorted(ids, limits, right=True, out_int32=True)


def inverse(order: Tensor) -> Tensor:
    positions = torch.arange(order.size(0), dtype=order.dtype, device=order.device)
    return torch.zeros_like(order).scatter(0, order, positions)


def _spread_rows(x: Tensor, order: Tensor, place: Tensor, k: int) -> Tensor:
    """Each token's row `k` times, sorted by expert."""
    return x[order // k].contiguous()


def _sum_rows(y: Tensor, order: Tensor, place: Tensor, k: int) -> Tensor:
    """For each token, the sum of its `k` sorted rows. It is the transpose of `spread_rows`."""
    return y[place].unflatten(0, (len(place) // k, k)).sum(1, dtype=y.dtype).contiguous()


def _grouped_mm(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Each row times its expert's [in, out] matrix. Rows with no expert give zeros."""
    if _suits_torch(x, weights):
        laid_out = weights if weights.mT.is_contiguous() else weights.contiguous()
        y = torch._grouped_mm(x.contiguous(), laid_out, ends)
        return y.masked_fill_(torch.arange(len(x), device=x.device)[:, None] >= ends[-1], 0)
    return multiply_groups(x.new_empty(len(x), weights.size(2)), x, weights, ends)


def _grouped_weight_gradient(x: Tensor, y: Tensor, ends: Tensor) -> Tensor:
    """For each expert, the transpose of its rows of `x` times its rows of `y`."""
    if _suits_torch(x, y):
        return torch._grouped_mm(x.contiguous().mT, y.contiguous(), ends)
    return multiply_groups(x.new_empty(len(ends), x.size(1), y.size(1)), x.mT, y, ends)


def multiply_groups(out: Tensor, a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """The path for any device: one GEMM at a time."""
    limits = [0, *ends.tolist()]
    if a.dtype.itemsize == 1:  # float8, which this emulates
        a, b = a.to(out.dtype), b.to(out.dtype)
    for expert, rows in enumerate(map(slice, limits, limits[1:])):
        if b.ndim == 3:
            torch.mm(a[rows], b[expert], out=out[rows])
        else:
            torch.mm(a[:, rows], b[rows], out=out[expert])
    if b.ndim == 3:
        out[limits[-1] :] = 0
    return out


def _suits_torch(x: Tensor, other: Tensor) -> bool:
    return (
        x.is_cuda
        and x.dtype == other.dtype == torch.bfloat16
        and x.numel() > 0
        and x.size(1) % 8 == other.size(-1) % 8 == 0
        and torch.cuda.get_device_capability(x.device) >= (8, 0)
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*(x for x in inputs if isinstance(x, Tensor)))


def _save_routing(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.k = inputs[3]


def _spread_backward(ctx: Any, gradient: Tensor) -> Any:
    return _ops.sum_rows(gradient, *ctx.saved_tensors, ctx.k), None, None, None


def _sum_backward(ctx: Any, gradient: Tensor) -> Any:
    return _ops.spread_rows(gradient, *ctx.saved_tensors, ctx.k), None, None, None


def _mm_backward(ctx: Any, gradient: Tensor) -> Any:
    x, weights, ends = ctx.saved_tensors
    for_weights = None
    if ctx.needs_input_grad[1]:  # laid out as the weights are, so that nothing has to copy it
        is_transposed = weights.stride(1) == 1
        pair = (gradient, x) if is_transposed else (x, gradient)
        for_weights = _ops.grouped_weight_gradient(*pair, ends)
        for_weights = for_weights.mT if is_transposed else for_weights
    for_x = _ops.grouped_mm(gradient, weights.mT, ends) if ctx.needs_input_grad[0] else None
    return for_x, for_weights, None


def _outer_backward(ctx: Any, gradient: Tensor) -> Any:
    x, y, ends = ctx.saved_tensors
    return _ops.grouped_mm(y, gradient.mT, ends), _ops.grouped_mm(x, gradient, ends), None


def _define(schema: str, eager: Any, shapes: Any, save: Any = None, backward: Any = None) -> None:
    name = schema.partition("(")[0]
    _library.define(schema)
    _library.impl(name, eager, "CompositeExplicitAutograd")
    torch.library.register_fake(f"hotpass::{name}", shapes, lib=_library)
    if backward is not None:
        torch.library.register_autograd(
            f"hotpass::{name}", backward, setup_context=save, lib=_library
        )


_define(
    "route(Tensor ids, int experts) -> (Tensor, Tensor, Tensor)",
    _route,
    lambda ids, experts: (
        ids.new_empty(ids.numel(), dtype=torch.int64),
        ids.new_empty(ids.numel(), dtype=torch.int64),
        ids.new_empty(experts, dtype=torch.int32),
    ),
)
_define(
    "spread_rows(Tensor x, Tensor order, Tensor place, int k) -> Tensor",
    _spread_rows,
    lambda x, order, place, k: x.new_empty(order.size(0), x.size(1)),
    _save_routing,
    _spread_backward,
)
_define(
    "sum_rows(Tensor y, Tensor order, Tensor place, int k) -> Tensor",
    _sum_rows,
    lambda y, order, place, k: y.new_empty(place.size(0) // k, y.size(1)),
    _save_routing,
    _sum_backward,
)
_define(
    "grouped_mm(Tensor x, Tensor weights, Tensor ends) -> Tensor",
    _grouped_mm,
    lambda x, weights, ends: x.new_empty(x.size(0), weights.size(2)),
    _save,
    _mm_backward,
)
_define(
    "grouped_weight_gradient(Tensor x, Tensor y, Tensor ends) -> Tensor",
    _grouped_weight_gradient,
    lambda x, y, ends: x.new_empty(ends.size(0), x.size(1), y.size(1)),
    _save,
    _outer_backward,
)
