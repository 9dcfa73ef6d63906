"""The Python functions that the core calls for nodes which are not plain operators.

The core calls each with the node's run-time operands, in order, and expects a flat list of results.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch._higher_order_ops import auto_functionalize, triton_kernel_wrap
from torch._ops import HigherOrderOperator
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from hotpass._compat.nodes import is_backward

_higher_order = torch.ops.higher_order
_BLANKS = frozenset(
    getattr(torch.ops.aten, name.format(kind))
    for kind in ("empty", "zeros", "full")
    for name in ("{}", "{}_like", "new_{}")
)


@dataclass(frozen=True)
class _Operand:
    """The place of a run-time operand among a call's arguments."""

    index: int
    is_bool: bool  # the core passes conditions as integers


class TensorType(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.sizes, self.strides, dtype=self.dtype, device=self.device)


def _type_of(operand: Any) -> Any:
    if not isinstance(operand, torch.Tensor):
        return operand
    is_dense = operand.layout == torch.strided and not operand.is_nested
    return (
        TensorType(operand.shape, operand.stride(), operand.dtype, operand.device)
        if is_dense
        else None
    )


@dataclass(frozen=True)
class _Call:
    function: Callable[..., Any]
    arguments: Any  # (args, kwargs), with an _Operand wherever a value goes
    # For the report, the types of the operands that a higher-order operator had last.
    latest: list[Any] = field(default_factory=list, compare=False)

    def __call__(self, *operands: Any) -> list[Any]:
        if isinstance(self.function, HigherOrderOperator):
            self.latest[:] = map(_type_of, operands)
        args, kwargs = self.bind(operands)
        return list(leaves(self.function(*args, **kwargs)))

    @property
    def operator_name(self) -> str | None:
        """The custom operator that this call wraps, if it wraps one."""
        is_wrapper = self.function is _write_bases
        return str(self.arguments[0][0]).removesuffix(".default") if is_wrapper else None

    def bind(self, operands: Sequence[Any]) -> Any:
        def fill(leaf: Any) -> Any:
            if not isinstance(leaf, _Operand):
                return leaf
            return bool(operands[leaf.index]) if leaf.is_bool else operands[leaf.index]

        return map_aggregate(self.arguments, fill)


@dataclass(frozen=True)
class PythonCall:
    function: Callable[..., list[Any]]
    operands: list[Any]
    written: list[int]  # the operands that the function writes into

    @property
    def marks(self) -> tuple[str, ...]:
        # An opaque call may draw random numbers, and may return what it was given.
        return ("random", f"inplace {self.written}" if self.written else "aliases")


def leaves(tree: Any) -> Iterator[Any]:
    """The results in nested tuples, lists and dicts, in order."""
    if isinstance(tree, (tuple, list, dict)):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(branch)
    else:
        yield tree


def attribute(node: Node) -> Any:
    """The object that a `get_attr` node names."""
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def blank_arguments(call: Node) -> dict[str, Node]:
    """The new, blank tensors that a custom operator gets beside those that it declares it writes.

    Such a tensor is there to be filled. Libraries forget to declare some, such as an optional
    gradient, and that works in eager.
    """
    if call.target is not _higher_order.auto_functionalized_v2 or not call.kwargs["_all_bases"]:
        return {}
    given = list(leaves(call.kwargs))
    return {
        name: value
        for name, value in call.kwargs.items()
        if isinstance(value, Node)
        and getattr(value.target, "overloadpacket", None) in _BLANKS
        and min(value.users) is call
        and is_backward(value) == is_backward(call)
        and sum(other is value for other in given) == 1
    }


def python_call(target: Any, args: Any, kwargs: Any, blanks: Iterable[str]) -> PythonCall:
    """The call that runs `target`. Functionalised mutations become in-place again.

    The keyword arguments that `blanks` names count as written too, after the others.
    """
    operands: list[Any] = []

    def place(leaf: Any) -> Any:
        if isinstance(leaf, Node):
            if leaf.op == "get_attr" and isinstance(attribute(leaf), GraphModule):
                return attribute(leaf)
            value = leaf.meta.get("val")
        elif isinstance(leaf, torch.SymInt):
            value = leaf
        else:
            return leaf
        operands.append(leaf)
        return _Operand(len(operands) - 1, isinstance(value, torch.SymBool))

    placed_args: Any = map_aggregate(args, place)
    placed: dict[str, Any] = {
        name: map_aggregate(value, place)
        for name, value in kwargs.items()
        if name != "tensor_bases"  # only says how to copy a Triton kernel's arguments
    }
    written: list[_Operand] = []
    if target is _higher_order.auto_functionalized_v2 and kwargs["_all_bases"]:
        target, written = _write_bases, [*placed["_all_bases"], *(placed[name] for name in blanks)]
        bases = (base.meta["val"] for base in kwargs["_all_bases"])
        placed["traced_offsets"] = [place(base.storage_offset()) for base in bases]
    elif target is _higher_order.triton_kernel_wrapper_functional:
        target, names = _launch_triton, placed.pop("tensors_to_clone")
        written = [operand for name, operand in placed["kwargs"].items() if name in names]
    function = _Call(target, (placed_args, placed))
    return PythonCall(function, operands, [operand.index for operand in written])


def _write_bases(op: Any, traced_offsets: list[int], **kwargs: Any) -> Any:
    # Views are recorded by their offset in the traced storage. This one may start elsewhere.
    bases = kwargs["_all_bases"]
    for key in kwargs:
        view = key.removesuffix("_storage_offset")
        if key != view and f"{view}_base_index" in kwargs:
            base = kwargs[f"{view}_base_index"]
            kwargs[key] += bases[base].storage_offset() - traced_offsets[base]
    results = auto_functionalize.auto_functionalized_v2_dense(op, (), **kwargs)
    return results[: -len(bases)]


def _launch_triton(**kwargs: Any) -> tuple[()]:
    triton_kernel_wrap.triton_kernel_wrapper_mutation(**kwargs)
    return ()
