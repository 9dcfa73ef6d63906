"""Makes a pass of autograd's engine treat the nodes behind a compiled graph as it does in eager.

To the engine a graph is one node, with an edge to each input. That differs from eager in two ways:

- It runs the nodes behind every input, though only unused outputs may depend on one. Hooks there
  would be called with None, and a custom function would get zeros and make a gradient of them.
- The weights' gradients are ready at once, and it accumulates them in no particular order.

Edges cannot be changed once they are made. So such nodes are silenced for the rest of the pass, and
the accumulators are given priorities. A pass with no unused input and no hook does neither. A node
or a hook of Hotpass's own that must still run has a true attribute `takes_none`.
"""

import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from hotpass._compat.frames import never_a_frame
from hotpass._support.ranks import has_process_group

Hooks = dict[int, Callable[..., Any]]
Edge = tuple[Any, int]  # a node, and which of its forward's outputs

_TENSOR_HOOKS = "hotpass_tensor_hooks"  # in a node's `metadata`
_ACCUMULATOR_PRIORITY = 2**64 - 1

_running: list["BackwardPass"] = []
_has_seen_leaf_hooks = False
_silenced: set[Any] = set()  # the nodes, in all running passes


class Use(NamedTuple):
    time: int  # the sequence number of the node that uses a value
    argument: int


class BackwardPass:
    """One call of the engine. Its graph is only walked if something asks about it."""

    @never_a_frame
    def __init__(self, roots: Sequence[Any]) -> None:
        self._roots = roots
        self._lock = threading.Lock()  # each device has a thread
        self.undo: contextlib.ExitStack | None = None

    @staticmethod
    def through(node: Any) -> "BackwardPass | None":
        """None if the engine was not called through `torch.autograd`."""
        return next((each for each in _running[::-1] if node in each._edges), None)

    def is_only_edge_to(self, node: Any) -> bool:
        return len(self._edges[node]) == 1

    @functools.cached_property
    def first_uses(self) -> dict[Any, Use]:
        return first_uses(self._edges)

    def silence(self, node: Any) -> None:
        """The engine will come by with no gradient."""
        with self._lock:
            self.undo = self.undo or contextlib.ExitStack()
            _silence(node, self.undo)

    def cut(self, edges: Iterable[Edge]) -> None:
        """Silences the nodes that are reached through these edges alone."""
        with self._lock:
            # If such a None came along an edge, eager too would have passed it on.
            for node, slots in self._edges.items():
                if not set(getattr(node, "absent_slots", ())).isdisjoint(slots):
                    return
            self.undo = self.undo or contextlib.ExitStack()
            pending = list(edges)
            while pending:
                node, slot = pending.pop()
                self._edges[node].remove(slot)
                if not self._edges[node]:
                    _silence(node, self.undo)
                    pending += _edges_from(node)

    @functools.cached_property
    def _edges(self) -> dict[Any, list[int]]:
        return edges_behind(self._roots)


def edges_behind(roots: Iterable[Any]) -> dict[Any, list[int]]:
    """For each node that these tensors or gradient edges reach, the slots that edges lead to."""
    found: dict[Any, list[int]] = collections.defaultdict(list)
    pending = [
        (root.node if isinstance(root, GradientEdge) else root.grad_fn, root.output_nr)
        for root in roots
    ]
    while pending:
        node, slot = pending.pop()
        if node is not None:
            if node not in found:
                pending += node.next_functions
            found[node].append(slot)
    return dict(found)


