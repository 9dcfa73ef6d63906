"""The gated delta rule and Mamba2's recurrence, for models that are not transformers' own.

It runs in eager too, slowly. Under `hotpass.compile` it runs on Hotpass's kernels.
"""

import math

import torch
from torch import Tensor

from hotpass._ops import linear_recurrence as _operators

__all__ = ["linear_recurrence"]


def linear_recurrence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    *,
    delta_rule: bool,
    initial_state: Tensor | None = None,
    document_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The outputs, like `v`, and the final state. For each head and token:

        state = state * exp(log_decay)
        state = state + outer(k, beta * (v - k @ state if delta_rule else v))
        out = q @ state

    The dtype of `v` sets the precision: with 16 bits, tensor cores multiply in that dtype.

    Args:
        q, k: [batch, tokens, key heads, key width]. Neighbouring heads of `v` share one head.
        v: [batch, tokens, heads, value width].
        log_decay, beta: [batch, tokens, heads].
        initial_state: [batch, heads, key width, value width]. By default, zeros.
        document_ids: [batch, tokens]. Where an id differs from the last, the state starts at zero.
    """
    if q.ndim != 4 or v.ndim != 4 or q.size(2) == 0 or v.size(2) % q.size(2) != 0:
        raise ValueError(
            "q and v must be [batch, tokens, heads, width], and the heads of q must divide those "
            f"of v, but their shapes are {tuple(q.shape)} and {tuple(v.shape)}"
        )
    batch, tokens, heads, width = v.shape
    _expect("q", q, (batch, tokens, *q.shape[2:]), v)
    _expect("k", k, tuple(q.shape), v)
    _expect("v", v, tuple(v.shape), v)
    _expect("log_decay", log_decay, (batch, tokens, heads), v)
    _expect("beta", beta, (batch, tokens, heads), v)
    if initial_state is not None:
        _expect("initial_state", initial_state, (batch, heads, q.size(3), width), v)
    if document_ids is not None:
        if document_ids.shape != (batch, tokens):
            raise ValueError(
                f"document_ids must have shape {(batch, tokens)}, not {tuple(document_ids.shape)}"
            )
        starts = (document_ids != document_ids.roll(1, 1)) & (
            torch.arange(tokens, device=v.device) > 0
        )
        log_decay = log_decay.masked_fill(starts[..., None], -math.inf)
    # Eager's strides would otherwise decide how these are stored.
    dense = [x.contiguous() for x in (q, k, v, log_decay, beta)]
    out, final_state = _operators.linear_recurrence(*dense, initial_state, delta_rule)
    return out, final_state


def _expect(name: str, x: Tensor, shape: tuple[int, ...], v: Tensor) -> None:
    if not x.is_floating_point():
        raise TypeError(f"{name} must hold floats, not {x.dtype}")
    if x.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {tuple(x.shape)}")
    if x.device != v.device:
        raise ValueError(f"{name} is on {x.device}, but v is on {v.device}")
