"""Keeps layer graphs away from the tensors that traced code registers hooks on.

A hook must see the gradient from all the uses of its tensor, and a layer graph hides those
inside it.
"""

from collections.abc import Callable
from typing import Any

from torch._dynamo.exc import UnspecializeRestartAnalysis
from torch.fx import Node

from hotpass._capture.layers.effects import Effects
from hotpass._compat.nodes import example
from hotpass._lowering.layer_graph import inner_tensors
from hotpass._runtime.overlaps import storage_of


def register(original: Callable[..., Any], tensor: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of Dynamo's tracing of `register_hook`."""
    node = tensor.as_proxy().node
    storages = map(storage_of, inner_tensors(example(node)))
    if tensor.source is None and not _borders(tx).isdisjoint(storages):
        # In the whole frame, since stacks inside layers would each cost another start.
        tx.speculation_log.hotpass_without_reuse = True
        raise UnspecializeRestartAnalysis(restart_reason="a tensor of a layer graph has a hook")
    Effects(tx.output).hooked.append(tensor)
    order = list(node.graph.nodes)
    result = original(tensor, tx, *args, **kwargs)
    _put_back(order, node)
    return result


def forbid_reuse(tx: Any) -> bool:
    """Whether a hook has made this frame start again."""
    return hasattr(tx.speculation_log, "hotpass_without_reuse")


def note_call(tx: Any, call: Node) -> None:
    """Is told of each call of a layer graph, once its outputs have been taken from it."""
    values = map(example, [*call.all_input_nodes, *call.users])
    _borders(tx).update(storage_of(part) for value in values for part in inner_tensors(value))


def _borders(tx: Any) -> set[int]:
    """The storages of the tensors that layer graphs have taken or given so far."""
    storages: set[int] = vars(tx.output).setdefault("hotpass_borders", set())
    return storages


def _put_back(order: list[Node], hooked: Node) -> None:
    """Torch 2.11 moves all that a hook reads behind its tensor, even the sizes that made it."""
    inputs = [node for node in (*order, *hooked.graph.nodes) if node.op == "placeholder"]
    front = list(dict.fromkeys([*inputs, *order[: order.index(hooked) + 1]]))
    if any(node > hooked for node in front):
        for node in reversed(front):
            if node is not hooked.graph._root.next:
                hooked.graph._root.append(node)
