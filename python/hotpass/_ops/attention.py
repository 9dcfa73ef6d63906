"""Keeps attention whole on its way to the core.

Torch picks a kernel for `scaled_dot_product_attention` while it is being traced, before anyone has
looked at the mask. So the call is traced as an operator of our own, and the core picks.
"""

import math
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.symbolic_shapes import (
    guard_or_false,
    has_free_unbacked_symbols,
    statically_known_true,
)
from torch.nn.functional import scaled_dot_product_attention

_BACKWARD = (
    "(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor out, Tensor lse,"
    " float dropout, bool causal, float scale)"
)
library = torch.library.Library("hotpass", "FRAGMENT")
library.define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, float dropout, bool causal, float scale)"
    " -> (Tensor, Tensor)"
)
library.define(f"attention_backward{_BACKWARD} -> (Tensor, Tensor, Tensor)")
library.define(f"biased_attention_backward{_BACKWARD} -> (Tensor, Tensor, Tensor, Tensor)")

Layout = tuple[int, ...]  # axes, from the outermost in memory to the innermost


def layout_of(heads: torch.Tensor) -> Layout | None:
    """Which of the two usual layouts a [batch, head, position, feature] tensor has, if any."""
    for layout in ((0, 2, 1, 3), (0, 1, 2, 3)):
        step: Any = 1
        for axis in reversed(layout):
            size, stride = heads.size(axis), heads.stride(axis)
            if not (statically_known_true(size == 1) or statically_known_true(stride == step)):
                break
            step = step * size
        else:
            return layout
    return None


def laid_out(heads: torch.Tensor, layout: Layout | None) -> torch.Tensor:
    """What the user may view depends on the layout that eager's kernel gives its result."""
    if layout is None or layout_of(heads) == layout:
        return heads
    return heads.permute(layout).contiguous().permute(layout)  # each is its own inverse


def attention(
    layout: Layout | None,
    /,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Is `scaled_dot_product_attention`, except while it is traced on inputs that kernels take."""
    q, k, v = map(autocast, (query, key, value))
    mask = None if attn_mask is None else autocast(attn_mask)
    # Torch's own function would fix a symbolic number at its value too.
    dropout_p, scale = float(dropout_p), None if scale is None else float(scale)
    if not (_suits_kernels(q, k, v, dropout_p, enable_gqa) and _suits_mask(mask, q, k, is_causal)):
        return scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    k, v = (repeat_heads(x, q.size(1)) for x in (k, v))
    factor = 1 / math.sqrt(int(q.size(3))) if scale is None else scale
    out = torch.ops.hotpass.attention(q, k, v, mask, dropout_p, is_causal, factor)[0]
    return laid_out(out, layout)


def repeat_heads(x: torch.Tensor, heads: int) -> torch.Tensor:
    """The core finds the repeats again, and lets the kernel share each head."""
    group = int(heads) // int(x.size(1))
    return x if group == 1 else x.unsqueeze(2).expand(-1, -1, group, -1, -1).flatten(1, 2)


def autocast(x: torch.Tensor) -> torch.Tensor:
    device = x.device.type
    casts = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
    if casts and x.is_floating_point() and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(device))
    return x


def are_traced_heads(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> bool:
    """Whether they are plain tensors in a trace, with sizes that fit each other.

    A kernel is built for one width of head, so this fixes the widths and the numbers of heads.
    """
    for x in (q, k, v):
        if not (type(x) is FunctionalTensor and x.dim() == 4 and x.dtype == q.dtype):
            return False
        if has_free_unbacked_symbols(x.shape[1::2]) or not statically_known_true(x.numel() > 0):
            return False
    heads, width, key_heads, key_width, *_ = (int(n) for x in (q, k, v) for n in x.shape[1::2])
    return (
        (q.is_cuda or q.is_cpu)
        and q.is_floating_point()
        and all(guard_or_false(k.size(axis) == v.size(axis)) for axis in range(3))
        and width == key_width
        and heads % key_heads == 0
    )


def _has_our_kernel(q: torch.Tensor) -> bool:
    if not q.is_cuda:
        return q.dtype != torch.float64
    return q.itemsize == 2 and torch.cuda.get_device_capability(q.device) >= (8, 0)


def _suits_kernels(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, dropout: float, grouped: bool
) -> bool:
    switches: Any = torch.backends.cuda
    if not (
        are_traced_heads(q, k, v)
        and guard_or_false(q.size(0) == k.size(0))
        and (grouped or k.size(1) in (1, q.size(1)))
        and switches.flash_sdp_enabled()
        and 0 <= dropout < 1
    ):
        return False
    if q.itemsize == 2 and not all(statically_known_true(x.stride(3) == 1) for x in (q, k, v)):
        return False  # eager has no kernel for that, and works in float32
    if not q.is_cuda:
        return _has_our_kernel(q) or (dropout == 0 and q.size(3) == v.size(3))
    has_library = switches.mem_efficient_sdp_enabled() and q.dtype in (torch.float16, torch.float32)
    return (_has_our_kernel(q) or has_library) and q.size(3) % 8 == 0 and v.size(3) % 8 == 0


def _suits_mask(mask: torch.Tensor | None, q: torch.Tensor, k: torch.Tensor, causal: bool) -> bool:
    if mask is None:
        return True
    if (
        causal
        or type(mask) is not FunctionalTensor
        or (mask.requires_grad and not _has_our_kernel(q))
        or mask.dtype not in (torch.bool, q.dtype)
        or not 2 <= mask.dim() <= 4
    ):
        return False
    scores = (*q.shape[:3], k.size(2))
    return all(
        statically_known_true(given == 1) or statically_known_true(given == full)
        for given, full in zip(mask.shape, scores[-mask.dim() :], strict=True)
    )


def like_projection(x: torch.Tensor, width: int | None = None) -> torch.Tensor:
    batch, heads, length, own_width = x.shape
    return x.new_empty(batch, length, heads, width or own_width).transpose(1, 2)


def new_result(q: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(q) if q.size(3) == v.size(3) else like_projection(q, v.size(3))


def new_floats(like: torch.Tensor, *sizes: int) -> torch.Tensor:
    """With the first three axes of `like`, in the precision of the softmax."""
    return like.new_empty(*like.shape[:3], *sizes, dtype=torch.float32)


def _forward_shapes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any) -> Any:
    return new_result(q, v), new_floats(q)


def _backward_shapes(
    grad: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any
) -> Any:
    return tuple(map(like_projection, (q, k, v)))


def _biased_backward_shapes(
    grad: torch.Tensor, q: torch.Tensor, k: torch.Tensor, *more: Any
) -> Any:
    return *_backward_shapes(grad, q, k, *more), new_floats(q, k.size(2))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.settings = inputs[4:]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad: torch.Tensor, _: Any) -> tuple[Any, ...]:
    """Autograd sums the gradient of the scores to the sizes of the mask."""
    arguments = grad, *ctx.saved_tensors, *ctx.settings
    if ctx.needs_input_grad[3]:
        return *torch.ops.hotpass.biased_attention_backward(*arguments), None, None, None
    return *torch.ops.hotpass.attention_backward(*arguments), None, None, None, None


for _name, _shapes in (
    ("attention", _forward_shapes),
    ("attention_backward", _backward_shapes),
    ("biased_attention_backward", _biased_backward_shapes),
):
    torch.library.register_fake(f"hotpass::{_name}", _shapes, lib=library)
torch.library.register_autograd(
    "hotpass::attention", _differentiate, setup_context=_save, lib=library
)
