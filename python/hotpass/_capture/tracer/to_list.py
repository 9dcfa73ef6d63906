"""Traces the calls of `tolist` that Dynamo refuses, or fails on."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from hotpass._capture.tracer.breaks import break_graph
from hotpass._compat.nodes import example

_UNSIGNED = (torch.uint8, torch.uint16, torch.uint32)
_MOST_COUNTS = 1024  # each is a node and a symbol; more are likely to be pixels or bytes


def call_method(
    original: Callable[..., Any], tensor: Any, tx: Any, name: str, args: Any, kwargs: Any
) -> Any:
    if name == "tolist":
        value = example(tensor.as_proxy().node)
        if has_free_unbacked_symbols(list(value.shape)):
            break_graph("A list whose length depends on data", "Python has to make it.")
        if value.dtype in _UNSIGNED and value.numel() <= _MOST_COUNTS:
            tensor = original(tensor, tx, "long", [], {})
    return original(tensor, tx, name, args, kwargs)
