"""Traces code that takes derivatives itself: force fields, gradient penalties and flow matching.

`torch.autograd.grad` stays one call in the graph. AOTAutograd runs it, so its work becomes a part
of forward, and is differentiated with the rest.
"""

from collections.abc import Callable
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
    # For a GPU the engine would run the fake backward on another thread.
    with config.patch(trace_autograd_ops=True), torch.autograd.set_multithreading_enabled(False):
        return original(function, tx, positional, named)


def call_skipped(
    original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    """Libraries ask this to choose an attention that `torch.func` can differentiate."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
    if function.value is is_wrapped and len(args) == 1 and isinstance(args[0], TensorVariable):
        return ConstantVariable.create(is_wrapped(example(args[0].as_proxy().node)))
    return original(function, tx, args, kwargs)


def _guard_leaves(tx: Any) -> None:
    """An input with a history may have been computed from another one, outside the graph."""
    for source, variable in list(tx.output.input_source_to_var.items()):
        if isinstance(variable, TensorVariable) and variable.class_type is not torch.nn.Parameter:
            value = example(variable.as_proxy().node)
            if value.requires_grad and value.grad_fn is None:
                install_guard(AttrSource(source, "grad_fn").make_guard(GuardBuilder.NONE_MATCH))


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
