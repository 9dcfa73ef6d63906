"""Has a NumPy scalar promote as eager does, which takes it for a Python number.

Dynamo makes a tensor with no axes of it, so `positions / np.sqrt(width)` would be float64.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Proxy

from hotpass._compat.nodes import example

_IS_NUMPY = "hotpass_is_numpy"  # in a node's `meta`
_ARITHMETIC = re.compile(r"add|sub|mul|div|truediv|floordiv|mod|remainder|pow")


def note_array(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Takes the place of the constructor of Dynamo's variable for an array."""
    original(*args, **kwargs)
    args[0].proxy.node.meta[_IS_NUMPY] = True


def create_proxy(
    original: Callable[..., Any],
    tracer: Any,
    kind: str,
    target: Any,
    args: Any,
    *rest: Any,
    **named: Any,
) -> Any:
    if len(args) == 2 and isinstance(args[0], Proxy) and isinstance(args[1], Proxy):
        flags = [_IS_NUMPY in x.node.meta for x in args]
        if sum(flags) == 1 and _ARITHMETIC.fullmatch(str(getattr(target, "__name__", target))):
            scalar, other = args if flags[0] else args[::-1]
            scalar = _promoted(scalar, example(other.node), tracer)
            args = (scalar, other) if flags[0] else (other, scalar)
    return original(tracer, kind, target, args, *rest, **named)


def _promoted(scalar: Proxy, tensor: Any, tracer: Any) -> Proxy:
    value = example(scalar.node)
    if not isinstance(tensor, torch.Tensor) or value.ndim or value.is_complex():
        return scalar
    dtype = torch.result_type(tensor, 1.0 if value.is_floating_point() else 1)
    if dtype == torch.result_type(tensor, value):
        return scalar
    cast: Proxy = tracer.create_proxy("call_method", "to", (scalar, dtype), {})
    with value.fake_mode:
        cast.node.meta["example_value"] = value.to(dtype)
    return cast
