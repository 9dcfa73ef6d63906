"""Takes tensor subclasses, such as DTensor, apart at the boundary of a layer function.

The function works on plain tensors. The caller unwraps its arguments and wraps the results, and the
traced body does the opposite. Gradients cross the same boundary, so both sides must agree on what
each is wrapped as: a DTensor's gradient may be a partial sum where the tensor is replicated.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from hotpass._lowering.layer_graph import LayerGraph, TensorSpec, inner_tensors


class Boundary:
    """Between a layer graph and its function, whose arguments are plain tensors and then sizes."""

    def __init__(self, layer: LayerGraph) -> None:
        self._inputs, self._outputs = layer.inputs, layer.outputs
        specs = (spec for spec in (*layer.inputs, *layer.outputs) if isinstance(spec, TensorSpec))
        self.has_subclasses = any(spec.subclass for spec in specs)
        # How the gradients of subclasses are wrapped, by position. Tracing the body finds out.
        self._gradients: dict[int, TensorSpec] = {}
        self._tangents: dict[int, TensorSpec] = {}

    def examples(self) -> list[Any]:
        """Arguments to trace the function with."""
        tensors = [
            part.empty().requires_grad_(spec.requires_grad)
            for spec in self._inputs
            if isinstance(spec, TensorSpec)
            for part in spec.plain_parts()
        ]
        return [*tensors, *(size for size in self._inputs if isinstance(size, torch.SymInt))]

    def run_body(self, body: Callable[..., Any], flat: Sequence[Any]) -> list[torch.Tensor]:
        remaining = iter(flat)

        def argument(position: int, spec: Any) -> Any:
            if isinstance(spec, TensorSpec):
                return _wrap(spec, remaining, functools.partial(self._note_gradient, position))
            # Anything but a size is a device mesh, which every call has in common.
            return next(remaining) if isinstance(spec, torch.SymInt) else spec

        results = body(*itertools.starmap(argument, enumerate(self._inputs)))
        for position, spec in enumerate(self._outputs):
            if spec.subclass and spec.requires_grad:
                self._tangents[position] = _tangent_spec(results[position])
        return _unwrap(results, self._tangents)

    def call(self, function: Callable[..., Any], args: Sequence[Any]) -> tuple[torch.Tensor, ...]:
        pairs = zip(args, self._inputs, strict=True)
        sizes = [arg for arg, spec in pairs if isinstance(spec, torch.SymInt)]
        results = iter(function(*_unwrap(args, self._gradients), *sizes))
        return tuple(
            _wrap(spec, results, functools.partial(self._coerce_tangent, position))
            for position, spec in enumerate(self._outputs)
        )

    def _note_gradient(self, position: int, gradient: torch.Tensor) -> torch.Tensor:
        self._gradients[position] = TensorSpec.of(gradient)
        return gradient

    def _coerce_tangent(self, position: int, tangent: Any) -> Any:
        subclass: Any = self._tangents[position].subclass
        if type(tangent) is subclass.kind and tangent.__tensor_flatten__()[1] == subclass.context:
            return tangent
        return tangent.__coerce_same_metadata_as_tangent__(subclass.context)


def _tangent_spec(output: Any) -> TensorSpec:
    """How the gradient of this output is to be wrapped. It is AOTAutograd's own guess."""
    if not hasattr(output, "__coerce_same_metadata_as_tangent__"):
        raise NotImplementedError("its gradient may arrive wrapped in any way")
    with disable_proxy_modes_tracing():
        example = output.detach()
        return TensorSpec.of(getattr(example, "__coerce_tangent_metadata__", lambda: example)())


def _unwrap(values: Sequence[Any], gradients: dict[int, TensorSpec]) -> list[torch.Tensor]:
    """The plain tensors in `values`. Those at `gradients` pass theirs back, wrapped like that."""
    parts = (
        _Unwrap.apply(gradients[i], value) if i in gradients else inner_tensors(value)  # type: ignore[no-untyped-call]
        for i, value in enumerate(values)
    )
    return list(itertools.chain.from_iterable(parts))


def _wrap(spec: TensorSpec, parts: Iterator[Any], on_gradient: Callable[[Any], Any]) -> Any:
    """Takes what it needs of `parts`. `on_gradient` gets the gradient, and gives the one to use."""
    own = list(itertools.islice(parts, len(spec.plain_parts())))
    if spec.subclass is None or not spec.requires_grad:
        return _assemble(spec, own)
    return _Wrap.apply(spec, on_gradient, *own)  # type: ignore[no-untyped-call]


def _assemble(spec: TensorSpec, parts: Sequence[Any]) -> torch.Tensor:
    remaining = iter(parts)
    return spec.assemble(lambda _: next(remaining))


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: TensorSpec, tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.gradient = gradient
        ctx.set_materialize_grads(False)
        return tuple(part.view_as(part) for part in inner_tensors(tensor))

    @staticmethod
    def backward(ctx: Any, *parts: Any) -> tuple[Any, ...]:
        is_absent = any(part is None for part in parts)
        return None, None if is_absent else _assemble(ctx.gradient, parts)


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spec: TensorSpec, on_gradient: Any, *parts: Any) -> torch.Tensor:
        ctx.on_gradient, ctx.count = on_gradient, len(parts)
        ctx.set_materialize_grads(False)
        return _assemble(spec, [part.view_as(part) for part in parts])

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        if gradient is None:
            return (None,) * (2 + ctx.count)
        return None, None, *inner_tensors(ctx.on_gradient(gradient))
