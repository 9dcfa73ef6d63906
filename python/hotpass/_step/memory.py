"""What each tensor of a step holds at each point, so that writes can be recorded as new values."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from hotpass._lowering.importer import operators
from hotpass._lowering.importer.examples import has_tensor_type
from hotpass._runtime.overlaps import storage_of
from hotpass._step.host import HostProgram, Term, Untraceable
from hotpass._step.values import Call, Type, Value

aten = torch.ops.aten

PLAIN = (torch.Tensor, torch.nn.Parameter)
_RESHAPES = (aten.view, aten._unsafe_view, aten.unsqueeze, aten.squeeze)


class Feed(NamedTuple):
    """Where an input of the program comes from."""

    source: str  # an attribute of `plans.Frame`
    number: int


@dataclass(eq=False, slots=True)
class Cell:
    """The memory of a tensor and its views. A CPU scalar of the optimizer's holds a host term."""

    type: Type
    content: Value | Term
    position: int | None = None  # among the leaves, if it was there before the step
    is_written: bool = False
    fill: tuple[Value, Any] | None = None  # its first value, if that is one number throughout
    sharers: "list[Cell] | None" = None  # those that a section has made as views of each other


class View(NamedTuple):
    operator: Any
    args: Sequence[Any]  # without the tensor
    type: Type


@dataclass(eq=False, slots=True)
class Ref:
    """One tensor object."""

    cell: Cell
    views: tuple[View, ...] = ()
    position: int | None = None
    traced: Any = None  # what stands for it in the user's code

    @property
    def type(self) -> Type:
        return self.views[-1].type if self.views else self.cell.type


def is_plain(value: Any) -> bool:
    return type(value) in PLAIN and has_tensor_type(value) and not value.is_conj()


