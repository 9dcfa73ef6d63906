"""The operator behind `hotpass.recurrence`, and its backward. The core has kernels for both.

What is written here runs in eager, and for float64. It goes through the chunks in a Python loop.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_library = torch.library.Library("hotpass", "FRAGMENT")
_CHUNK = 64
_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor log_decay, Tensor beta, Tensor? initial, bool delta_rule"
)


def _state_like(k: Tensor, v: Tensor) -> Tensor:
    dtype = torch.promote_types(v.dtype, torch.float32)
    return v.new_zeros(v.size(0), v.size(2), k.size(3), v.size(3), dtype=dtype)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    initial: Tensor | None,
    delta_rule: bool,
) -> tuple[Tensor, Tensor]:
    state = _state_like(k, v)
    if initial is not None:
        state = state + initial.to(state.dtype)
    q, k = (x.repeat_interleave(v.size(2) // k.size(2), 2) for x in (q, k))
    by_head = (x.to(state.dtype).transpose(1, 2) for x in (q, k, v, log_decay, beta))
    outputs = []
    with torch.autocast(v.device.type, enabled=False):
        for chunk in zip(*(x.split(_CHUNK, 2) for x in by_head), strict=True):
            out, state = _advance(state, delta_rule, *chunk)
            outputs.append(out.transpose(1, 2))
    return torch.cat(outputs, 1).to(v.dtype).contiguous(), state.contiguous()


def _advance(
    state: Tensor, delta_rule: bool, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    # Sums and no differences, so that minus infinity is a decay like any other.
    g = F.pad(g, (1, 0))
    spans = g[..., None].expand(*g.shape, g.size(-1)).tril(-1).cumsum(-2).exp().tril()
    decay, from_start, to_end = spans[..., 1:, 1:], spans[..., 1:, :1], spans[..., -1, 1:, None]
    beta = beta[..., None]
    if delta_rule:
        system, residual = beta * (k @ k.mT) * decay, beta * (v - from_start * (k @ state))
        update = torch.linalg.solve_triangular(system, residual, upper=False, unitriangular=True)
    else:
        update = beta * v
    out = from_start * (q @ state) + (q @ k.mT * decay) @ update
    return out, spans[..., -1:, :1] * state + k.mT @ (to_end * update)


def _gradients(*args: Any) -> tuple[Tensor, ...]:
    *inputs, initial, delta_rule, d_out, d_final = args
    zeros = _state_like(inputs[1], inputs[2])
    inputs.append(zeros if initial is None else initial)
    pull_back = torch.func.vjp(lambda *xs: _forward(*xs, delta_rule), *inputs)[1]  # type: ignore[call-arg]
    return tuple(x.contiguous() for x in pull_back((d_out, zeros if d_final is None else d_final)))


def _gradient_shapes(*args: Any) -> tuple[Tensor, ...]:
    *inputs, initial = args[:6]
    inputs.append(_state_like(inputs[1], inputs[2]) if initial is None else initial)
    return tuple(x.new_empty(x.shape) for x in inputs)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:-1])
    ctx.delta_rule = inputs[-1]
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_out: Tensor | None, d_final: Tensor | None) -> tuple[Any, ...]:
    inputs = ctx.saved_tensors
    d_out = torch.zeros_like(inputs[2]) if d_out is None else d_out
    # The operator has no derivative of its own, which a second backward would need.
    run = _gradients if torch.is_grad_enabled() else torch.ops.hotpass.linear_recurrence_backward
    gradients = run(*inputs, ctx.delta_rule, d_out.contiguous(), d_final)
    pairs = zip(gradients, ctx.needs_input_grad, strict=False)
    return *(x if is_needed else None for x, is_needed in pairs), None


_library.define(f"linear_recurrence({_INPUTS}) -> (Tensor, Tensor)")
_library.define(
    f"linear_recurrence_backward({_INPUTS}, Tensor d_out, Tensor? d_final)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)
_library.impl("linear_recurrence", _forward, "CompositeExplicitAutograd")
_library.impl("linear_recurrence_backward", _gradients, "CompositeExplicitAutograd")
torch.library.register_fake(
    "hotpass::linear_recurrence",
    lambda q, k, v, *rest: (v.new_empty(v.shape), _state_like(k, v)),
    lib=_library,
)
torch.library.register_fake("hotpass::linear_recurrence_backward", _gradient_shapes, lib=_library)
torch.library.register_autograd(
    "hotpass::linear_recurrence", _backward, setup_context=_save, lib=_library
)

linear_recurrence = torch.ops.hotpass.linear_recurrence
