"""The stand-ins for the selective scan of Mamba and its relatives, and for mamba_ssm's kernels.

Their sequences are [batch, channels, tokens], and those of the operator have the channels last.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hotpass._integrations.transformers.convolution import causal_convolution
from hotpass._ops.selective_scan import selective_scan


def for_reference(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    use_mambapy: bool = False,
    use_associative_scan: bool = False,
) -> Any:
    """The last two only choose how the reference gets its result."""
    dtype = _matmul_dtype(hidden_states)
    if not _is_plain(hidden_states, dt, A, B, C) or _matmul_dtype(C) != dtype:
        return NotImplemented
    if delta_bias is not None:
        dt = dt + delta_bias.to(dt.dtype)[..., None]
    if delta_softplus:
        dt = F.softplus(dt)
    # The reference rounds these two to float32 even in a float64 model.
    u = hidden_states.float() if dtype == torch.float64 else hidden_states
    out, last = selective_scan(u.mT, dt.mT, A, B.float().mT, C.mT)
    out = out.to(dtype).mT
    if D is not None:
        out = out + hidden_states * D[None, :, None]
    if z is not None:
        out = out * F.silu(z)
    return (out, last) if return_last_state else out


def for_extension(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Any:
    """The kernel rounds only its output, and takes no gradient for the last state."""
    if not _is_plain(u, delta, A, B, C):
        return NotImplemented
    delta = delta.float()
    if delta_bias is not None:
        delta = delta + delta_bias[:, None]
    if delta_softplus:
        delta = F.softplus(delta)
    out, last = selective_scan(u.mT, delta.mT, A, B.mT, C.mT)
    out = out.mT
    if D is not None:
        out = out + u.float() * D[:, None]
    if z is not None:
        out = out * F.silu(z.float())
    return (out.to(u.dtype), last.detach()) if return_last_state else out.to(u.dtype)


def for_fused_mixer(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    *,
    delta_softplus: bool = True,
    b_rms_weight: Tensor | None = None,
    c_rms_weight: Tensor | None = None,
    dt_rms_weight: Tensor | None = None,
    b_c_dt_rms_eps: float = 1e-6,
) -> Any:
    """All of a mixer after its first projection, as `mamba_inner_fn` does it."""
    if B is not None or C is not None or not A.is_floating_point() or xz.size(2) == 0:
        return NotImplemented
    x, z = xz.chunk(2, 1)
    x = causal_convolution(x, conv1d_weight.squeeze(1), conv1d_bias, activation="silu")
    widths = [delta_proj_weight.size(1), A.size(1), A.size(1)]
    delta, b, c = F.linear(x.mT, x_proj_weight).split(widths, -1)
    delta = _normed(F.linear(delta, delta_proj_weight), dt_rms_weight, b_c_dt_rms_eps)
    b, c = _normed(b, b_rms_weight, b_c_dt_rms_eps), _normed(c, c_rms_weight, b_c_dt_rms_eps)
    out = for_extension(x, delta.mT, A, b.mT, c.mT, D, z, delta_bias, delta_softplus)
    return F.linear(out.mT, out_proj_weight, out_proj_bias)


def _normed(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """The extension's backward treats these norms as the identity."""
    if weight is None:
        return x
    normed = F.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)
    return normed.detach() + (x - x.detach())


def _is_plain(u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor) -> bool:
    """Whether all is real, nothing broadcasts, and there is at least one step."""
    if u.ndim != 3 or a.ndim != 2 or not all(x.is_floating_point() for x in (u, delta, a, b, c)):
        return False
    batch, channels, tokens = u.shape
    by_state = (batch, a.size(1), tokens)
    fits = delta.shape == u.shape and a.size(0) == channels and b.shape == c.shape == by_state
    return fits and tokens > 0 and u.device.type in ("cpu", "cuda")


def _matmul_dtype(x: Tensor) -> torch.dtype:
    is_cast = x.dtype != torch.float64 and torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype
