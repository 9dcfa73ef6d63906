"""Stand-ins for Mamba2's scan: transformers' reference, and the two kernels of mamba_ssm.

In the terms of `linear_recurrence`, C is q, B is k, x is v, dt is beta and dt * A is the log decay.
Mamba2 keeps its state transposed.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hotpass._integrations.transformers.convolution import causal_convolution
from hotpass.recurrence import linear_recurrence


def for_reference(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
) -> Any:
    """The reference works out its steps in the dtype of `dt`, and gives float32."""
    if not _is_regular(hidden_states, dt, A, B, C) or (D is not None and D.ndim != 1):
        return NotImplemented
    steps = _steps(dt, dt_bias, dt_softplus, dt_limit)
    out, state = _scan(hidden_states, steps, A, B, C, D, initial_states, None)
    return (out, state) if return_final_states else out


def for_extension(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    *,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
) -> Any:
    if not _is_regular(x, dt, A, B, C):
        return NotImplemented
    steps = _steps(dt.float(), dt_bias, dt_softplus, dt_limit)
    out, state = _scan(x, steps, A, B, C, D, initial_states, seq_idx)
    out = (out if z is None else out * F.silu(z.float())).to(x.dtype)
    return (out, state) if return_final_states else out


def for_fused_mixer(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
) -> Any:
    """All of a layer after its first projection. Unlike some models' own, its norm has groups."""
    heads, channels = D.size(0), conv1d_weight.size(0)
    width = heads * (D.size(1) if D.ndim == 2 else headdim or 0)
    if zxbcdt.size(2) != width + channels + heads or activation not in (None, "silu", "swish"):
        return NotImplemented
    z, mixed, dt = zxbcdt.split([width, channels, heads], -1)
    mixed = causal_convolution(mixed.mT, conv1d_weight, conv1d_bias, seq_idx, activation).mT
    x, B, C = mixed.split([width, (channels - width) // 2, (channels - width) // 2], -1)
    x, B, C = (
        x.unflatten(2, (heads, -1)),
        B.unflatten(2, (ngroups, -1)),
        C.unflatten(2, (ngroups, -1)),
    )
    steps = _steps(dt.float(), dt_bias, True, dt_limit)
    out, state = _scan(x, steps, A, B, C, D, initial_states, seq_idx)
    out, gate = out.flatten(2), F.silu(z.float())
    if rmsnorm_weight is None:
        out = out * gate
    else:
        groups = (out if norm_before_gate else out * gate).unflatten(2, (ngroups, -1))
        groups = groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + rmsnorm_eps)
        out = groups.flatten(2) * rmsnorm_weight.float()
        out = out * gate if norm_before_gate else out
    out = out.to(zxbcdt.dtype)
    if outproj_weight is not None:
        out = F.linear(out, outproj_weight, outproj_bias)
    return (out, state) if return_final_states else out


def _is_regular(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor) -> bool:
    """Whether nothing broadcasts."""
    return dt.shape == x.shape[:3] and A.shape == x.shape[2:3] and B.shape == C.shape


def _steps(dt: Tensor, bias: Tensor | None, softplus: bool, limits: tuple[float, float]) -> Tensor:
    if bias is not None:
        dt = dt + bias.to(dt.dtype)
    return (F.softplus(dt) if softplus else dt).clamp(limits[0], limits[1]).float()


def _scan(
    x: Tensor,
    steps: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    initial: Tensor | None,
    documents: Tensor | None,
) -> tuple[Tensor, Tensor]:
    if not x.dtype == B.dtype == C.dtype or x.dtype == torch.float64:
        x = x.float()
    out, state = linear_recurrence(
        C,
        B,
        x,
        steps * A.float(),
        steps,
        delta_rule=False,
        initial_state=None if initial is None else initial.mT,
        document_ids=documents,
    )
    out = out.float()
    if D is not None:
        out = out + (D if D.ndim == 2 else D[:, None]) * x.float()
    return out, state.mT.contiguous()
