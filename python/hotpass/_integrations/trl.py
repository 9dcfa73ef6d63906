"""Traces plain operators in place of TRL's chunked head.

That is a custom function with Python loops over the rows and over the vocabulary, which would break
the graph. The core finds the same head in the plain operators, and computes it in chunks itself.
"""

import inspect
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import UserFunctionVariable

from hotpass._compat.nodes import example
from hotpass._compat.transforms import is_transforming
from hotpass._integrations import stock
from hotpass._ops.expected_sizes import expect_size

_MODULE, _FUNCTION = "trl.kernels.chunked_logprob", "ChunkedLogProbFunction"
_FINGERPRINTS = ("f1d60f83f5e26f8b",)  # of the module
_STATISTICS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
# The number of chunks follows the expected rows. A smaller batch only leaves some chunks empty.
_EXPECTED_ROWS = 16384


def call_apply(original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if function.fn_cls.__module__ == _MODULE and not kwargs and _understands(function.fn_cls, args):
        _guard(tx)
        expect_size(example(args[0].as_proxy().node).size(0), like=_EXPECTED_ROWS)
        return UserFunctionVariable(log_probabilities).call_function(tx, args, {})  # type: ignore[arg-type]
    return original(function, tx, args, kwargs)


def _understands(function: Any, args: Any) -> bool:
    module = sys.modules[_MODULE]
    try:
        given = inspect.signature(log_probabilities).bind(*args).arguments
    except TypeError:
        return False
    subsets = (given[name] for name in ("support_ids", "score_ids") if name in given)
    return (
        function is getattr(module, _FUNCTION, None)
        and all(x.is_python_constant() and x.as_python_constant() is None for x in subsets)
        and not is_transforming()
        and stock.fingerprint_of_module(module) in _FINGERPRINTS
    )


def _guard(tx: Any) -> None:
    """Dynamo has not seen the code that is replaced, so it would not notice a later patch."""
    for path in stock.functions_of(sys.modules[_MODULE]):
        source = tx.import_source(_MODULE)
        for name in path:
            source = AttrSource(source, name)
        install_guard(source.make_guard(GuardBuilder.ID_MATCH))


def log_probabilities(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    softcap: float | None = None,
    scale: float = 1.0,
    outputs: tuple[str, ...] = _STATISTICS,
    support_ids: None = None,
    score_ids: None = None,
    vocabulary: int | None = None,
) -> tuple[Tensor | None, ...]:
    """For each row, its target's log-probability and those of `_STATISTICS` that are asked for."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    if vocabulary is not None:
        weight, bias = weight[:vocabulary], None if bias is None else bias[:vocabulary]
    bias = None if bias is None else bias.to(dtype)
    logits = F.linear(hidden.to(dtype), weight.to(dtype), bias).float() * scale
    if softcap is not None:
        cap = softcap or 1.0
        logits = cap * torch.tanh(logits / cap)
    logits = logits * (1 / temperature)
    log_p = logits.log_softmax(-1)
    chosen = targets.long().unsqueeze(-1)
    entropy = squares = mean = is_top = None
    if "entropy" in outputs:
        entropy = -(log_p.exp() * log_p).sum(-1)
    z = logits.detach()
    if "log_sum_sq_probs" in outputs:
        squares = (2 * log_p.detach()).exp().sum(-1).log()
    if "mean_logits" in outputs:
        mean = z.mean(-1)
    if "is_top1" in outputs:  # a tie goes to the earlier token
        own = z.gather(-1, chosen).squeeze(-1)
        is_earlier = torch.arange(z.size(-1), device=z.device) < chosen
        is_top = (own >= z.amax(-1)) & (own > z.where(is_earlier, -math.inf).amax(-1))
    return log_p.gather(-1, chosen).squeeze(-1), entropy, squares, mean, is_top, None
