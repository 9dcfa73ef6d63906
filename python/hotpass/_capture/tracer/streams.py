"""Breaks the graph wherever code uses a stream or an event, or waits for a device.

A compiled program runs on the current stream and reorders its work. Dynamo would trace these as
calls and marks on nodes, whose order nothing further on keeps. Functions that are called inside a
`with torch.cuda.stream` block are still compiled, and run on that stream.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch._dynamo.exc import unimplemented
from torch._dynamo.variables.ctx_manager import NullContextVariable
from torch.fx import Proxy

from hotpass._compat.nodes import example

_TYPES = (torch.Stream, torch.Event)
_NAMES = ("current_stream", "default_stream", "set_device", "set_stream", "stream", "synchronize")
_FUNCTIONS = frozenset(
    getattr(module, name)
    for module in (torch.cuda, torch.accelerator)
    for name in _NAMES
    if hasattr(module, name)
)


def call_torch(original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if function.value is torch.cuda.stream and args and args[0].python_type() is type(None):
        return NullContextVariable()
    if function.value in _FUNCTIONS:
        _break_graph(function.value.__name__)
    return original(function, tx, args, kwargs)


def call_class(original: Callable[..., Any], kind: Any, *args: Any) -> Any:
    if isinstance(kind.value, type) and issubclass(kind.value, _TYPES):
        _break_graph(kind.value.__name__)
    return original(kind, *args)


def enter_stream(original: Callable[..., Any], *args: Any) -> NoReturn:
    _break_graph("with")


def check_node(output: Any, kind: str = "", target: Any = None, args: Any = (), *_: Any) -> None:
    """Is told of each call that is about to join the graph."""
    takes_one = any(type(x) is Proxy and isinstance(example(x.node), _TYPES) for x in args or ())
    if takes_one or getattr(target, "__module__", None) == "torch._ops.streams":
        _break_graph(str(target))


def _break_graph(context: str) -> NoReturn:
    unimplemented(
        gb_type="Use of a stream or an event",
        context=context,
        explanation="Switches of stream, events and waits run eagerly, between graphs.",
        hints=[],
    )
