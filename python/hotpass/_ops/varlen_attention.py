"""Traces `varlen_attn` as attention over one row of tokens, with a mask between its sequences."""

import math
from typing import Any

import torch
from torch import Tensor

from hotpass._ops.attention import are_traced_heads, repeat_heads


def varlen_attention(*arguments: Any) -> Any:
    """Is `torch_attn::_varlen_attn`, except while it is traced on plain tensors.

    Its log-sum-exp has no gradient. A key-value cache is left to torch.
    """
    query, key, value, query_starts, key_starts, _, _, is_causal, scale, window, *more = arguments
    q, k, v = (x.transpose(0, 1).unsqueeze(0) for x in (query, key, value))
    has_cache = key_starts is None or any(isinstance(x, Tensor) for x in more)
    if has_cache or q.itemsize > 4 or not are_traced_heads(q, k, v):
        return torch.ops.torch_attn._varlen_attn(*arguments)

    queries, keys = (torch.arange(x.size(0), device=x.device) for x in (query, key))
    if query_starts is key_starts and query.size(0) == key.size(0):
        of_queries = of_keys = sequence_numbers(query_starts, query.size(0))
    else:
        of_queries = _count_starts(query_starts, query.size(0)).cumsum(0)
        of_keys = _count_starts(key_starts, key.size(0)).cumsum(0)
        # The last query of a sequence is aligned with its last key.
        last = query_starts.size(0) - 1
        queries = queries + (key_starts - query_starts)[of_queries.clamp(max=last)]
    mask = of_queries[:, None] == of_keys
    lookback, lookahead = window or (-1, -1)
    if lookback >= 0:
        mask = mask & (queries[:, None] - keys <= lookback)
    if is_causal or lookahead >= 0:
        mask = mask & (keys - queries[:, None] <= (0 if is_causal else lookahead))

    k, v = (repeat_heads(x, q.size(1)) for x in (k, v))
    factor = 1 / math.sqrt(int(q.size(3))) if scale is None else float(scale)
    out, lse = torch.ops.hotpass.attention(q, k, v, mask, 0.0, False, factor)
    return out[0].transpose(0, 1), lse[0], None


def sequence_numbers(starts: Tensor, tokens: int) -> Tensor:
    """Equal for the tokens of one sequence. In this form the core sees that they never fall."""
    return (_count_starts(starts, tokens) > 0).cumsum(0)


def _count_starts(starts: Tensor, tokens: int) -> Tensor:
    """How many sequences start at each token."""
    counts = starts.new_zeros(tokens + 1, dtype=torch.int64)
    return counts.index_add(0, starts, torch.ones_like(starts, dtype=torch.int64))[:tokens]
