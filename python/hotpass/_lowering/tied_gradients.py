"""Makes what each node of autograd sends back depend on the gradients that it is given.

Eager does not run a node that no gradient reaches. The core only drops what is computed from absent
gradients, so it would keep a result that ignores them: the zeros that `floor` sends back, or the
ones with which a custom backward injects an auxiliary loss. `hotpass.tie` states the dependence,
and the core removes each tie that changes nothing.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from hotpass._lowering.layer_graph import inner_tensors

aten = torch.ops.aten

_library = torch.library.Library("hotpass", "FRAGMENT")
_library.define("tie(Tensor value, Tensor[] gradients) -> Tensor")
_library.impl("tie", lambda value, gradients: value.clone(), "CompositeExplicitAutograd")

_ZEROS = (aten.zeros, aten.zeros_like, aten.new_zeros, aten._efficientzerotensor)
# The Python functions in these are linear in their gradients.
_LINEAR = ("torch.distributed", "torch.nested", "hotpass", "GeneratedBackwardFor_hotpass")

Gradients = tuple[Tensor | None, ...]


def run_backward(original: Callable[..., Any], outputs: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of `torch.autograd._engine_run_backward` while a frame is compiled."""
    is_traced = get_proxy_mode() is not None and not args[2]  # which is `create_graph`
    with contextlib.ExitStack() as hooks:
        for node in _nodes_behind(outputs) if is_traced else ():
            if not isinstance(node, BackwardCFunction):
                hooks.enter_context(node.register_hook(_tie_zeros))
            elif not _is_linear(type(node)):
                hooks.enter_context(node.register_prehook(_tie_together))
                hooks.enter_context(node.register_hook(_tie_all))
        return original(outputs, *args, **kwargs)


def register_hook(original: Callable[..., Any], tensor: Tensor, hook: Callable[..., Any]) -> Any:
    """Takes the place of a tensor's method while a frame is compiled."""

    def tied_hook(gradient: Tensor) -> Any:
        result = hook(gradient)
        return result if torch.is_grad_enabled() else _tied(result, (gradient,))

    return original(tensor, hook if get_proxy_mode() is None else tied_hook)


def _nodes_behind(outputs: Sequence[Any]) -> Iterator[Any]:
    seen, pending = set(), [getattr(output, "grad_fn", None) for output in outputs]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and node.next_functions:
            seen.add(node)
            pending += (following for following, _ in node.next_functions)
            yield node


def _is_linear(kind: Any) -> bool:
    return kind._forward_cls.__module__.startswith(_LINEAR) or kind.__name__.startswith(_LINEAR)


def _tie_together(given: Gradients) -> Gradients:
    """A function that runs gets zeros for the gradients of its unused outputs."""
    return _tie_all(given, given) if sum(x is not None for x in given) > 1 else given


def _tie_all(results: Gradients, given: Gradients) -> Gradients:
    return tuple(_tied(result, given) for result in results)


def _tie_zeros(results: Gradients, given: Gradients) -> Gradients:
    return tuple(_tied(x, given) if any(map(_is_zeros, _values(x))) else x for x in results)


def _is_zeros(x: FunctionalTensor) -> bool:
    mode: Any = get_proxy_mode()
    slot: Any = get_proxy_slot(torch._from_functional_tensor(x.elem), mode.tracer, None)
    return slot is not None and getattr(slot.proxy.node.target, "overloadpacket", None) in _ZEROS


def _tied(result: Any, given: Gradients) -> Any:
    witnesses = [x for gradient in given for x in _values(gradient)[:1]]
    if not witnesses or not _values(result):
        return result
    if not is_traceable_wrapper_subclass(result):
        return torch.ops.hotpass.tie(result, witnesses)
    names, context = result.__tensor_flatten__()
    parts = {name: _tied(getattr(result, name), given) for name in names}
    return result.__tensor_unflatten__(parts, context, result.shape, result.stride())


def _values(gradient: Any) -> list[FunctionalTensor]:
    """Its inner tensors, without those that only give a structure, as a jagged tensor's offsets."""
    return [
        x
        for x in inner_tensors(gradient)
        if type(x) is FunctionalTensor
        and (x.is_floating_point() or x.is_complex())
        and not any(isinstance(size, int) and size == 0 for size in x.shape)
    ]
