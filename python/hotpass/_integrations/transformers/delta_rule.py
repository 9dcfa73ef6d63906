"""Stand-ins for the gated delta rule: transformers' reference, and flash-linear-attention's."""

from typing import Any

import torch
from torch import Tensor

from hotpass.recurrence import linear_recurrence


def for_reference(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
) -> Any:
    """The reference ignores packed documents, and has no grouped heads."""
    if query.shape[:3] != value.shape[:3]:
        return NotImplemented
    return for_extension(
        query,
        key,
        value,
        g,
        beta,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
    )


def for_extension(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
) -> Any:
    if q.shape != k.shape or g.shape != v.shape[:3] or beta.shape != v.shape[:3]:
        return NotImplemented  # they broadcast, or it is an error
    documents = None
    if cu_seqlens is not None:
        if q.size(0) != 1 or initial_state is not None or output_final_state:
            return NotImplemented  # each document has states of its own
        positions = torch.arange(q.size(1), device=q.device)
        documents = (positions[:, None] >= cu_seqlens.to(q.device)).sum(1)[None]

    dtype = q.dtype
    if v.dtype != dtype or dtype == torch.float64:
        v = v.float()
    q, k = q.float(), k.float()
    if use_qk_l2norm_in_kernel:
        q, k = _normalized(q), _normalized(k)
    q = q * (q.size(-1) ** -0.5 if scale is None else scale)
    out, state = linear_recurrence(
        q, k, v, g, beta, delta_rule=True, initial_state=initial_state, document_ids=documents
    )
    return out.to(dtype), state if output_final_state else None


def _normalized(x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6)
