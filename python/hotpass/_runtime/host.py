"""What a running program asks of Python: code, constants, and operators that it cannot call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hotpass._ops.experts import multiply_groups
from hotpass._runtime import (
    attention_libraries,
    autotune,
    capturing,
    generators,
    kernels,
    libraries,
)
from hotpass._support.dtypes import DTYPES

_NAMED: dict[tuple[str, str], object] = {
    **{("dtype", name): dtype for dtype, name in DTYPES.items()},
    ("format", "contiguous"): torch.contiguous_format,
    ("format", "preserve"): torch.preserve_format,
    ("format", "channels_last"): torch.channels_last,
    ("format", "channels_last_3d"): torch.channels_last_3d,
    ("layout", "strided"): torch.strided,
}


class Host:
    tensor_type = torch.Tensor
    to_capsules = staticmethod(torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors)
    from_capsules = staticmethod(torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs)

    def __init__(self, objects: Sequence[Any]) -> None:
        self.objects = objects
        # Not for the process: calling an operator that has since been defined anew crashes.
        self._function = functools.cache(_function)

    def load(self, sources: list[tuple[str, str, int, bool]]) -> list[int]:
        return kernels.load([kernels.Source(*source) for source in sources])

    def compile_in_background(self, sources: list[tuple[str, str, int, bool]]) -> None:
        kernels.compile_in_background([kernels.Source(*source) for source in sources])

    def named(self, kind: str, name: str) -> object:
        return torch.device(name) if kind == "device" else _NAMED[kind, name]

    def schema(self, name: str) -> str:
        # An operator from elsewhere may be written in Python, and would run twice if it raised.
        # So would a collective's wait, which reports a failure only the first time.
        if not name.startswith(("aten.", "_c10d_functional.")) or ".wait_" in name:
            return ""
        return str(_operator(name)._schema) if _is_dispatched(_operator(name)) else ""

    def call(self, name: str, args: list[Any]) -> Any:
        if name.startswith("python."):
            return self.objects[int(name.removeprefix("python."))](*args)
        if name == "runtime.repeat":
            state, device, callee, *args = args
            with generators.rewound(state, device):
                return self.call(callee, args)
        if name == "runtime.capture":
            callee, *args = args
            return capturing.call(self._function(callee), *args)
        return self._function(name)(*args)


def _operator(name: str) -> Any:
    namespace, packet, overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload)


def _is_dispatched(operator: Any) -> bool:
    """False for the few operators that exist only in TorchScript's table."""
    return bool(torch._C._dispatch_has_kernel(operator.name()))


def _function(name: str) -> Callable[..., Any]:
    """The operator, as a function of positional arguments alone."""
    namespace, _, rest = name.partition(".")
    if namespace == "runtime":
        return _RUNTIME[rest]
    if namespace == "relative":
        strided = _function(f"aten.{rest}")
        return lambda x, *args: strided(x, *args[:-1], x.storage_offset() + args[-1])
    operator = _operator(name)
    keywords = [argument.name for argument in operator._schema.arguments if argument.kwarg_only]
    count = len(operator._schema.arguments) - len(keywords)
    return lambda *args: operator(*args[:count], **dict(zip(keywords, args[count:], strict=False)))


def _multiply(
    out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None
) -> None:
    a, b = a.to(out.dtype), b.to(out.dtype)
    out.copy_(a @ b if bias is None else torch.addmm(bias, a, b))


def _multiply_scaled(
    out: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    a_scale: torch.Tensor,
    b_scale: torch.Tensor,
) -> None:
    with torch.autocast(out.device.type, enabled=False):
        product = (a.float() @ b.float()) * (a_scale * b_scale)
    out.copy_(product if bias is None else product + bias)


def _shared_view(
    base: torch.Tensor, sizes: list[int], strides: list[int], offset: int
) -> torch.Tensor:
    """Shares the version counter of `base`, without being a view in the eyes of autograd."""
    return base.as_strided(sizes, strides, base.storage_offset() + offset).detach()


_RUNTIME: dict[str, Callable[..., Any]] = {
    "attend": attention_libraries.attend,
    "begin_capture": capturing.begin,
    "convolve": libraries.convolve,
    "end_capture": capturing.end,
    "generator_state": generators.state,
    "library_settings": libraries.settings,
    "literal": lambda value: value,
    "multiply": _multiply,
    "multiply_groups": multiply_groups,
    "multiply_scaled": _multiply_scaled,
    "recall": autotune.recall,
    "remember": autotune.remember,
    "shared_view": _shared_view,
}
