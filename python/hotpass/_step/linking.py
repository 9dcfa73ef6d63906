"""Goes through the sections and operations of a step in order, and makes one module of them."""

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards
from torch._subclasses.fake_tensor import unset_fake_temporarily

from hotpass._runtime.overlaps import find_overlaps
from hotpass._step.batching import batch_matmuls
from hotpass._step.exports import Effect, Exports, write_scalars
from hotpass._step.host import HostProgram, Untraceable, pick
from hotpass._step.memory import Cell, Memory, Ref
from hotpass._step.objects import HeldOptimizer, HeldScaler, Reading
from hotpass._step.operations import Operation
from hotpass._step.plans import Conditions, Plan
from hotpass._step.sections import Place, Section, Sections
from hotpass._step.shadows import Shadow, Store
from hotpass._step.tensors import Recorder
from hotpass._step.values import Call, Size, Type, Value, in_order, spell_type, write_function

aten = torch.ops.aten


def link(
    sections: Sections, reading: Reading, count: int, seen: Collection[Any], merges: bool
) -> Plan:
    """A plan for what `reading` has found. Its first `count` leaves are the graph's arguments.

    `seen` has the ids of the dicts and the names of the attributes that Dynamo has read. Dynamo
    does not know of the step's stores, so there must be none into those.
    """
    with unset_fake_temporarily():
        try:
            return _Linker(sections, reading, count, merges).finish(seen)
        except Exception as error:  # it may be the user's, so eager gets to try
            raise Untraceable(f"recording it raised {error!r}") from error


