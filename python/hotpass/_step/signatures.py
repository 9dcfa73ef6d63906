"""What an operator gives for operands of some types, worked out once on meta tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from hotpass._lowering.importer import operators
from hotpass._step.host import Untraceable
from hotpass._step.memory import Ref
from hotpass._step.numbers import Number
from hotpass._step.values import Type

aten = torch.ops.aten

_FILLS = {aten.zeros: 0, aten.zeros_like: 0, aten.new_zeros: 0, aten.ones: 1, aten.ones_like: 1}
_CPU = torch.device("cpu")


class Signature(NamedTuple):
    operator: Any
    functional: Any  # its variant that writes nothing
    is_view: bool
    is_tuple: bool  # whether its results come as one
    types: list[Type]
    computed: list[Type]  # those of `functional`
    first_value: int | None  # the number that it fills a new tensor with


class _Operand(NamedTuple):
    """What the types of an operator's results may depend on, of one argument."""

    type: Type | None  # None for a number that may change


def signature_of(operator: Any, given: Sequence[Any]) -> Signature:
    """`given` has every argument, with a `Ref` for each tensor."""
    return _signature(operator, tuple(map(_describe, given)))


@functools.lru_cache(maxsize=1 << 14)
def _signature(operator: Any, given: tuple[Any, ...]) -> Signature:
    functional, is_view = _classify(operator)
    types, is_tuple = _predict(operator, functional, given)
    computed = _computed_as(functional, given, types)
    first_value = _FILLS.get(operator.overloadpacket)
    return Signature(operator, functional, is_view, is_tuple, types, computed, first_value)


def _computed_as(operator: Any, given: Sequence[Any], types: list[Type]) -> list[Type]:
    """An in-place operator computes in its operands' common dtype, and then rounds."""
    dtypes = {x.type.dtype for x in given if type(x) is _Operand and x.type and x.type.sizes}
    if len(dtypes) < 2 or not types[0].dtype.is_floating_point:
        return types
    if torch.Tag.pointwise not in operator.tags:
        return types
    return [x._replace(dtype=functools.reduce(torch.promote_types, dtypes, x.dtype)) for x in types]


def _describe(x: Any) -> Any:
    if type(x) is Ref:
        return _Operand(x.type)
    if type(x) is list:
        return tuple(map(_describe, x))
    return _Operand(None) if isinstance(x, Number) else (type(x), x)


@functools.cache
def _classify(operator: Any) -> tuple[Any, bool]:
    """The variant of an operator that writes nothing, and whether it gives a view."""
    schema = operator._schema
    if operator.namespace != "aten" or torch.Tag.inplace_view in operator.tags:
        raise Untraceable(f"it calls {operator}")
    if not schema.is_mutable:
        return operator, "aliases" in operators.describe(operator).marks
    stem = operator.overloadpacket.__name__.removesuffix("_")
    wanted = [(x.name, str(x.type)) for x in schema.arguments]
    for packet in (getattr(aten, name, None) for name in (stem, f"{stem}_functional")):
        for other in (getattr(packet, name) for name in (packet.overloads() if packet else ())):
            has_same = [(x.name, str(x.type)) for x in other._schema.arguments] == wanted
            if has_same and not other._schema.is_mutable and len(schema.returns) == 1:
                return other, False
    raise Untraceable(f"it calls {operator}")


@functools.cache
def positional(operator: Any, dtype: torch.dtype | None = None) -> Callable[..., Any]:
    """The operator as a function of positional arguments, with a result of this dtype."""
    keywords = [x.name for x in operator._schema.arguments if x.kwarg_only]
    count = len(operator._schema.arguments) - len(keywords)

    def call(*args: Any) -> Any:
        result = operator(*args[:count], **dict(zip(keywords, args[count:], strict=True)))
        return result if dtype is None else result.to(dtype)

    return call


def _predict(operator: Any, functional: Any, given: tuple[Any, ...]) -> tuple[list[Type], bool]:
    """The types of an operator's results, and whether they come as a tuple."""
    devices: list[torch.device] = []

    def example(x: Any) -> Any:
        if isinstance(x, _Operand):
            if x.type is None:
                return 0.5
            devices.append(x.type.device)
            return x.type.empty("meta")
        if not (len(x) == 2 and isinstance(x[0], type)):
            return [*map(example, x)]
        return x[1]

    args = [*map(example, given)]
    device = next((d for d in devices if d != _CPU), _CPU)
    for position, (name, _) in enumerate(operators.describe(operator).parameters):
        if name == "device":
            device, args[position] = args[position] or device, torch.device("meta")
    if functional is not operator:
        device = devices[0]
    if device.type == "cuda" and device.index is None:
        raise Untraceable("it names a GPU without its index")
    result = positional(operator)(*args)
    results = result if isinstance(result, (list, tuple)) else [result]
    if not results or not all(isinstance(x, torch.Tensor) for x in results):
        raise Untraceable(f"it calls {operator}")
    return [Type.of(x)._replace(device=device) for x in results], results is result
