"""Adds guards on state that Dynamo does not watch."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves


def guard_on(description: str, holds: Callable[[], bool]) -> None:
    """Has the frame that is being compiled run its code only while `holds` gives True."""

    def install(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [description], None)

    install_guard(GlobalStateSource().make_guard(install))


def guard_current_device(parts: Iterable[GraphModule]) -> None:
    """A graph that says "cuda" with no index is compiled for the GPU that is current."""
    if torch.cuda.is_initialized() and any(map(_names_current_device, parts)):
        device = torch.cuda.current_device()
        guard_on(f"the current GPU is {device}", lambda: torch.cuda.current_device() == device)


def guard_functionals(parts: Iterable[GraphModule]) -> None:
    """Dynamo does not look into `torch.nn.functional`, whose functions call each other by name."""
    namespace = vars(torch.nn.functional)
    callees = {node.target for part in parts for node in part.graph.nodes}
    pending = [f for f in callees if getattr(f, "__globals__", None) is namespace]
    called: dict[str, object] = {}
    while pending:
        function: Any = pending.pop()
        for name in set(function.__code__.co_names) - {function.__name__, *called}:
            value = namespace.get(name)
            if callable(value) and not isinstance(value, type) and "torch_function" not in name:
                called[name] = value
                pending += [value] if getattr(value, "__globals__", None) is namespace else []
    if public := {name: value for name, value in called.items() if not name.startswith("_")}:
        guard_on(
            f"torch.nn.functional has the same {', '.join(sorted(public))}",
            lambda: all(namespace.get(name) is value for name, value in public.items()),
        )


def _names_current_device(graph: GraphModule) -> bool:
    return any(
        node.target == "cuda" or any(map(_is_any_gpu, tree_leaves((node.args, node.kwargs))))
        for node in graph.graph.nodes
    )


def _is_any_gpu(value: object) -> bool:
    return isinstance(value, (str, torch.device)) and str(value) == "cuda"