class _Linker:
    def __init__(self, sections: Sections, reading: Reading, count: int, merges: bool) -> None:
        self.reading, self._sections, self._count = reading, sections, count
        leaves = list(reading.leaves)
        self.memory = Memory(leaves, HostProgram(leaves, merges=merges))
        self.recorder = Recorder(self.memory)
        self.overflows: dict[HeldScaler, dict[HeldOptimizer, Any]] = {}
        self.afterwards: list[Operation] = []
        self._shadows: dict[HeldOptimizer, Shadow] = {}
        self._skips: dict[HeldOptimizer, tuple[Ref, list[Cell]]] = {}
        self._calls: list[Call] = []  # those of sections, which keep their order
        self._wrappers: dict[str, str] = {}
        self._differentiated: dict[int, None] = {}
        self._sizes: list[Value] = []
        self._refs: dict[int, Ref] = {}
        for position in range(count):
            kind = sections.types[position]
            if isinstance(kind, Size):
                self._sizes.append(self.memory.input(position, f"int({kind})"))
            else:
                self._refs[position] = self.memory.leaf(position, kind)
        overtaking: set[Cell] = set()
        for item in sections.sequence:
            if isinstance(item, Section):
                self._call_section(item, overtaking)
                overtaking = set()
            else:
                overtaking = self._record(*item, overtaking)
        if self.overflows:
            raise Untraceable("it does not end with an update of its gradient scaler")

    def shadow(self, optimizer: HeldOptimizer) -> Shadow:
        if optimizer not in self._shadows:
            self._shadows[optimizer] = Shadow(optimizer, self.reading, self.recorder)
        return self._shadows[optimizer]

    def step(self, optimizer: HeldOptimizer, run: Any, skips: Ref | None) -> None:
        shadow = self.shadow(optimizer)
        if optimizer in self._skips or (skips is not None and any(shadow.stores())):
            raise Untraceable("an optimizer steps twice under a gradient scaler")
        if skips is None:
            return run()
        with self.memory.unless(skips) as on_host:
            run()
        self._skips[optimizer] = skips, on_host

    def _ref(self, place: int) -> Ref:
        if place not in self._refs:
            same = self._ref(self._sections.same_memory[place])
            self._refs[place] = Ref(same.cell, same.views)
        return self._refs[place]

    def _record(self, operation: Operation, place: int, args: list[Any], before: Any) -> Any:
        """Gives the cells that have been written ahead of the next section."""
        self.memory.marks, self.memory.written = operation.marks, set()
        given = (self._ref(x) if isinstance(x, Place) else x for x in args)
        result = operation.record(self, *given)
        if result is not None:
            if result.type[::2] != self._sections.types[place][::2]:
                raise Untraceable("one of its results has a type that was not foreseen")
            self._refs[place] = result
        return {*before, *self.memory.written} if operation.can_overtake else set()

    def _call_section(self, section: Section, overtaking: Collection[Cell]) -> None:
        memory, types = self.memory, self._sections.types
        memory.marks = ""
        refs = {k: self._ref(p) for k, p in enumerate(section.inputs) if isinstance(types[p], Type)}
        cells = [ref.cell for ref in refs.values()]
        if any(cells.count(refs[k].cell) > 1 for k in section.written):
            raise Untraceable("it writes into a tensor that it has under two names")
        if any(cell in overtaking for cell in cells):
            raise Untraceable("it uses a gradient on both sides of zero_grad")
        args: list[Any] = [
            self._read_as(refs[k], types[place]) if k in refs else types[place]
            for k, place in enumerate(section.inputs)
        ]
        outputs = [types[place] for place in section.outputs]
        new_types = [args[k].type for k in section.written]
        if section.loss is None:
            inplace = f"inplace {[k + 1 for k in section.written]}"
            call = Call(
                "call_forward", [section.function, *args], [*outputs, "object", *new_types], inplace
            )
            self._calls.append(call)
            results = call.results[: len(outputs)] + call.results[len(outputs) + 1 :]
        else:
            results = self._differentiate(section, refs, args, [*outputs, *new_types])
        for k, value in zip(section.written, results[len(outputs) :], strict=True):
            memory.write(refs[k], value)
        for place, value in zip(section.outputs, results, strict=False):
            self._refs[place] = Ref(Cell(value.type, value))
        for group in self._sections.sharing:
            if group[-1] in section.outputs:
                sharers = [self._refs[place].cell for place in group]
                for cell in sharers:
                    cell.sharers = [other for other in sharers if other is not cell]

    def _read_as(self, ref: Ref, kind: Any) -> Value:
        value = self.memory.read(ref)
        return value if value.type == kind else self.memory.converted(value, kind)

    def _differentiate(
        self, section: Section, refs: dict[int, Ref], args: list[Any], types: list[Any]
    ) -> list[Value]:
        """Calls both halves of a section, and adds the gradients to those that are there."""
        memory, loss = self.memory, section.loss
        assert loss is not None
        layouts = {k: _gradient_type(refs[k].type) for k in section.reached}
        for k in section.reached:
            if memory.leaves[section.inputs[k]].grad_dtype != layouts[k].dtype:
                raise Untraceable("a tensor wants its gradient in another dtype")
        earlier = {k: found for k in section.reached if (found := memory.gradient(refs[k]))}
        if len({ref.cell for ref in earlier.values()}) < len(earlier):
            raise Untraceable("it adds to a gradient that two tensors share")
        sums = {k: self._read_as(ref, layouts[k]) for k, ref in earlier.items()}
        text = _wrapper(section, args, types, layouts, list(sums))
        name = self._wrappers.setdefault(text, f"model{len(self._wrappers)}")
        forward = Call("call_forward", [name, *args, *sums.values()], [*types, "object"], "effect")
        one = [list(loss.sizes), loss.dtype, None, loss.device]
        tangent = memory.call(aten.ones.default, one, [loss])
        gradients = [layouts.get(k, "none") for k in range(len(args) + len(sums))]
        backward = Call("call_backward", [name, forward.results[-1], *tangent], gradients, "")
        self._calls += [forward, backward]
        for k in section.reached:
            self._differentiated[section.inputs[k]] = None
            if k in earlier:
                memory.write(earlier[k], backward.results[k])
            else:
                memory.set_gradient(refs[k], Ref(Cell(layouts[k], backward.results[k])))
        return forward.results[:-1]

    def finish(self, seen: Collection[Any]) -> Plan:
        memory, sections, exports = self.memory, self._sections, Exports(self.memory)
        memory.marks = ""
        # In this order, the writes of each parameter and its state are together.
        cells = dict.fromkeys(ref.cell for s in self._shadows.values() for ref in s.tensors())
        cells |= dict.fromkeys(ref.cell for ref in memory.refs.values())
        effects = self._effects(exports, cells, seen)
        results = [self._export(exports, place) for place in sections.results]
        text, inputs = self._write_module(exports, cells | dict.fromkeys(exports.targets))
        written = {r.position: r.cell for r in memory.refs.values() if r.cell.is_written}
        positions = [k for k in written if k is not None]
        return Plan(
            conditions=self._conditions(positions),
            text=text,
            feeds=[value.feed for value in inputs],
            fresh=exports.fresh,
            written=pick([k for k in positions if isinstance(written[k].content, Value)]),
            differentiated=pick(list(self._differentiated)),
            cleared=pick([k for k in memory.gradients if k not in memory.found_gradients]),
            effects=effects,
            results=results,
        )

    def _effects(self, exports: Exports, cells: Iterable[Cell], seen: Any) -> list[Effect]:
        """What the host does once the program has been queued."""
        effects: list[Effect] = []
        skippable: set[Cell] = set()
        for held, shadow in self._shadows.items():
            own = [exports.store(self._unseen(held, store, seen)) for store in shadow.stores()]
            if held in self._skips:
                skips, on_host = self._skips[held]
                skippable.update(on_host)
                own += write_scalars(on_host)
                own = [exports.unless(skips, own)] if own else []
            effects += own
        effects += write_scalars(cell for cell in cells if cell not in skippable)
        for owner, gradient in self.memory.gradients.items():
            if gradient is not self.memory.found_gradients.get(owner):
                effects.append(exports.set_gradient(owner, gradient))
        return effects + [functools.partial(_perform, operation) for operation in self.afterwards]

    def _write_module(self, exports: Exports, cells: Iterable[Cell]) -> tuple[str, list[Value]]:
        """Also gives the inputs of its @main."""
        writes = [
            Call(aten.copy_.default, [target, cell.content, False], [cell.type], "")
            for cell in cells
            if cell.is_written and isinstance(cell.content, Value)
            if (target := self._target(cell, exports)) is not None
        ]
        roots = [*self._calls, *writes, *(value.call for value in exports.results if value.call)]
        calls = in_order(roots)
        if batch_matmuls(calls):
            calls = in_order(roots)
        main, inputs = write_function("main", self._sizes, calls, exports.results)
        wrappers = (text.replace("@", f"@{name}", 1) for text, name in self._wrappers.items())
        functions = [*self._sections.functions.lines(), *wrappers, *self.memory.functions, main]
        return "\n".join(functions), inputs

    def _target(self, cell: Cell, exports: Exports) -> Value | None:
        if cell.position is None:
            return exports.targets.get(cell)
        return self.memory.input(cell.position, cell.type)

    def _unseen(self, optimizer: HeldOptimizer, store: Store, seen: Collection[Any]) -> Store:
        target = self.reading.dicts[store.target]
        if id(target) in seen or (target is vars(optimizer.get()) and store.key in seen):
            raise Untraceable("it reads a part of the optimizer that the optimizer's step replaces")
        return store

    def _export(self, exports: Exports, place: int) -> Any:
        if isinstance(self._sections.types[place], Size):
            return lambda frame: frame.leaves[place]
        source = exports.of_tensor(self._ref(place))
        if place in self._sections.with_history:
            return lambda frame: _with_spent_history(source(frame))
        return source

    def _conditions(self, written: Sequence[int]) -> Conditions:
        memory, leaves = self.memory, self.memory.leaves
        cells = {ref.position: ref.cell for ref in memory.refs.values() if ref.position is not None}
        positions, writes = list(cells), frozenset(written)
        overlaps = find_overlaps(leaves, positions, writes)
        if any(cells[i] is not cells[j] for i, _, j, _ in overlaps):
            raise Untraceable("it writes into tensors that overlap")
        # A tensor that is only read under two names is one input, so it must stay one.
        aliases = frozenset(k for k, cell in cells.items() if cell.position != k) | writes
        overlaps = find_overlaps(leaves, positions, aliases)
        unguarded = pick([k for k in positions if k >= self._count])
        return Conditions(
            self.reading.structure,
            pick(list(memory.found_gradients)),
            list(map(type, leaves[len(self.reading.leaves) :])),
            pick(list(memory.repeats.values())),
            pick(list(memory.repeats)),
            pick(positions),
            bool(overlaps),
            unguarded,
            TensorGuards(*unguarded(leaves), dynamic_dims_sizes=None, dynamic_dims_strides=None),
            lambda found: find_overlaps(found, positions, aliases) == overlaps,
            memory.host.finish(),
        )


