"""Remembers the types that operators give on fake tensors, for as long as one frame compiles.

Torch works each one out by running a decomposition over symbolic sizes: in Dynamo, again for the
second layer of a stack, and twice more in AOTAutograd. Its own cache serves every frame, so it has
to rename symbols and prove that it drops no guard, which costs more than it saves. Within one
`ShapeEnv` neither is needed: the first run has left its guards there.
"""

import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager

from hotpass._runtime.overlaps import storage_of

_CONSTANTS = {
    *(bool, int, str, types.NoneType),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
}
_NOT_FROM_TYPES = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.inplace_view,
}
_LIFTS = (torch.ops.aten.lift_fresh.default, torch.ops.aten.lift_fresh_copy.default)


class _Unusual(Exception):
    """A value that is more than its type."""


class _Result(NamedTuple):
    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any
    dtype: torch.dtype
    device: torch.device
    base: int | None  # among the operator's tensors, the one that this is a view of

    def make(self, mode: Any, tensors: list[FakeTensor]) -> FakeTensor:
        with in_kernel_invocation_manager(mode), torch._C._DisablePythonDispatcher():
            if self.base is None:
                meta = torch.empty_strided(
                    self.sizes, self.strides, dtype=self.dtype, device="meta"
                )
            else:
                meta = tensors[self.base].as_strided(self.sizes, self.strides, self.offset)
        return FakeTensor(mode, meta, self.device)


def dispatch(
    original: Callable[..., Any],
    mode: Any,
    operator: Any,
    kinds: Any,
    args: Any = (),
    kwargs: Any = None,
) -> Any:
    """Takes the place of `FakeTensorMode.dispatch`."""
    shapes = mode.shape_env
    if shapes is None or not _follows_from_types(operator) or mode.propagate_real_tensors:
        return original(mode, operator, kinds, args, kwargs)
    tensors: list[FakeTensor] = []
    try:
        given = (args, *kwargs.items()) if kwargs else (args,)
        described = _describe(given, mode, tensors)
    except _Unusual:
        return original(mode, operator, kinds, args, kwargs)
    bases = _first_places(tensors)
    key = (operator, _settings(), described, *[bases[storage_of(x)] for x in tensors])
    known = vars(shapes).setdefault("hotpass_results", {})
    if key in known:
        return _make(known[key], mode, tensors)
    result = original(mode, operator, kinds, args, kwargs)
    if not shapes._suppress_guards_tls():
        try:
            _describe(result, mode, [])
            known[key] = _remember(result, tensors, bases, set())
        except _Unusual:
            pass
    return result


@functools.cache
def _follows_from_types(operator: Any) -> bool:
    return (
        isinstance(operator, OpOverload)
        and operator.namespace in ("aten", "prims")
        and not operator._schema.is_mutable
        and any("Tensor" in str(result.type) for result in operator._schema.returns)
        and _NOT_FROM_TYPES.isdisjoint(operator.tags)
        and operator not in _LIFTS
    )


def _settings() -> tuple[Any, ...]:
    libraries = torch._C._get_cudnn_enabled(), torch._C._get_mkldnn_enabled()
    return torch.get_default_dtype(), torch.is_inference_mode_enabled(), libraries


def _describe(value: Any, mode: Any, tensors: list[FakeTensor]) -> Any:
    """All that an operator's result can depend on. Adds the tensors in `value` to `tensors`."""
    kind = type(value)
    if kind in _CONSTANTS:
        return kind, value
    if kind is FakeTensor:
        if value.fake_mode is not mode or value.constant is not None or not _is_strided(value):
            raise _Unusual
        tensors.append(value)
        sizes = (*value.shape, *value.stride(), value.storage_offset())
        return tuple(map(_size, sizes)), value.dtype, value.fake_device, value.requires_grad
    if kind is torch.SymInt:
        return kind, _size(value)
    if kind is float:
        return repr(value)
    if isinstance(value, (tuple, list)):
        return tuple([_describe(item, mode, tensors) for item in value])
    raise _Unusual


def _is_strided(tensor: FakeTensor) -> bool:
    odd = tensor.is_conj() or tensor.is_neg() or tensor.is_nested or tensor._is_zerotensor()
    return not odd and tensor.layout == torch.strided


def _size(size: Any) -> Any:
    if type(size) is int:
        return size
    if getattr(size.node, "_hint", None) is None:  # it depends on data
        raise _Unusual
    return size.node.expr


def _first_places(tensors: list[FakeTensor]) -> dict[int, int]:
    """For each storage, the first of `tensors` that has it."""
    return {storage_of(x): k for k, x in reversed(list(enumerate(tensors)))}


def _remember(result: Any, tensors: list[FakeTensor], bases: dict[int, int], made: set[int]) -> Any:
    if result is None:
        return None
    if type(result) in (tuple, list):
        return type(result)(_remember(item, tensors, bases, made) for item in result)
    if type(result) is not FakeTensor or result.requires_grad:
        raise _Unusual
    storage = storage_of(result)
    base, offset = bases.get(storage), result.storage_offset()
    if base is None:
        if storage in made or _size(offset) != 0:
            raise _Unusual
        made.add(storage)
    elif result.dtype != tensors[base].dtype or any(result is x for x in tensors):
        raise _Unusual
    return _Result(tuple(result.shape), result.stride(), offset, result.dtype, result.device, base)


def _make(known: Any, mode: Any, tensors: list[FakeTensor]) -> Any:
    if isinstance(known, _Result):
        return known.make(mode, tensors)
    return known and type(known)(_make(item, mode, tensors) for item in known)
