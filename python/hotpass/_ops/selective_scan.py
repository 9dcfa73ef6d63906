"""Mamba's selective scan, and its backward. The core has kernels for both.

`src/templates/selective_scan/problem.cuh` defines the operators' tensors. What is written here runs
in eager, one step at a time.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_library = torch.library.Library("hotpass", "FRAGMENT")
_CHANNELS, _STATES, _STEPS = 32, 16, 16  # that one task of the kernels takes at once
_INPUTS = "Tensor u, Tensor delta, Tensor a, Tensor b, Tensor c"


def selective_scan(
    u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor
) -> tuple[Tensor, Tensor]:
    """Runs `h = exp(delta * a) * h + delta * u * b` from zero, in float32 or float64.

    `u` and `delta` are [batch, length, channels], `a` is [channels, states], and `b` and `c` are
    [batch, length, states]. Gives the sums of `h * c` over the states, and the last `h`.
    """
    dtype = torch.float64 if torch.float64 in (u.dtype, delta.dtype, a.dtype) else torch.float32
    states = a.size(1)
    a, b, c = (F.pad(x.to(dtype), (0, -states % _STATES)) for x in (a, b, c))
    _, parts, last = torch.ops.hotpass.selective_scan_forward(u, delta, a.T, b, c)
    return parts.sum(0), last[:, :states].mT


def _forward(u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, ...]:
    state = a.new_zeros(u.size(0), *a.shape)
    starts, outputs = [], []
    steps = zip(*(x.to(a.dtype).unbind(1) for x in (u, delta, b, c)), strict=True)
    for step, (u_now, delta_now, b_now, c_now) in enumerate(steps):
        if step % _STEPS == 0:
            starts.append(state)
        time = delta_now[:, None]
        state = (time * a).exp() * state + time * u_now[:, None] * b_now[..., None]
        outputs.append((state * c_now[..., None]).unflatten(1, (-1, _STATES)).sum(2))
    parts = torch.stack(outputs, 2).transpose(0, 1)
    return torch.stack(starts, 1).flatten(), parts.contiguous(), state.contiguous()


def _forward_shapes(u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Any:
    batch, length, channels = u.shape
    states = a.size(0)
    wanted = (*u.shape, states, channels, batch, length, states, batch, length, states)
    for size, other in zip((*delta.shape, *a.shape, *b.shape, *c.shape), wanted, strict=True):
        torch._check(size == other, lambda: "the tensors of a selective scan differ in size")
    return (
        # Flat, or torch would guard on whether there is just one chunk.
        a.new_empty(batch * ((length + _STEPS - 1) // _STEPS) * states * channels),
        a.new_empty(states // _STATES, batch, length, channels),
        a.new_empty(batch, states, channels),
    )


def _gradients(inputs: Any, d_parts: Tensor, d_last: Tensor) -> tuple[Tensor, ...]:
    pull_back = torch.func.vjp(lambda *xs: _forward(*xs)[1:], *inputs)[1]
    return pull_back((d_parts, d_last))  # type: ignore[no-any-return]


def _backward(*args: Tensor) -> tuple[Tensor, ...]:
    """Each gradient is all in its first part."""
    results = tuple(x.zero_() for x in _backward_shapes(*args))
    for parts, gradient in zip(results, _gradients(args[:5], *args[6:]), strict=True):
        parts[:1] = gradient
    return results


def _backward_shapes(u: Tensor, delta: Tensor, a: Tensor, b: Tensor, *rest: Tensor) -> Any:
    groups, blocks = a.size(0) // _STATES, (u.size(2) + _CHANNELS - 1) // _CHANNELS
    parts = (groups, u), (groups, u), (u.size(0), a), (blocks, b), (blocks, b)
    return tuple(a.new_empty(count, *like.shape) for count, like in parts)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs, output[0])
    ctx.mark_non_differentiable(output[0])


def _differentiate(ctx: Any, _: Any, d_parts: Tensor, d_last: Tensor) -> tuple[Tensor, ...]:
    *inputs, starts = ctx.saved_tensors
    if torch.is_grad_enabled():  # for a second backward, which the operator has no derivative for
        return _gradients(inputs, d_parts, d_last)
    gradients = torch.ops.hotpass.selective_scan_backward(*inputs, starts, d_parts, d_last)
    return tuple(parts.sum(0).to(x.dtype) for parts, x in zip(gradients, inputs, strict=True))


_library.define(f"selective_scan_forward({_INPUTS}) -> (Tensor, Tensor, Tensor)")
_library.define(
    f"selective_scan_backward({_INPUTS}, Tensor starts, Tensor d_parts, Tensor d_last)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
_library.impl("selective_scan_forward", _forward, "CompositeExplicitAutograd")
_library.impl("selective_scan_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("hotpass::selective_scan_forward", _forward_shapes, lib=_library)
torch.library.register_fake("hotpass::selective_scan_backward", _backward_shapes, lib=_library)
torch.library.register_autograd(
    "hotpass::selective_scan_forward", _differentiate, setup_context=_save, lib=_library
)
