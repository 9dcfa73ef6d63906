"""Finds the executor that takes a call, and calls a kernel of the user's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map_only

from hotpass import _core
from hotpass._runtime.overlaps import memory_of
from hotpass._support.errors import CompileError, summarize


@dataclass(frozen=True, eq=False)
class Claim:
    """A kernel of the user's, and the calls that it takes."""

    name: str
    overloads: frozenset[OpOverload]
    kernel: Callable[..., Any]
    when: Callable[..., object] | None

    def takes(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        if op not in self.overloads:
            return False
        examples, named = map_arg((tuple(args), dict(kwargs)), lambda node: node.meta["val"])
        try:
            return self.when is None or bool(self.when(*examples, **named))
        except Exception as error:
            problem = f"The condition of the executor {self.name} failed on {op}"
            raise ExecutorError(f"{problem}: {summarize(error)}") from error


# The executors before ATen, with the built-in ones by name. None stands for the default.
Order = Sequence[Claim | str] | None


class ExecutorError(CompileError):
    """A mistake in an executor of the user's, which running eagerly would hide."""


def overloads_of(operator: object) -> frozenset[OpOverload]:
    """The overloads that `operator` stands for and that a kernel can take."""
    operator = getattr(operator, "_opoverload", operator)  # from `torch.library.custom_op`
    if isinstance(operator, OpOverloadPacket):
        overloads = [getattr(operator, name) for name in operator.overloads()]
    elif isinstance(operator, OpOverload):
        overloads = [operator]
    else:
        raise TypeError(f"an executor takes an operator like torch.ops.aten.gelu, not {operator!r}")
    if usable := frozenset(op for op in overloads if not _obstacle(op)):
        return usable
    raise ValueError(f"no executor can take {operator}, because {_obstacle(overloads[0])}")


def _obstacle(op: OpOverload) -> str:
    if not torch._C._dispatch_has_kernel(op.name()):
        return "it is not an operator on tensors"
    if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return "torch takes it apart before the compiler sees it; hotpass.explain lists the parts"
    if op._schema.is_mutable:
        return "it writes in place; the compiler sees its out-of-place form"
    if not op._schema.returns or any(result.alias_info for result in op._schema.returns):
        return "it gives no tensor of its own"
    return ""


class Choice(NamedTuple):
    """Who is asked to run a call, before ATen."""

    built_in: str | None  # the one that has a rule for the operator, if any has
    asks_built_in: bool
    claim: Claim | None  # is next


def choose(order: Sequence[Claim | str], op: OpOverload, args: Any, kwargs: Any) -> Choice:
    built_in, asked = _built_in_for(op), False
    for entry in order:
        if isinstance(entry, str):
            asked |= entry == built_in
        elif entry.takes(op, args, kwargs):
            return Choice(built_in, asked, entry)
    return Choice(built_in, asked, None)


def _built_in_for(op: OpOverload) -> str | None:
    if op.namespace == "hotpass":  # ATen has no kernel for these, so their rules stay on
        return None
    if str(op) in ("aten.mm.default", "aten.bmm.default", "aten.addmm.default"):
        return "matmul"
    return "fusion" if _core.has_rule(str(op)) else None


class ClaimedCall:
    """Calls the user's kernel as the operator was called, and checks what it gives."""

    def __init__(self, claim: Claim, op: OpOverload, node: Node, args: Any, value: Any) -> None:
        self.executor, self._kernel, self._op = claim.name, claim.kernel, op
        self._positional = len(args)
        names = [argument.name for argument in op._schema.arguments]
        self._named = {name: names.index(name) for name in node.kwargs}
        self._expected = [_outline(x) for x in tree_leaves(value)]

    def __call__(self, *args: Any) -> Any:
        """Takes every argument of the schema, in order."""
        named = {name: args[index] for name, index in self._named.items()}
        result = self._kernel(*args[: self._positional], **named)
        given = [_outline(x) for x in tree_leaves(result)]
        if len(given) != len(self._expected) or not all(map(_fits, given, self._expected)):
            raise TypeError(
                f"the executor {self.executor} gave {_show(given)}, where {self._op} gives "
                f"{_show(self._expected)}"
            )
        # The program may write into a result, so each must have memory of its own.
        taken = {memory_of(x) for x in tree_leaves(args) if isinstance(x, torch.Tensor)}

        def owned(tensor: torch.Tensor) -> torch.Tensor:
            tensor = tensor.clone() if memory_of(tensor) in taken else tensor
            taken.add(memory_of(tensor))
            return tensor

        return tree_map_only(torch.Tensor, owned, result)


class _Outline(NamedTuple):
    dtype: torch.dtype
    sizes: tuple[int | None, ...]  # None where it varies
    device: torch.device


def _outline(value: object) -> _Outline | None:
    if not isinstance(value, torch.Tensor):
        return None
    sizes = tuple(size if isinstance(size, int) else None for size in value.shape)
    return _Outline(value.dtype, sizes, value.device)


def _fits(given: _Outline | None, expected: _Outline | None) -> bool:
    if given is None or expected is None:
        return expected is None
    if len(given.sizes) != len(expected.sizes):
        return False
    sizes = tuple(g if e is None else e for g, e in zip(given.sizes, expected.sizes, strict=True))
    return given == expected._replace(sizes=sizes)


def _show(outlines: Sequence[_Outline | None]) -> str:
    return ", ".join(
        f"{o.dtype}{list(o.sizes)} on {o.device}".replace("None", "?") if o else "no tensor"
        for o in outlines
    )
