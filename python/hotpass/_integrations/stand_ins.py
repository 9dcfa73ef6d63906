"""Traces functions of Hotpass's in place of a library's reference functions and their extensions.

transformers wraps each recurrence's reference in a dispatcher, which calls an extension's kernel
instead if that is installed. The two differ: only the kernel sees the boundaries of packed
documents, for one. So each has a stand-in of its own, and the one that eager would run decides.
"""

import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import UserFunctionVariable

from hotpass._compat.transforms import is_transforming
from hotpass._integrations import stock, timm
from hotpass._integrations.transformers import convolution, delta_rule, gelu, mamba, mamba2

_DISPATCHERS = "transformers.integrations.hub_kernels"


class StandIn(NamedTuple):
    """Each function has the parameters of the one that it replaces, as far as it understands them.

    A call with any other is left alone, and so is one for which it returns `NotImplemented`.
    """

    fingerprints: tuple[str, ...]  # of the reference, from `stock.fingerprint`
    for_reference: Callable[..., Any] | None = None
    for_extension: Callable[..., Any] | None = None


# By the qualified name of the reference function.
STAND_INS: dict[str, StandIn] = {
    "FastGELUActivation.forward": StandIn(("ccd5fb24fe3b7246",), gelu.with_products),
    "NewGELUActivation.forward": StandIn(("8a22f86b15aa1991",), gelu.with_pow),
    "causal_conv1d_fn": StandIn(("755959073bed47da",), None, convolution.causal_convolution),
    "checkpoint_seq": StandIn(("fc6955d11637abd0",), timm.checkpoint_each),
    "mamba2_chunk_scan": StandIn(("86b636dd3929dc67",), mamba2.for_reference, mamba2.for_extension),
    "mamba2_split_conv1d_scan_combined": StandIn(
        ("41698a7e5eb8f9ff",), None, mamba2.for_fused_mixer
    ),
    "mamba_inner_fn": StandIn(("5f3a543c4ba3ae44",), None, mamba.for_fused_mixer),
    "mamba_selective_scan": StandIn(
        ("e0cf8e9cca2d1615", "49e63ca81296c1c8"), mamba.for_reference, mamba.for_extension
    ),
    "torch_chunk_gated_delta_rule": StandIn(
        ("7f6846d189defd14",), delta_rule.for_reference, delta_rule.for_extension
    ),
}


def call_function(
    original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    callee = getattr(function, "fn", None)
    if isinstance(callee, types.FunctionType) and callee.__qualname__ in STAND_INS:
        result = _trace_stand_in(STAND_INS[callee.__qualname__], function, tx, args, kwargs)
        if result is not None:
            return result
    return original(function, tx, args, kwargs)


def _trace_stand_in(row: StandIn, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    reference = implementation = function.fn
    package, source = "", function.source
    if reference.__globals__.get("__name__") == _DISPATCHERS:
        cells = inspect.getclosurevars(reference).nonlocals
        reference, implementation = cells.get("torch_function"), cells.get("implementation")
        package, source = cells.get("package", ""), source and AttrSource(source, "__wrapped__")
    if implementation is reference:
        stand_in = row.for_reference
    else:
        stand_in = row.for_extension if stock.belongs_to(implementation, package) else None
    # The operators have no rules for `vmap` or for forward mode.
    if stand_in is None or is_transforming() or not _is_published(reference, row):
        return None

    # The dispatcher drops the other keywords, and the reference ignores them.
    named = inspect.signature(implementation).parameters
    kwargs = {name: value for name, value in kwargs.items() if name in named}
    try:
        inspect.signature(stand_in).bind(*args, **kwargs)
    except TypeError:
        return None
    result = UserFunctionVariable(stand_in).call_function(tx, args, kwargs)  # type: ignore[arg-type]
    if result.is_python_constant() and result.as_python_constant() is NotImplemented:
        return None

    # Dynamo has not seen the code that was replaced, so it would not notice a later patch.
    module = tx.import_source(reference.__globals__["__name__"])
    helpers = [AttrSource(module, f.__name__) for f in stock.with_helpers(reference)[1:]]
    for each in filter(None, [source, *helpers]):
        install_guard(each.make_guard(GuardBuilder.CLOSURE_MATCH))
    return result


def _is_published(reference: Any, row: StandIn) -> bool:
    if not isinstance(reference, types.FunctionType):
        return False
    module = sys.modules.get(reference.__globals__.get("__name__", ""))
    is_imported = getattr(module, "__dict__", None) is reference.__globals__
    return is_imported and stock.fingerprint(reference) in row.fingerprints
