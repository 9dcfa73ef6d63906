"""Moves logging calls to the end of their graph, so that they do not break it."""

import functools
import operator
import types
from collections.abc import Callable
from typing import Any

from torch._dynamo import config, variables
from torch._dynamo.source import AttrSource, GlobalSource
from torch._dynamo.variables.functions import FunctoolsPartialVariable
from torch._dynamo.variables.misc import DebuggingVariable, StringFormatVariable

from hotpass._capture.failure_logs import EMIT, log_point
from hotpass._capture.settings import LOG_LEVELS
from hotpass._capture.tracer.breaks import break_graph
from hotpass._compat.frames import never_a_frame


def call_function(
    original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    if not _can_defer(tx, args, kwargs):
        break_graph(
            "A logging call that cannot wait until the graph has run",
            "Only tensors, numbers and strings can be logged from a graph.",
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
    caller, args = _caller_at_line(tx), [_snapshot(tx, arg) for arg in args]
    _mark_point(tx, functools.partial(caller, function.value), args, kwargs)
    source = GlobalSource(tx.output.install_global_by_id("__hotpass_log", caller))
    call: Any = DebuggingVariable(caller, source=source)
    if kwargs:
        call = FunctoolsPartialVariable(call, [], dict(kwargs))
    tx.output.root_tx.debug_locals.append((call, [function, *args]))
    return variables.ConstantVariable.create(None)


def _caller_at_line(tx: Any) -> Callable[..., None]:
    """Calls a function from the line that is being traced, as far as a log record can tell."""
    template = lambda function, /, *args, **kwargs: function(*args, **kwargs)  # noqa: E731
    code = template.__code__.replace(
        co_filename=tx.f_code.co_filename, co_name=tx.f_code.co_name, co_firstlineno=tx.lineno
    )
    return never_a_frame(types.FunctionType(code, tx.f_globals))


def _mark_point(tx: Any, log: Callable[..., None], args: Any, kwargs: Any) -> None:
    proxies: list[Any] = []
    build = _builder_of(args, kwargs, proxies)

    def emit(*values: Any) -> None:
        positional, named = build(values)
        log(*positional, **named)

    point = tx.output.create_proxy("call_function", log_point, tuple(proxies), {})
    point.node.meta[EMIT] = emit


def _builder_of(args: Any, kwargs: Any, proxies: list[Any]) -> Callable[[Any], Any]:
    """A function that makes real arguments from the values of `proxies`, to which this adds."""

    def one(value: Any) -> Callable[[Any], Any]:
        if isinstance(value, (variables.TensorVariable, variables.SymNodeVariable)):
            proxies.append(value.as_proxy())
            return operator.itemgetter(len(proxies) - 1)
        if isinstance(value, variables.TupleVariable):
            items = _builder_of(value.items, {}, proxies)
            return lambda values: tuple(items(values)[0])
        if isinstance(value, StringFormatVariable):
            text, fields = (
                value.format_string,
                _builder_of(value.sym_args, value.sym_kwargs, proxies),
            )
            return lambda values: text.format(*fields(values)[0], **fields(values)[1])
        constant = value.as_python_constant()
        return lambda values: constant

    positional, named = list(map(one, args)), {name: one(x) for name, x in kwargs.items()}
    return lambda values: (
        [f(values) for f in positional],
        {k: f(values) for k, f in named.items()},
    )


def _snapshot(tx: Any, value: Any) -> Any:
    """The value as it is now, whatever the rest of the graph writes into it."""
    if isinstance(value, variables.TensorVariable):
        return value.call_method(tx, "detach", [], {}).call_method(tx, "clone", [], {})
    if isinstance(value, StringFormatVariable):
        args = [_snapshot(tx, arg) for arg in value.sym_args]
        kwargs = {name: _snapshot(tx, arg) for name, arg in value.sym_kwargs.items()}
        return StringFormatVariable(value.format_string, args, kwargs)
    return value
