"""Moves logging calls to the end of their graph, so that they do not break it."""

from collections.abc import Callable
from typing import Any

from torch._dynamo import config, variables
from torch._dynamo.exc import unimplemented
from torch._dynamo.source import AttrSource
from torch._dynamo.variables.functions import FunctoolsPartialVariable
from torch._dynamo.variables.misc import DebuggingVariable, StringFormatVariable

from hotpass._capture.settings import LOG_LEVELS


def call_function(
    original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    if not _can_defer(tx, args, kwargs):
        unimplemented(
            gb_type="A logging call that cannot wait until the graph has run",
            context=str(function.value),
            explanation="Only tensors, numbers and strings can be logged from a graph.",
            hints=[],
        )
    return _defer(tx, function, args, kwargs)


def call_method(
    original: Callable[..., Any], logger: Any, tx: Any, name: str, args: Any, kwargs: Any
) -> Any:
    method = getattr(logger.value, name, None)
    ignored = {method, getattr(method, "__func__", None)} & config.ignore_logging_functions
    if (
        name.partition("_")[0] in LOG_LEVELS  # libraries add such methods as `warning_once`
        and logger.source is not None
        and not ignored
        and _can_defer(tx, args, kwargs)
    ):
        function = DebuggingVariable(method, source=AttrSource(logger.source, name))
        return _defer(tx, function, args, kwargs)
    return original(logger, tx, name, args, kwargs)


def _can_defer(tx: Any, args: Any, kwargs: Any) -> bool:
    return tx.output.is_root_tracer() and all(map(_is_loggable, (*args, *kwargs.values())))


def _is_loggable(value: Any) -> bool:
    if isinstance(value, variables.TupleVariable):
        return all(map(_is_loggable, value.items))
    if isinstance(value, (variables.TensorVariable, variables.SymNodeVariable)):
        return True
    if isinstance(value, StringFormatVariable):
        return all(map(_is_loggable, (*value.sym_args, *value.sym_kwargs.values())))
    return bool(value.is_python_constant()) and not isinstance(
        value.as_python_constant(), (list, dict, set)
    )


def _defer(tx: Any, function: Any, args: Any, kwargs: Any) -> Any:
    if kwargs:
        function = FunctoolsPartialVariable(function, [], dict(kwargs))
    tx.output.root_tx.debug_locals.append((function, [_snapshot(tx, arg) for arg in args]))
    return variables.ConstantVariable.create(None)


def _snapshot(tx: Any, value: Any) -> Any:
    """The value as it is now, whatever the rest of the graph writes into it."""
    if isinstance(value, variables.TensorVariable):
        return value.call_method(tx, "detach", [], {}).call_method(tx, "clone", [], {})
    if isinstance(value, StringFormatVariable):
        args = [_snapshot(tx, arg) for arg in value.sym_args]
        kwargs = {name: _snapshot(tx, arg) for name, arg in value.sym_kwargs.items()}
        return StringFormatVariable(value.format_string, args, kwargs)
    return value
