"""Adapts the autograd function that AOTAutograd builds, for the graphs that run through it.

It would make zeros for the gradient of an unused output, and fail if that output is a tensor
subclass. Here such a gradient stays None, and so do the gradients that depend on it alone.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import (
    SubclassGetAttrAOTInput,
    SubclassGetAttrAOTOutput,
)
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from hotpass._lowering.core import Traced
from hotpass._lowering.importer import is_tangent
from hotpass._runtime import backward_pass
from hotpass._runtime.compiled import Compiled
from hotpass._runtime.intermediates import OutputUses
from hotpass._runtime.recomputation import hooks_saved_tensors, must_save_as_eager
from hotpass._runtime.saved_objects import SavedContext

_ABSENT = "hotpass_absent"


def adapt_function(
    wrapped: Callable[..., Any], graph: GraphModule, metadata: Any, uses: OutputUses | None
) -> Callable[..., Any]:
    """Calls `wrapped`, and sets up the autograd node that it makes."""

    def call(*args: Any) -> Any:
        if hooks_saved_tensors() and must_save_as_eager(graph):
            return graph(*args)
        outputs = wrapped(*args)
        if (node := _node_of(outputs, metadata)) is not None:
            node.set_materialize_grads(False)
            function = node._forward_cls
            if function.maybe_subclass_metadata and not hasattr(function.backward, _ABSENT):
                _drop_placeholders(function)
                function.metadata.bw_donated_idxs = []  # or `retain_graph=True` raises
            node.register_hook(_after_backward)
            if uses is not None:
                uses.watch(node, outputs)
                node.register_prehook(functools.partial(_run_hooks, node.intermediates))
        return outputs

    return call


def has_subclasses(traced: Traced) -> bool:
    """Whether AOTAutograd has taken an input or an output apart into its inner tensors."""
    inputs = [node.meta.get("desc") for node in traced.graph.find_nodes(op="placeholder")]
    outputs = traced.graph.output_node().meta.get("desc", ())
    inner = (SubclassGetAttrAOTInput, SubclassGetAttrAOTOutput)
    return any(isinstance(origin, inner) for origin in (*inputs, *outputs))


class WithSubclasses:
    """A compiled graph whose tangents and gradients AOTAutograd takes apart and rebuilds.

    It passes one None for all the inner tensors of an absent tangent, and needs a tensor for each
    inner tensor of a gradient. Those that only give a structure, as a jagged tensor's offsets do,
    must be the input's very own.
    """

    def __init__(self, compiled: Compiled, traced: Traced) -> None:
        self._compiled = compiled
        self.saved_tensors = compiled.saved_tensors
        self.saved_sizes = compiled.saved_sizes + 1
        inputs = traced.graph.find_nodes(op="placeholder")
        inner = itertools.groupby(filter(is_tangent, inputs), _outer_tensor)
        self._widths = [len(list(tangents)) for _, tangents in inner]
        examples = [getattr(node, "meta", {}).get("val") for node in traced.gradients]
        self._kinds = [
            (x.ndim, x.dtype, x.device) if torch.is_tensor(x) else None for x in examples
        ]
        self._structures = _find_structures(traced)

    def forward(self, args: list[Any]) -> list[Any]:
        context = SavedContext()
        context.value = {gradient: args[i] for gradient, i in self._structures.items()}
        return [*self._compiled.forward(args), context]

    def backward(self, args: list[Any]) -> list[Any]:
        structures = args.pop(self.saved_sizes - 1).value
        position = self._compiled.saved_sizes + self.saved_tensors
        for width in self._widths:
            if args[position] is None:
                args[position : position + 1] = [None] * width
            position += width
        pairs = zip(self._compiled.backward(args), self._kinds, strict=True)
        results = [_placeholder(*kind) if x is None and kind else x for x, kind in pairs]
        return [structures.get(i, x) for i, x in enumerate(results)]


def _find_structures(traced: Traced) -> dict[int, int]:
    """For each inner tensor of a gradient that holds no values, the position of the input's."""
    inputs = [node for node in traced.graph.find_nodes(op="placeholder") if not is_tangent(node)]
    positions = {
        (origin.base, origin.attr): i
        for i, node in enumerate(inputs)
        if isinstance(origin := node.meta.get("desc"), SubclassGetAttrAOTInput)
        and isinstance(value := node.meta.get("val"), torch.Tensor)
        and ((not value.is_floating_point() and not value.is_complex()) or _is_empty(value))
    }
    origins = traced.graph.output_node().meta["desc"][traced.returns :]
    return {
        i: positions[key]
        for i, origin in enumerate(origins)
        if isinstance(origin, SubclassGetAttrAOTOutput)
        and (key := (getattr(origin.base, "grad_of", None), origin.attr)) in positions
    }


def _is_empty(tensor: torch.Tensor) -> bool:
    return any(isinstance(size, int) and size == 0 for size in tensor.shape)


def _outer_tensor(tangent: Node) -> object:
    origin = tangent.meta.get("desc")
    while isinstance(origin, SubclassGetAttrAOTInput):
        origin = origin.base
    return origin or tangent


def _placeholder(rank: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    tensor = torch.empty([0] * rank, dtype=dtype, device=device)
    setattr(tensor, _ABSENT, True)
    return tensor


def _is_absent(gradient: Any) -> bool:
    if is_traceable_wrapper_subclass(gradient):
        return any(_is_absent(getattr(gradient, name)) for name in gradient.__tensor_flatten__()[0])
    return hasattr(gradient, _ABSENT)


def _drop_placeholders(function: Any) -> None:
    original = function.backward

    @torch.compiler.disable
    def backward(*args: Any) -> tuple[Any, ...]:
        return tuple(None if _is_absent(gradient) else gradient for gradient in original(*args))

    setattr(backward, _ABSENT, True)
    function.backward = staticmethod(backward)


def _node_of(outputs: Sequence[Any], metadata: Any) -> Any:
    for output in filter(torch.is_tensor, outputs):
        for node in (output.grad_fn, getattr(output._base, "grad_fn", None)):
            if _inner_metadata(getattr(node, "_forward_cls", None)) is metadata:
                return node
    return None


def _inner_metadata(function: Any) -> Any:
    """What AOTAutograd shows a compiler: it describes the graph without its subclasses."""
    outer = getattr(function, "maybe_subclass_metadata", None)
    return getattr(function, "metadata", None) if outer is None else outer.fw_metadata


@torch.compiler.disable
def _after_backward(gradients: Sequence[Any], tangents: Sequence[Any]) -> None:
    node: Any = torch._C._current_autograd_node()
    backward_pass.order_accumulators(node)
    node.absent_slots = [slot for slot, tangent in enumerate(tangents) if tangent is None]
    pairs = zip(gradients, node.next_functions, strict=True)
    backward_pass.skip_unreached(node, [edge for gradient, edge in pairs if gradient is None])


@torch.compiler.disable
def _run_hooks(intermediates: Any, tangents: Sequence[Any]) -> tuple[Any, ...]:
    hooked = list(tangents)
    intermediates.backward(hooked)
    return tuple(hooked)