def _perform(operation: Any, frame: Any) -> None:
    operation()


@functools.cache
def _gradient_type(weight: Type) -> Type:
    """Autograd lays a gradient out like its tensor, or contiguously if that has gaps."""
    if not weight.is_static:
        raise Untraceable("it differentiates by a tensor whose size may change")
    return weight._replace(strides=torch.empty_like(weight.empty("meta")).stride())


def _wrapper(
    section: Section, args: list[Any], types: list[Any], layouts: dict[int, Type], sums: list[int]
) -> str:
    """A joint function with no name: the section, with the earlier gradients as further inputs."""

    def declare(prefix: str, kinds: Any) -> list[str]:
        return [f"%{prefix}{k}: {spell_type(kind)}" for k, kind in kinds]

    given = [f"({x})" if isinstance(x, Size) else f"%x{k}" for k, x in enumerate(args)]
    kinds = (f"int({x})" if isinstance(x, Size) else x.type for x in args)
    parameters = declare("x", enumerate(kinds)) + declare("old", ((k, layouts[k]) for k in sums))
    results = declare("y", enumerate(types))
    results.insert(len(section.outputs), "%token: object")
    gradients = declare("d", ((k, layouts.get(k, "none")) for k in range(len(args))))
    returned = [
        f"%sum{k}" if k in sums else f"%d{k}" if k in layouts else "none" for k in range(len(args))
    ]
    callee, loss = f'"{section.function}"', spell_type(section.loss)
    lines = [
        f"func @({', '.join(parameters)}) tangents(%one: {loss}) {{",
        f"%loss: {loss}, {', '.join(results)} = call_forward({', '.join([callee, *given])})"
        f" inplace {[k + 1 for k in section.written]}",
        f"{', '.join(gradients)} = call_backward({callee}, %token, %one) backward",
        *(
            f"%sum{k}: {spell_type(layouts[k])} = aten.add.Tensor(%old{k}, %d{k}, 1) backward"
            for k in sums
        ),
        f"return ({', '.join(f'%y{k}' for k in range(len(types)))})"
        f" gradients ({', '.join(returned + ['none'] * len(sums))})",
    ]
    return "\n  ".join(lines) + "\n}\n"


class _SpentHistory(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, leaf: torch.Tensor) -> torch.Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        raise RuntimeError(
            "Trying to backward through the graph a second time. The compiled step has already "
            "called backward, which freed the graph."
        )


def _with_spent_history(tensor: torch.Tensor) -> Any:
    """A loss that is returned without `detach` requires a gradient, as it does in eager."""
    with torch.enable_grad():
        return _SpentHistory.apply(tensor, torch.empty(0, requires_grad=True))
