"""A layer graph: the graph that several modules share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed.device_mesh
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from hotpass._compat.modes import Modes, backend_flags


class Subclass(NamedTuple):
    """What a wrapper subclass, such as DTensor, flattens to."""

    kind: Any
    context: Any
    parts: dict[str, Any]  # a `TensorSpec` for each tensor


@dataclass(frozen=True, eq=False)
class TensorSpec:
    """All that a trace knows about a tensor."""

    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    subclass: Subclass | None = None

    @staticmethod
    def of(tensor: Any) -> "TensorSpec":
        subclass = None
        if is_traceable_wrapper_subclass(tensor):
            names, context = tensor.__tensor_flatten__()
            parts = {name: getattr(tensor, name) for name in names}
            specs = {n: TensorSpec.of(p) if torch.is_tensor(p) else p for n, p in parts.items()}
            subclass = Subclass(type(tensor), context, specs)
        sizes, strides = tuple(tensor.shape), tensor.stride()
        return TensorSpec(
            sizes, strides, tensor.dtype, tensor.device, tensor.requires_grad, subclass
        )

    def empty(self) -> torch.Tensor:
        return self.assemble(
            lambda s: torch.empty_strided(s.sizes, s.strides, dtype=s.dtype, device=s.device)
        )

    def plain_parts(self) -> list["TensorSpec"]:
        """Those of its `inner_tensors`."""
        if self.subclass is None:
            return [self]
        specs = (spec for spec in self.subclass.parts.values() if isinstance(spec, TensorSpec))
        return [part for spec in specs for part in spec.plain_parts()]

    def assemble(self, make: Callable[["TensorSpec"], torch.Tensor]) -> torch.Tensor:
        """Such a tensor, of the plain ones that `make` gives, in the order of `inner_tensors`."""
        if self.subclass is None:
            return make(self)
        kind, context, specs = self.subclass
        parts = {n: s.assemble(make) if isinstance(s, TensorSpec) else s for n, s in specs.items()}
        tensor: torch.Tensor = kind.__tensor_unflatten__(parts, context, self.sizes, self.strides)
        return tensor

    def describes(self, tensor: Any) -> bool:
        other = spec_of(tensor)
        return (
            other is not None and self.requires_grad == other.requires_grad and self._is_like(other)
        )

    def _is_like(self, other: Any) -> bool:
        return (
            isinstance(other, TensorSpec)
            and (other.dtype, other.device) == (self.dtype, self.device)
            and same_sizes(other.sizes, self.sizes)
            and same_sizes(other.strides, self.strides)
            and _same_subclass(self.subclass, other.subclass)
        )


def _same_subclass(first: Subclass | None, second: Subclass | None) -> bool:
    if first is None or second is None:
        return first is second
    if (first.kind, list(first.parts)) != (second.kind, list(second.parts)):
        return False
    pairs = zip(first.parts.values(), second.parts.values(), strict=True)
    try:
        return bool(first.context == second.context) and all(
            a._is_like(b) if isinstance(a, TensorSpec) else _real(a) == _real(b) for a, b in pairs
        )
    except Exception:  # a context may hold anything
        return False


def _real(value: Any) -> Any:
    return getattr(value, "real_obj", value)


def is_mesh(value: Any) -> bool:
    """Newer releases of torch make a graph input of a device mesh. It never changes."""
    return isinstance(_real(value), torch.distributed.device_mesh.DeviceMesh)


def inner_tensors(value: Any) -> list[Any]:
    """The tensors that hold the data of `value`: itself, unless it is a wrapper subclass."""
    if not is_traceable_wrapper_subclass(value):
        return [value] if isinstance(value, torch.Tensor) and value.layout == torch.strided else []
    parts = (getattr(value, name) for name in value.__tensor_flatten__()[0])
    return [tensor for part in parts for tensor in inner_tensors(part)]


def spec_of(value: Any) -> TensorSpec | None:
    """That of an example value, if it says everything about the value but its storage offset."""
    parts = inner_tensors(value)
    if not parts or any(type(part) is not FakeTensor for part in parts):
        return None
    is_special = any(x.is_conj() or x.is_neg() or x.is_nested for x in (value, *parts))
    return None if is_special else TensorSpec.of(value)


def has_offset(value: Any) -> bool:
    return not all(same_sizes([part.storage_offset()], [0]) for part in inner_tensors(value))


def is_plain(value: Any) -> bool:
    return type(value) is FakeTensor and spec_of(value) is not None and not has_offset(value)


def same_sizes(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether the sizes are sure to be equal. Adds no guard."""
    return len(first) == len(second) and all(
        _expression(a) == _expression(b) or statically_known_true(a == b)
        for a, b in zip(first, second, strict=True)
    )


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


class ViewSpec(NamedTuple):
    """Where an output lies in a tensor that the layer has made."""

    base: int  # the first output that lies in that tensor, or the one that is it
    base_spec: TensorSpec
    offset: Any


class LayerGraph:
    """The callee of the one node that stands for a module's call in the outer graph.

    Its inputs are tensors, then sizes and device meshes, then the floats in which the layers
    differ. Its outputs are new tensors, or `views` of such.
    """

    __name__ = "layer"

    def __init__(
        self,
        body: GraphModule,
        inputs: list[Any],
        outputs: list[TensorSpec],
        views: dict[int, ViewSpec],
        written: list[int],
        reads_storage: bool,
    ) -> None:
        self.body = body
        self.inputs: list[Any] = inputs  # without the floats
        self.outputs, self.views = outputs, views
        self.written = written  # the inputs whose versions it raises
        self.reads_storage = reads_storage
        self.modes = Modes.current()
        self.flags = backend_flags()
        # What AOTAutograd is to see in place of the body, while it traces a caller.
        self.opaque: Callable[..., Sequence[torch.Tensor]] | None = None

    def can_take(self, value: Any) -> bool:
        return not (self.reads_storage and has_offset(value))

    def __call__(self, *args: Any) -> Sequence[torch.Tensor]:
        kind = type(inner_tensors(args[0])[0])
        if kind is FakeTensor:  # the caller only wants the types
            torch.autograd.graph.increment_version([args[i] for i in self.written])
            return self._example_results()
        if kind is FunctionalTensor and self.opaque is not None:
            return self.opaque(*args)
        # Unlike a plain call, the interpreter passes each node's source line on to a tracer.
        return tuple(torch.fx.Interpreter(self.body).run(*args))

    def _example_results(self) -> tuple[torch.Tensor, ...]:
        specs = {i: spec for i, spec in enumerate(self.outputs) if i not in self.views}
        specs |= {view.base: view.base_spec for view in self.views.values()}
        bases = {i: _example_result(spec) for i, spec in specs.items()}
        return tuple(
            bases[view.base].as_strided(spec.sizes, spec.strides, view.offset)
            if (view := self.views.get(i))
            else bases[i]
            for i, spec in enumerate(self.outputs)
        )


def _example_result(spec: TensorSpec) -> torch.Tensor:
    if not spec.requires_grad:
        return spec.empty()
    with torch.enable_grad():  # a leaf could not be written into
        if spec.subclass is not None:  # whose `empty` may be such a leaf
            return spec.empty().requires_grad_().clone()
        return spec.empty().copy_(spec.empty().requires_grad_())
