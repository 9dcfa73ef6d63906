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


def _names_current_device(graph: GraphModule) -> bool:
    return any(
        node.target == "cuda" or any(map(_is_any_gpu, tree_leaves((node.args, node.kwargs))))
        for node in graph.graph.nodes
    )


def _is_any_gpu(value: object) -> bool:
    return isinstance(value, (str, torch.device)) and str(value) == "cuda"
