"""Corrects the strides that fake tensors predict, where eager's kernels choose others.

The traced strides are what compiled code delivers, and what `as_strided` reads by. Torch predicts
many of them by running a decomposition, which need not lay its result out as the kernel does.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import _prims_common as common
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hotpass._lowering.resizing import GRADIENTS

aten = torch.ops.aten

# From the sizes of a result and the operator's arguments, the strides of that result.
Rule = Callable[..., Sequence[Any]]


def _row_major(sizes: torch.Size, *args: Any) -> Sequence[Any]:
    return common.make_contiguous_strides_for(sizes)


def _same_format(sizes: torch.Size, x: torch.Tensor, *args: Any) -> Sequence[Any]:
    if common.suggest_memory_format(x) == torch.contiguous_format:
        return _row_major(sizes)
    return common.make_channels_last_strides_for(sizes)


def _elementwise(sizes: torch.Size, *args: Any) -> Sequence[Any]:
    tensors = [arg.expand(sizes) for arg in args if isinstance(arg, torch.Tensor) and arg.dim()]
    return common.compute_elementwise_output_strides(*tensors)


def _like_clone(sizes: torch.Size, x: torch.Tensor, *args: Any) -> Sequence[Any]:
    return torch.empty_like(x).stride()


def _roll(sizes: torch.Size, x: torch.Tensor, shifts: Any, dims: Any = ()) -> Sequence[Any]:
    return _same_format(sizes, x) if dims else _row_major(sizes)


def _ldexp(sizes: torch.Size, x: torch.Tensor, exponent: torch.Tensor) -> Sequence[Any]:
    return _elementwise(sizes, x, exponent.new_empty(exponent.shape))


def _for(rule: Rule, names: str) -> dict[object, Rule]:
    return {getattr(aten, name): rule for name in names.split()}


_EVERYWHERE: dict[object, Rule] = {
    **_for(
        _elementwise,
        "copysign div floor_divide heaviside logaddexp logaddexp2 logical_and logical_or "
        "logical_xor native_dropout_backward special_xlog1py xlogy",
    ),
    **_for(_like_clone, "index_fill"),
    aten.ldexp: _ldexp,
}
_ON_CPU: dict[object, Rule] = {
    **_EVERYWHERE,
    **_for(
        _same_format,
        "_batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional "
        "_native_batch_norm_legit _native_batch_norm_legit_functional "
        "_native_batch_norm_legit_no_training native_batch_norm channel_shuffle max_unpool2d "
        "reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d",
    ),
    **_for(_row_major, "log_sigmoid_forward normal"),
    aten.roll: _roll,
}
_SCATTERS = (aten.diagonal_scatter, aten.select_scatter, aten.slice_scatter)


@contextlib.contextmanager
def eager_strides(fake_mode: Any) -> Iterator[None]:
    """Applies the corrections in this one mode, which belongs to the graph being compiled."""
    if "dispatch" in vars(fake_mode):  # A layer graph is being traced within its model.
        yield
        return
    dispatch = fake_mode.dispatch

    def corrected(operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        packet = getattr(operator, "overloadpacket", None)
        if packet in GRADIENTS and not kwargs:  # most of which take no symbolic sizes
            return args[0].new_empty_strided(args[2], _same_format(args[2], args[0]))
        result = dispatch(operator, types, args, kwargs)
        if packet in _SCATTERS and _is_broadcast(result):  # as its base is, in torch 2.11
            return torch.empty_like(result)
        if packet not in _ON_CPU or "out" in (kwargs or ()):
            return result
        if isinstance(result, tuple):
            return (_restrided(result[0], packet, args), *result[1:])
        return _restrided(result, packet, args)

    fake_mode.dispatch = corrected
    try:
        yield
    finally:
        del fake_mode.dispatch


def _is_broadcast(x: torch.Tensor) -> bool:
    axes = zip(x.shape, x.stride(), strict=True)
    return any(
        statically_known_true(stride == 0) and not statically_known_true(size <= 1)
        for size, stride in axes
    )


def _restrided(result: Any, packet: object, args: Any) -> Any:
    if not isinstance(result, torch.Tensor) or result.layout != torch.strided or result.dim() < 2:
        return result
    rule = (_ON_CPU if result.is_cpu else _EVERYWHERE).get(packet)
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    if rule is None or all(map(common.is_contiguous_or_false, tensors)):
        return result
    return result.new_empty_strided(result.shape, rule(result.shape, *args))
