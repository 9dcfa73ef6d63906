"""What the importer needs to know about a torch operator."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload

aten = torch.ops.aten

# What AOTAutograd sees of a call to another function of the module. They are traced, never run.
# The token ties the two together, and `present` says which gradients are returned. The function
# writes into the tensors at `written`, and `rereads` says whether its outputs depend on them.
_calls = torch.library.Library("hotpass_functions", "DEF")
_calls.define(
    "forward(str name, Tensor[] tensors, SymInt[] sizes, *, int[] written, bool rereads)"
    " -> Tensor[]"
)
_calls.define("backward(str name, Tensor token, Tensor?[] tangents, bool[] present) -> Tensor[]")
CALL_FORWARD = torch.ops.hotpass_functions.forward.default
torch.fx.node.has_side_effect(CALL_FORWARD)  # the core removes what is dead in it
CALL_BACKWARD = torch.ops.hotpass_functions.backward.default

# Their results are expressions, or they state what the types already say.
ERASED = {
    aten.sym_size.int,
    aten.sym_size.default,
    aten.sym_stride.int,
    aten.sym_stride.default,
    aten.sym_numel.default,
    aten.sym_storage_offset.default,
    aten.sym_is_contiguous.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
    aten._assert_tensor_metadata.default,
}

_UNDECLARED_VIEWS = {
    "aten::_unsafe_view",
    "aten::unsafe_chunk",
    "aten::unsafe_split",
    "aten::unsafe_split_with_sizes",
    "_c10d_functional::wait_tensor",
}
_COLLECTIVES = {"c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "hotpass_c10d"}
_TAGGED_RELIABLY = {"aten", "prims", "hotpass", *_COLLECTIVES}

# A schema gives the default of an enumeration as a number.
_ENUMERATED_DEFAULTS: dict[tuple[str, int], object] = {
    ("ScalarType", 4): torch.int64,
    ("Layout", 0): torch.strided,
    ("MemoryFormat", 0): torch.contiguous_format,
}


@dataclass(frozen=True)
class Operator:
    name: str
    parameters: tuple[tuple[str, Any], ...]  # each with its default
    marks: tuple[str, ...]
    dropout_rate: int | None  # which parameter that is, if it has one

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Every argument of the schema, in order."""
        rest = self.parameters[len(args) :]
        return [*args, *(kwargs.get(name, default) for name, default in rest)]


@functools.cache
def describe(op: OpOverload) -> Operator:
    schema = op._schema
    writes = schema.is_mutable and op is not aten.copy_.default
    views = any(r.alias_info and not r.alias_info.is_write for r in schema.returns)
    marks = {
        "effect": writes or not schema.returns or op.namespace in _COLLECTIVES,
        # Nothing makes the author of an operator declare that it draws random numbers.
        "random": torch.Tag.nondeterministic_seeded in op.tags
        or op.namespace not in _TAGGED_RELIABLY,
        "aliases": writes or views or schema.name in _UNDECLARED_VIEWS,
    }
    names = [argument.name for argument in schema.arguments]
    rates = ("p",) if "dropout" in schema.name else ("dropout", "dropout_p")
    return Operator(
        name=str(op),
        parameters=tuple((argument.name, _default(argument)) for argument in schema.arguments),
        marks=tuple(mark for mark, applies in marks.items() if applies),
        dropout_rate=next((i for i, name in enumerate(names) if name in rates), None),
    )


def _default(argument: Any) -> Any:
    value = argument.default_value
    if type(value) is not int:
        return value
    kind = str(argument.real_type).removeprefix("Optional[").removesuffix("]")
    return _ENUMERATED_DEFAULTS.get((kind, value), value)
