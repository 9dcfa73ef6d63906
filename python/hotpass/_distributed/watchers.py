"""Dispatch modes that see what code does with a sharded model's weights and with other ranks."""

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.distributed.tensor import DTensor
from torch.utils import _python_dispatch as dispatch

from hotpass._distributed.sharding import Sharding, write_error

_PLAIN = {torch.Tensor, torch.nn.Parameter}


class CollectiveWatcher(dispatch.TorchDispatchMode):
    """Tells of each collective that the model itself is about to call."""

    supports_higher_order_operators = True

    def __init__(self, shardings: Sequence[Sharding]) -> None:
        super().__init__()
        self._shardings = shardings

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as operators on local tensors, and collectives
        kwargs = kwargs or {}
        if "c10d" in func.namespace and not func.__name__.startswith(("wait", "_wrap")):
            for sharding in self._shardings:
                sharding.before_collective()
        self._before(func, args, kwargs)
        if _is_custom(func) and not set(types) - _PLAIN and (keys := _kernel_keys(args, kwargs)):
            with CollectiveWatcher(self._shardings):  # its kernel may call a collective
                return func.redispatch(keys, *args, **kwargs)
        return func(*args, **kwargs)

    def _before(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        pass


class WeightWatcher(CollectiveWatcher):
    """Also catches the use of a weight outside its module, as in `x @ self.embedding.weight.T`."""

    def __init__(self, sharding: Sharding) -> None:
        super().__init__([sharding])
        self._sharding = sharding

    def _before(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        sharding = self._sharding
        found = map(sharding.weight_behind, _leaves([*args, *kwargs.values()]))
        weights = [weight for weight in found if weight is not None]
        if not weights or sharding.is_in_program:
            return
        for weight in filter(None, map(sharding.weight_behind, _written(func, args, kwargs))):
            raise write_error(weight.name)
        executor = sharding.executor
        is_planned = executor.schedule is not None
        sharding.pin([w for w in weights if not (is_planned and executor.buckets[w.bucket].holds)])


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Spares the operators that a program calls from the cost of a watcher."""
    is_watched = isinstance(dispatch._get_current_dispatch_mode(), CollectiveWatcher)
    with dispatch._pop_mode_temporarily() if is_watched else contextlib.nullcontext():
        yield


def _is_custom(func: Any) -> bool:
    is_known = func.namespace in ("aten", "prim", "prims", "hotpass") or "c10d" in func.namespace
    return isinstance(func, OpOverload) and not is_known


def _kernel_keys(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What leads the dispatcher past all modes to an operator's kernel. None without tensors."""
    tensors = filter(torch.is_tensor, _leaves([*args, *kwargs.values()]))
    sets = list(map(torch._C._dispatch_keys, tensors))
    below_modes = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.Python)
    return functools.reduce(operator.or_, sets) & below_modes if sets else None


def _written(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Any]:
    schema = getattr(func, "_schema", None)
    for position, argument in enumerate(schema.arguments if schema and schema.is_mutable else ()):
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            yield from _leaves([value])


def _leaves(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        yield from _leaves(value) if isinstance(value, (list, tuple)) else (value,)