@never_a_frame
def run_backward(original: Callable[..., Any], roots: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of `torch.autograd._engine_run_backward`."""
    _running.append(current := BackwardPass(roots))
    try:
        return original(roots, *args, **kwargs)
    finally:
        _running.remove(current)
        if current.undo is not None:
            torch.compiler.disable(current.undo.close)()


@never_a_frame
def register_hook(original: Callable[..., Any], tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of a tensor's methods for hooks, since a node does not show those."""
    handle = original(tensor, *args, **kwargs)
    note_hooks([tensor])
    return handle


@never_a_frame
def enter_saved_tensor_hooks(original: Callable[..., Any], hooks: Any, /) -> Any:
    """Torch's nodes unpack what they have saved even if they have no gradient to use it on. For a
    checkpoint that would mean running its forward again, with all that it writes."""
    unpack = hooks.unpack_hook
    if isinstance(unpack, torch.fx.GraphModule):  # AOTAutograd traces such hooks
        return original(hooks)
    hooks.unpack_hook = functools.partial(_unpack_unless_silenced, unpack)
    try:
        return original(hooks)
    finally:
        hooks.unpack_hook = unpack


@never_a_frame
def _unpack_unless_silenced(unpack: Callable[[Any], torch.Tensor], packed: Any) -> torch.Tensor:
    node = torch._C._current_autograd_node() if _silenced else None
    if node in _silenced and not _is_from_extension(node):
        return torch.empty(0)
    return unpack(packed)


@never_a_frame
def note_hooks(values: Iterable[Any]) -> None:
    """Also gets the inputs of each new graph, whose hooks may be older than `register_hook`."""
    global _has_seen_leaf_hooks
    with torch._C.DisableTorchFunction():
        for x in values:
            if not isinstance(x, torch.Tensor):
                continue
            if x.grad_fn is None:
                _has_seen_leaf_hooks |= bool(x._backward_hooks or x._post_accumulate_grad_hooks)
            elif hooks := x._backward_hooks:
                node: Any = x.grad_fn
                node.metadata.setdefault(_TENSOR_HOOKS, {})[id(hooks)] = weakref.ref(hooks)


def order_accumulators(node: Any) -> None:
    """Has the leaves behind `node` get their gradients as in eager: the last to be used first."""
    # Ranks must agree on the order, though only one of them may have a hook.
    if _has_seen_leaf_hooks or has_process_group():
        for delay, (target, _) in enumerate(reversed(node.next_functions)):
            if target is not None and is_accumulator(target):
                target._set_sequence_nr(_ACCUMULATOR_PRIORITY - delay)


def accumulators_of(node: Any) -> dict[int, Any]:
    """For a graph's inputs that are leaves, by position. The node's first argument is no input."""
    positions = (k for k, is_needed in enumerate(node.needs_input_grad[1:]) if is_needed)
    targets = (target for target, _ in node.next_functions if target is not None)
    return {
        k: target for k, target in zip(positions, targets, strict=True) if is_accumulator(target)
    }


def edges_of(ctx: Any, arguments: Collection[int]) -> list[Edge]:
    """The edges from the node of a custom function to these of its arguments."""
    needed = [k for k, is_needed in enumerate(ctx.needs_input_grad) if is_needed]
    if set(arguments).isdisjoint(needed):
        return []
    return [edge for k, edge in zip(needed, _edges_from(ctx), strict=True) if k in arguments]


def skip_unreached(node: Any, edges: Iterable[Edge]) -> None:
    """Takes a running node, and the edges along which it gives no gradient.

    The node of a graph must have set `absent_slots` to its outputs that have had none.
    """
    edges = [edge for edge in edges if _could_notice(edge[0])]
    if edges and (current := BackwardPass.through(node)) is not None:
        current.cut(edges)


def first_uses(nodes: Iterable[Any]) -> dict[Any, Use]:
    """For each node that these have an edge to, the earliest such edge.

    The engine runs the nodes of a device from the highest sequence number down, and an accumulator
    as soon as all its shares have come.
    """
    return {
        target: Use(node._sequence_nr(), k)
        for node in sorted(nodes, key=lambda node: -node._sequence_nr())
        for k, (target, _) in enumerate(node.next_functions)
    }


def is_accumulator(node: Any) -> bool:
    return bool(node.name() == "torch::autograd::AccumulateGrad")


def hooks_of(accumulator: Any) -> Iterator[Callable[..., Any]]:
    """Those of the node and of its leaf. Hooks in C++, such as DDP's, cannot be seen."""
    leaf = accumulator.variable
    own = (leaf._backward_hooks, leaf._post_accumulate_grad_hooks)
    for hooks in filter(None, (*own, *_node_hooks(accumulator))):
        yield from hooks.values()


def _could_notice(node: Any) -> bool:
    if node is None or getattr(node, "takes_none", False):
        return False
    return not is_accumulator(node) or not all(map(takes_none, hooks_of(node)))


def takes_none(hook: Callable[..., Any]) -> bool:
    """`register_multi_grad_hook` waits for each node that the engine runs."""
    is_torchs = getattr(hook, "__module__", None) == "torch.autograd.graph"
    return is_torchs or getattr(hook, "takes_none", False) is True


def _is_from_extension(node: Any) -> bool:
    """A function in C++ that is not torch's makes zeros of an absent gradient, and uses them."""
    return type(node).__name__ == "CppFunction"


def _edges_from(node: Any) -> list[Edge]:
    return [edge for edge in node.next_functions if edge[0] is not None]


def _node_hooks(node: Any) -> Iterator[Hooks]:
    """A node shows its hooks only to the handle of one more."""
    for register in (node.register_prehook, node.register_hook):
        handle = register(None)
        hooks = handle.hooks_dict_ref()
        del hooks[handle.id]
        yield hooks


def _silence(node: Any, undo: contextlib.ExitStack) -> None:
    """A leaf may also be in a nested pass, which does give it a gradient."""
    _silenced.add(node)
    undo.callback(_silenced.discard, node)
    references = node.metadata.get(_TENSOR_HOOKS, {}).values()
    tables = [*_node_hooks(node), *(reference() for reference in references)]
    if is_accumulator(node):
        tables.append(node.variable._backward_hooks)
    for hooks in filter(None, tables):
        _wrap_all(hooks, _unless_absent, undo)
    if is_accumulator(node) and (hooks := node.variable._post_accumulate_grad_hooks):
        arrivals = _Arrivals()
        undo.enter_context(node.register_prehook(arrivals.note))
        _wrap_all(hooks, arrivals.unless_absent, undo)
    if _is_from_extension(node):
        undo.enter_context(node.register_hook(_drop_gradients))
    if isinstance(node, BackwardCFunction):
        for name in ("apply", "apply_boxed"):
            vars(node)[name] = functools.partial(_no_gradients, len(node.needs_input_grad))
            undo.callback(vars(node).pop, name, None)


def _wrap_all(hooks: Hooks, wrapper: Callable[..., Any], undo: contextlib.ExitStack) -> None:
    for key, hook in list(hooks.items()):
        if not takes_none(hook):
            wrapped = functools.partial(wrapper, hook)
            _replace(hooks, key, hook, wrapped)
            undo.callback(_replace, hooks, key, wrapped, hook)


def _replace(hooks: Hooks, key: int, old: object, new: Callable[..., Any]) -> None:
    if hooks.get(key) is old:
        dict.__setitem__(hooks, key, new)  # a subclass would take it for a new hook


@never_a_frame
def _unless_absent(hook: Callable[..., Any], *args: Any) -> Any:
    for gradient in args[-1] if isinstance(args[-1], tuple) else args:
        if gradient is not None:
            return hook(*args)
    return None


class _Arrivals:
    """For the hooks that follow accumulation, which are not shown the gradient."""

    _is_absent = False

    @never_a_frame
    def note(self, gradients: Sequence[Any]) -> None:
        self._is_absent = gradients[0] is None

    @never_a_frame
    def unless_absent(self, hook: Callable[..., Any], leaf: torch.Tensor) -> Any:
        return None if self._is_absent else hook(leaf)


@never_a_frame
def _drop_gradients(gradients: Sequence[Any], tangents: Sequence[Any]) -> tuple[None, ...]:
    return (None,) * len(gradients)


@never_a_frame
def _no_gradients(count: int, *unused: Any) -> tuple[None, ...]:
    return (None,) * count
