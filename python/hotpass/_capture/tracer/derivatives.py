"""Traces code that takes derivatives itself: force fields, gradient penalties and flow matching.

`torch.autograd.grad` stays one call in the graph. AOTAutograd runs it, so its work becomes a part
of forward, and is differentiated with the rest.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch._dynamo import config
from torch._dynamo.exc import UnspecializeRestartAnalysis, unimplemented
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch._ops import HigherOrderOperator
from torch.autograd import forward_ad

from hotpass._capture.tracer.calls import add_call
from hotpass._compat.nodes import example
from hotpass._lowering.layer_graph import LayerGraph
from hotpass._ops.norms import NORMS, norm_then_affine
from hotpass._ops.recurrent import recurrent

_PARAMETERS = ("outputs", "inputs", "grad_outputs", "retain_graph", "create_graph")


def call_torch(original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if forward_ad._current_level >= 0 and function.value in NORMS:
        return add_call(tx, norm_then_affine, args, kwargs, NORMS.index(function.value))
    if function.value is not torch.autograd.grad or len(args) > len(_PARAMETERS):
        return original(function, tx, args, kwargs)
    targets = [node.target for node in tx.output.graph.nodes]
    if any(isinstance(target, LayerGraph) for target in targets):  # autograd cannot see into one
        _restart(tx, "hotpass_without_reuse")
    is_opaque = (isinstance(t, HigherOrderOperator) or t is recurrent for t in targets)
    if not tx.output.is_root_tracer() or any(is_opaque):
        _break_graph("autograd.grad", "It follows a call that has no second derivative in a graph.")
    _guard_leaves(tx)
    named = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
    named["retain_graph"] = ConstantVariable.create(True)  # the graph's own backward comes later
    positional = [named.pop(name) for name in _PARAMETERS[:2] if name in named]
    with config.patch(trace_autograd_ops=True):
        return original(function, tx, positional, named)


def _guard_leaves(tx: Any) -> None:
    """An input with a history may have been computed from another one, outside the graph."""
    for source, variable in list(tx.output.input_source_to_var.items()):
        if isinstance(variable, TensorVariable) and variable.class_type is not torch.nn.Parameter:
            value = example(variable.as_proxy().node)
            if value.requires_grad and value.grad_fn is None:
                install_guard(AttrSource(source, "grad_fn").make_guard(GuardBuilder.NONE_MATCH))


def call_method(
    original: Callable[..., Any], tensor: Any, tx: Any, name: str, args: Any, kwargs: Any
) -> Any:
    """Traces `requires_grad_()` on a tensor that the graph has made."""
    if name != "requires_grad_" or not tx.output.is_root_tracer():
        return original(tensor, tx, name, args, kwargs)
    value = example(tensor.as_proxy().node)
    flags = [x.is_python_constant() and x.as_python_constant() for x in (*args, *kwargs.values())]
    if flags not in ([], [True]) or value.requires_grad or not value.is_floating_point():
        return original(tensor, tx, name, args, kwargs)
    inputs = map(example, tx.output.graph.find_nodes(op="placeholder"))
    if any(value is x for x in inputs) or hasattr(tx.speculation_log, "hotpass_leaf_escapes"):
        _break_graph("requires_grad_", "Code outside the graph can see the tensor.")
    tx.output.create_proxy("call_method", name, (tensor.as_proxy(),), {})
    value.requires_grad_()
    tensor.requires_grad = True
    vars(tx.output).setdefault("hotpass_leaves", []).append(value)
    return tensor


def check_outputs(output: Any, tx: Any, returned: Sequence[Any], *_: Any) -> None:
    """Is told what a graph returns. A leaf that the graph has made must stay inside it.

    If no input needs a gradient there is no backward, so no output can need one either.
    """
    leaves = getattr(output, "hotpass_leaves", ())
    if not leaves:
        return
    values = [example(x.as_proxy().node) for x in returned if isinstance(x, TensorVariable)]
    inputs = [example(node) for node in output.graph.find_nodes(op="placeholder") if node.users]
    has_backward = any(isinstance(x, torch.Tensor) and x.requires_grad for x in inputs)
    if any(x.requires_grad and (x.is_leaf or not has_backward) for x in values):
        _restart(tx, "hotpass_leaf_escapes")


def enter_forward_mode(manager: Any, tx: Any, *_: Any) -> None:
    """Torch's forward-mode formulas cannot take symbolic sizes."""
    if not hasattr(tx.speculation_log, "hotpass_fixed_sizes"):
        _restart(tx, "hotpass_fixed_sizes")


def choose_sizes(
    original: Callable[..., Any],
    tensor: torch.Tensor,
    tx: Any,
    source: Any,
    static_shapes: bool,
    *args: Any,
    **kwargs: Any,
) -> Any:
    static_shapes = static_shapes or hasattr(tx.speculation_log, "hotpass_fixed_sizes")
    return original(tensor, tx, source, static_shapes, *args, **kwargs)


def _restart(tx: Any, flag: str) -> NoReturn:
    """Traces the frame again. Dynamo's log of speculations is what outlives the attempt."""
    setattr(tx.speculation_log, flag, True)
    raise UnspecializeRestartAnalysis(restart_reason=flag)


def _break_graph(name: str, why: str) -> NoReturn:
    unimplemented(gb_type=f"Call of {name}", context=name, explanation=why, hints=[])
