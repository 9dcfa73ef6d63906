"""Keeps attention whole on its way to the core.

Torch picks a kernel for `scaled_dot_product_attention` while it is being traced, before anyone has
looked at the mask. So the call is traced as an operator of our own, and the core picks.
"""

import math
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.functional import scaled_dot_product_attention

_library = torch.library.Library("hotpass", "FRAGMENT")
_library.define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, float dropout, bool causal, float scale)"
    " -> (Tensor, Tensor)"
)
_library.define(
    "attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor out,"
    " Tensor lse, float dropout, bool causal, float scale) -> (Tensor, Tensor, Tensor)"
)


def substitute_attention(graph: GraphModule) -> None:
    nodes = graph.graph.find_nodes(op="call_function", target=scaled_dot_product_attention)
    for node in nodes:
        node.target = attention
    if nodes:
        graph.recompile()


def attention(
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
    q, k, v = map(_autocast, (query, key, value))
    mask = None if attn_mask is None else _autocast(attn_mask)
    # Torch's own function would fix a symbolic number at its value too.
    dropout_p, scale = float(dropout_p), None if scale is None else float(scale)

    def by_torch() -> torch.Tensor:
        return scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )

    if not (_suits_kernels(q, k, v, dropout_p, enable_gqa) and _suits_mask(mask, q, k, is_causal)):
        return by_torch()
    if (group := q.size(1) // k.size(1)) > 1:
        k, v = (x.unsqueeze(2).expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (k, v))
    factor = 1 / math.sqrt(q.size(3)) if scale is None else scale
    out: torch.Tensor = torch.ops.hotpass.attention(q, k, v, mask, dropout_p, is_causal, factor)[0]
    if group > 1 and not enable_gqa:  # the layout for one broadcast head varies with the release
        return torch.empty_like(by_torch()).copy_(out)
    return out


def _autocast(x: torch.Tensor) -> torch.Tensor:
    device = x.device.type
    casts = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
    if casts and x.is_floating_point() and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(device))
    return x


def _suits_kernels(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, dropout: float, grouped: bool
) -> bool:
    for x in (q, k, v):
        if not (type(x) is FunctionalTensor and x.dim() == 4 and x.dtype == q.dtype):
            return False
        if not (isinstance(x.size(1), int) and isinstance(x.size(3), int)):
            return False
        if not statically_known_true(x.numel() > 0):
            return False
        if x.itemsize == 2 and not statically_known_true(x.stride(3) == 1):
            return False  # eager has no kernel for that, and works in float32
    if not (
        all(statically_known_true(a == b) for a, b in zip(k.shape, v.shape, strict=True))
        and statically_known_true(q.size(0) == k.size(0))
        and q.size(3) == k.size(3)
        and (q.size(1) % k.size(1) == 0 if grouped else k.size(1) in (1, q.size(1)))
        and torch.backends.cuda.flash_sdp_enabled()  # type: ignore[no-untyped-call]
        and 0 <= dropout < 1
    ):
        return False
    if not q.is_cuda:
        return q.is_cpu and q.is_floating_point() and dropout == 0
    dtypes = [torch.float16, torch.float32]
    if torch.cuda.get_device_capability(q.device) >= (8, 0):
        dtypes.append(torch.bfloat16)
    return q.dtype in dtypes and q.size(3) % 8 == 0


def _suits_mask(mask: torch.Tensor | None, q: torch.Tensor, k: torch.Tensor, causal: bool) -> bool:
    if mask is None:
        return True
    if (
        causal
        or mask.requires_grad
        or mask.dtype not in (torch.bool, q.dtype)
        or not 2 <= mask.dim() <= 4
    ):
        return False
    scores = (*q.shape[:3], k.size(2))
    return all(
        statically_known_true(given == 1) or statically_known_true(given == full)
        for given, full in zip(mask.shape, scores[-mask.dim() :], strict=True)
    )


def _like_projection(x: torch.Tensor) -> torch.Tensor:
    batch, heads, length, width = x.shape
    return x.new_empty(batch, length, heads, width).transpose(1, 2)


def _forward_shapes(q: torch.Tensor, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    # Torch's kernels lay the result out as the query is, and what the user may view depends on it.
    return torch.empty_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)


def _backward_shapes(
    grad: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any
) -> Any:
    return tuple(map(_like_projection, (q, k, v)))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.settings = inputs[4:]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad: torch.Tensor, _: Any) -> tuple[Any, ...]:
    gradients = torch.ops.hotpass.attention_backward(grad, *ctx.saved_tensors, *ctx.settings)
    return (*gradients, None, None, None, None)


torch.library.register_fake("hotpass::attention", _forward_shapes, lib=_library)
torch.library.register_fake("hotpass::attention_backward", _backward_shapes, lib=_library)
torch.library.register_autograd(
    "hotpass::attention", _differentiate, setup_context=_save, lib=_library
)
