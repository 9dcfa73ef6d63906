"""A layer graph: the graph that several modules share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hotpass._compat.modes import Modes, backend_flags


@dataclass(frozen=True, eq=False)
class TensorSpec:
    """All that a trace knows about a tensor."""

    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @staticmethod
    def of(tensor: torch.Tensor) -> "TensorSpec":
        sizes, strides = tuple(tensor.shape), tensor.stride()
        return TensorSpec(sizes, strides, tensor.dtype, tensor.device, tensor.requires_grad)

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.sizes, self.strides, dtype=self.dtype, device=self.device)

    def describes(self, tensor: Any) -> bool:
        return (
            is_plain(tensor)
            and (tensor.dtype, tensor.device) == (self.dtype, self.device)
            and tensor.requires_grad == self.requires_grad
            and same_sizes(tensor.shape, self.sizes)
            and same_sizes(tensor.stride(), self.strides)
        )


def is_plain(tensor: Any) -> bool:
    """Whether a `TensorSpec` says everything about this example value."""
    return (
        type(tensor) is FakeTensor
        and tensor.layout == torch.strided
        and not (tensor.is_conj() or tensor.is_neg() or tensor.is_nested)
        and same_sizes([tensor.storage_offset()], [0])
    )


def same_sizes(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether the sizes are sure to be equal. Adds no guard."""
    return len(first) == len(second) and all(
        _expression(a) == _expression(b) or statically_known_true(a == b)
        for a, b in zip(first, second, strict=True)
    )


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


class LayerGraph:
    """The callee of the one node that stands for a module's call in the outer graph.

    Its inputs are tensors and then sizes. Its outputs are new tensors.
    """

    __name__ = "layer"

    def __init__(self, body: GraphModule, inputs: list[Any], outputs: list[TensorSpec]) -> None:
        self.body = body
        self.inputs: list[TensorSpec | torch.SymInt] = inputs
        self.outputs = outputs
        self.modes = Modes.current()
        self.flags = backend_flags()
        # What AOTAutograd is to see in place of the body, while it traces a caller.
        self.opaque: Callable[..., Sequence[torch.Tensor]] | None = None

    def __call__(self, *args: Any) -> Sequence[torch.Tensor]:
        if any(type(arg) is FakeTensor for arg in args):  # the caller only wants the types
            return tuple(map(_example_result, self.outputs))
        if self.opaque is not None and any(type(arg) is FunctionalTensor for arg in args):
            return self.opaque(*args)
        # Unlike a plain call, the interpreter passes each node's source line on to a tracer.
        results: Sequence[torch.Tensor] = torch.fx.Interpreter(self.body).run(*args)
        return results


def _example_result(spec: TensorSpec) -> torch.Tensor:
    if not spec.requires_grad:
        return spec.empty()
    with torch.enable_grad():  # a leaf could not be written into
        return spec.empty().copy_(spec.empty().requires_grad_())
