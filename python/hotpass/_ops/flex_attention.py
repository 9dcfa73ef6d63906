"""Traces `flex_attention` as the arithmetic on all the scores that it stands for.

    scores = hotpass.scores(q, k)
    out, lse, peaks = hotpass.flex_attention(score_mod(scores * scale), v, ...)

Autograd thus derives `score_mod` like any other code, captured tensors included. The core moves
what lies between the two operators into the kernel, so no value of the scores' size is made.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hotpass._ops.attention import (
    are_traced_heads,
    autocast,
    laid_out,
    layout_of,
    library,
    like_projection,
    new_floats,
    new_result,
    repeat_heads,
)

TILE = 128  # the side of the squares that the core takes classes for
PARTIAL, FULL = 1, 2
_NO_BLOCKS = 1 << 30  # the block size of the mask that stands for none

library.define("scores(Tensor q, Tensor k) -> Tensor")
library.define("scores_backward(Tensor grad, Tensor q, Tensor k) -> (Tensor, Tensor)")
library.define(
    "flex_attention(Tensor modified, Tensor v, Tensor scores, Tensor q, Tensor k, Tensor? mask,"
    " Tensor? classes) -> (Tensor, Tensor, Tensor)"
)
library.define(
    "flex_attention_backward(Tensor grad, Tensor? d_lse, Tensor lse, Tensor modified, Tensor v,"
    " Tensor? mask, Tensor? classes) -> (Tensor, Tensor)"
)


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: tuple[Any, ...],
    scale: float,
    options: dict[str, Any],
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
) -> Any:
    """Is torch's higher-order operator of that name, except while it is traced on plain tensors."""
    q, k, v = map(autocast, (query, key, value))
    if not are_traced_heads(q, k, v) or q.dtype == torch.float64:
        given = score_mod, block_mask, scale, options, score_captures, mask_captures
        return torch.ops.higher_order.flex_attention(query, key, value, *given)
    k, v = (repeat_heads(x, q.size(1)).expand(q.size(0), -1, -1, -1) for x in (k, v))
    with torch.autocast(q.device.type, enabled=False):
        scores = torch.ops.hotpass.scores(q, k)
        at = [torch.arange(size, device=q.device) for size in scores.shape]
        modified = _for_each_score(score_mod, [scores * float(scale)], at, score_captures).float()
        mask = _for_each_score(block_mask[-1], [], at, mask_captures).bool()
        mask, classes = _apply_blocks(mask, block_mask)
        out, lse, peaks = torch.ops.hotpass.flex_attention(
            modified, v, scores.detach(), q.detach(), k.detach(), mask, classes
        )
        if options.get("BACKEND") != "FLASH":  # the caller converts these from base 2
            lse, peaks = lse / math.log(2), peaks / math.log(2)
        return laid_out(out, layout_of(query)), lse, peaks


class _TensorIndices(TorchFunctionMode):
    """Keeps an index that is a 0-d tensor from being read as a number."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__getitem__:
            return func(*args, **(kwargs or {}))
        source, indices = args[0], args[1] if isinstance(args[1], (tuple, list)) else [args[1]]
        if not all(isinstance(index, (Tensor, int, torch.SymInt)) for index in indices):
            return func(*args)
        for axis, index in reversed(list(enumerate(indices))):
            if not isinstance(index, Tensor):
                source = source.select(axis, index)
        tensors = [index for index in indices if isinstance(index, Tensor)]
        return torch.ops.aten.index(source, tensors) if tensors else source


def _for_each_score(
    function: Callable[..., Tensor], scores: list[Tensor], at: list[Tensor], captures: Sequence[Any]
) -> Tensor:
    def mapped(*arguments: Tensor) -> Tensor:
        with _TensorIndices():
            return function(*arguments, *captures)

    for axis in reversed(range(4)):
        axes = [0] * len(scores) + [0 if other == axis else None for other in range(4)]
        mapped = torch.vmap(mapped, in_dims=tuple(axes))
    return mapped(*scores, *at)


def _apply_blocks(mask: Tensor, block_mask: tuple[Any, ...]) -> tuple[Tensor, Tensor | None]:
    """As in torch's kernels, only listed blocks count, and `mask_mod` only in the partial ones."""
    height, width = map(int, block_mask[-3:-1])
    if height == _NO_BLOCKS and width == _NO_BLOCKS:
        return mask, None
    batch, heads, queries, keys = mask.shape
    columns = (keys + width - 1) // width
    classes = _listed(block_mask[2], block_mask[3], columns) * PARTIAL
    if block_mask[4] is not None:
        classes = torch.maximum(classes, _listed(block_mask[4], block_mask[5], columns) * FULL)
    classes = classes[(None,) * (4 - classes.dim())]
    for axis, size in enumerate((batch, heads)):
        if classes.size(axis) != 1 and classes.size(axis) != size:
            positions = torch.arange(size, device=mask.device) % classes.size(axis)
            classes = classes.index_select(axis, positions)

    unit = TILE if height % TILE == 0 and width % TILE == 0 else 1
    for axis, side, size in ((2, height, queries), (3, width, keys)):
        classes = classes.unsqueeze(axis + 1)
        sizes = [side // unit if other == axis + 1 else -1 for other in range(5)]
        classes = classes.expand(sizes).flatten(axis, axis + 1)
        classes = classes.narrow(axis, 0, (size + unit - 1) // unit)
    if unit == TILE:
        return mask, classes
    return (classes == FULL) | ((classes == PARTIAL) & mask), None


def _listed(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """One for each block that is among the first `counts` of `indices` in its row, else zero."""
    is_listed = torch.arange(indices.size(-1), device=indices.device) < counts.unsqueeze(-1)
    places = torch.where(is_listed, indices.long().clamp(max=columns), columns)
    table = indices.new_zeros(*indices.shape[:-1], columns + 1, dtype=torch.int32)
    return table.scatter(-1, places, 1)[..., :columns].to(torch.int8)


def _save_factors(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate_scores(ctx: Any, grad: Tensor) -> Any:
    return torch.ops.hotpass.scores_backward(grad, *ctx.saved_tensors)


def _forward_shapes(modified: Tensor, v: Tensor, scores: Tensor, q: Tensor, *_: Any) -> Any:
    return new_result(q, v), new_floats(q), new_floats(q)


def _backward_shapes(
    grad: Tensor, d_lse: Any, lse: Tensor, modified: Tensor, v: Tensor, *_: Any
) -> Any:
    return new_floats(lse, v.size(2)), like_projection(v)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(output[1], *inputs[:2], *inputs[5:])
    ctx.mark_non_differentiable(output[2])


def _differentiate(ctx: Any, grad: Tensor, d_lse: Tensor, _: Any) -> tuple[Any, ...]:
    gradients = torch.ops.hotpass.flex_attention_backward(grad, d_lse, *ctx.saved_tensors)
    return *gradients, None, None, None, None, None


for _name, _shapes in (
    ("scores", lambda q, k: new_floats(q, k.size(2))),
    ("scores_backward", lambda grad, q, k: (like_projection(q), like_projection(k))),
    ("flex_attention", _forward_shapes),
    ("flex_attention_backward", _backward_shapes),
):
    torch.library.register_fake(f"hotpass::{_name}", _shapes, lib=library)
torch.library.register_autograd(
    "hotpass::scores", _differentiate_scores, setup_context=_save_factors, lib=library
)
torch.library.register_autograd(
    "hotpass::flex_attention", _differentiate, setup_context=_save, lib=library
)