class Memory:
    """The tensors that a call has found, their gradients, and all that is computed from them."""

    def __init__(self, leaves: list[Any], host: HostProgram) -> None:
        self.leaves, self.host = leaves, host
        self.marks = ""  # of the calls that are recorded next
        self.refs: dict[int, Ref] = {}  # by the id of a leaf
        self.repeats: dict[int, int] = {}  # the first position of each leaf that is there again
        self.gradients: dict[int, Ref | None] = {}  # by the position of their tensor
        self.found_gradients: dict[int, Ref | None] = {}  # as they were, if the step looked
        self.inputs: dict[Any, Value] = {}
        self.written: set[Cell] = set()  # since its user last emptied it
        self.functions: list[str] = []  # that its calls refer to
        self._log: set[Call] = set()
        self._cells: dict[Any, Cell] = {}
        self._before: dict[Cell, Value | Term] | None = None

    def leaf(self, position: int, kind: Type | None = None, role: Any = None) -> Ref:
        """With a `role`, it is a part of an optimizer, whose CPU scalars stay on the host."""
        tensor = self.leaves[position]
        if (ref := self.refs.get(id(tensor))) is not None:
            if ref.position is not None and position != ref.position:
                self.repeats[position] = ref.position
            return ref
        if not is_plain(tensor):
            raise Untraceable(f"it has a {type(tensor).__name__} that is not a plain tensor")
        actual = Type.of(tensor)
        place = (storage_of(tensor), tensor.storage_offset(), actual)
        if place not in self._cells:
            kind = kind or actual
            is_on_host = role is not None and not actual.sizes and tensor.is_cpu
            content = self.host.leaf(position, role or None) if is_on_host else None
            self._cells[place] = Cell(kind, content or self.input(position, kind), position)
        ref = self.refs[id(tensor)] = Ref(self._cells[place], position=position)
        return ref

    def input(self, position: int, kind: Type | str) -> Value:
        if position not in self.inputs:
            self.inputs[position] = Value(kind, feed=Feed("leaves", position))
        return self.inputs[position]

    def from_host(self, term: Term) -> Value:
        """An input of the program: a float, or a copy of a CPU scalar."""
        if term not in self.inputs:
            is_tensor = isinstance(term.value, torch.Tensor)
            copy = self.host.apply(torch.clone if is_tensor else float, term)
            kind = Type.of(term.value) if is_tensor else "float"
            self.inputs[term] = Value(kind, feed=Feed("terms", copy.index))
        return self.inputs[term]

    def gradient(self, owner: Ref) -> Ref | None:
        if owner.position is None:
            return None
        if owner.position not in self.gradients:
            self.leaves.append(self.leaves[owner.position].grad)
            found = self.leaves[-1]
            if found is not None and found.requires_grad:
                raise Untraceable("a gradient has a history of its own")
            ref = None if found is None else self.leaf(len(self.leaves) - 1)
            self.gradients[owner.position] = self.found_gradients[owner.position] = ref
        return self.gradients[owner.position]

    def set_gradient(self, owner: Ref, gradient: Ref | None) -> None:
        if owner.position is None or self._before is not None:
            raise Untraceable("it sets a gradient where that cannot be repeated")
        if gradient is not None and gradient.type[::2] != owner.type[::2]:
            raise Untraceable("it sets a gradient of another size or dtype")
        self.gradients[owner.position] = gradient

    def call(self, operator: Any, args: Sequence[Any], types: Sequence[Type]) -> list[Value]:
        marks, defaults = _described(operator)
        call = Call(operator, [*args, *defaults[len(args) :]], types, marks + self.marks)
        self._log.add(call)
        return call.results

    @contextlib.contextmanager
    def logging(self) -> Iterator[set[Call]]:
        """Gives the calls that the enclosed code records."""
        self._log = set()
        yield self._log
        self._log = set()

    def converted(self, value: Value, kind: Type) -> Value:
        """A copy with this dtype and these strides. It costs nothing unless it is stored."""
        return self.call(aten._to_copy.default, [value, kind.dtype], [kind])[0]

    def read(self, ref: Ref, dtype: torch.dtype | None = None) -> Value:
        """A write may have left more precision than the cell has. `dtype` can keep that."""
        dtype = dtype or ref.cell.type.dtype
        content = ref.cell.content
        value = self.from_host(content) if isinstance(content, Term) else content
        if value.type.dtype != dtype:
            value = self.converted(value, value.type._replace(dtype=dtype))
        for view in ref.views:
            kind = view.type._replace(dtype=dtype)
            (value,) = self.call(_copying(view.operator), [value, *view.args], [kind])
        return value

    def write(self, ref: Ref, content: Value | Term) -> None:
        cell = ref.cell
        if cell.sharers:
            raise Untraceable("it writes into a tensor of which an earlier part has made a view")
        for depth in reversed(range(len(ref.views))):
            value = self.from_host(content) if isinstance(content, Term) else content
            content = self._undo(Ref(cell, ref.views[:depth]), ref.views[depth], value)
        if self._before is not None:
            self._before.setdefault(cell, cell.content)
        cell.content, cell.is_written = content, True
        self.written.add(cell)

    @contextlib.contextmanager
    def unless(self, skips: Ref) -> Iterator[list[Cell]]:
        """Undoes the writes of the enclosed code where `skips` is true.

        Gives the cells that the host writes, which must wait for that to be known.
        """
        on_host: list[Cell] = []
        self._before = {}
        yield on_host
        before, self._before = self._before, None
        for cell, old in before.items():
            if isinstance(cell.content, Term):
                on_host.append(cell)
            else:
                values = [self.read(Ref(Cell(cell.type, x))) for x in (old, cell.content)]
                choice = self.call(aten.where.self, [self.read(skips), *values], [cell.type])
                cell.content = choice[0]

    def _undo(self, base: Ref, view: View, value: Value) -> Value:
        """The value of `base` once `view` of it holds `value`."""
        packet, kind = view.operator.overloadpacket, base.type._replace(dtype=value.type.dtype)
        if packet in _RESHAPES:
            operator, args = aten.view_copy.default, [value, list(kind.sizes)]
        elif packet in (aten.t, aten.transpose):
            operator, args = _copying(view.operator), [value, *view.args]
        elif packet is aten.permute:
            axes = [axis % len(kind.sizes) for axis in view.args[0]]
            inverse = sorted(range(len(axes)), key=axes.__getitem__)
            operator, args = aten.permute_copy.default, [value, inverse]
        elif packet in (aten.slice, aten.select, aten.diagonal):
            operator = getattr(aten, f"{packet.__name__}_scatter").default
            args = [self.read(base, kind.dtype), value, *view.args]
        else:
            raise Untraceable(f"it writes through {view.operator}")
        return self.call(operator, args, [kind])[0]


@functools.cache
def _described(operator: Any) -> tuple[str, list[Any]]:
    """Its marks as text, and the default of each argument."""
    described = operators.describe(operator)
    return "".join(f"{mark} " for mark in described.marks), described.bind((), {})


@functools.cache
def _copying(view: Any) -> Any:
    """The variant of a view operator whose result has no place in memory yet."""
    name = "view" if view is aten._unsafe_view.default else view.overloadpacket.__name__
    copying = getattr(getattr(aten, f"{name}_copy", None), view._overloadname, None)
    if copying is None or name == "as_strided" or view is aten.view.dtype:
        raise Untraceable(f"it calls {view}")
    return copying
