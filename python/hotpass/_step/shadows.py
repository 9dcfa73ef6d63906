"""A copy of an optimizer with recording tensors and numbers, and the changes that a step makes."""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import torch

from hotpass._step.code import is_constant
from hotpass._step.host import Untraceable
from hotpass._step.memory import Ref, is_plain
from hotpass._step.numbers import from_term
from hotpass._step.objects import DICTS, HeldOptimizer, Reading, is_flat, own_names
from hotpass._step.tensors import Recorder, Traced

_HAVE_FUSED_KERNELS = (torch.optim.Adam, torch.optim.SGD, torch.optim.Adagrad)


class Store(NamedTuple):
    """`dicts[target][key] = value`, or `dicts[target][leaves[owner]][key] = value` in the state."""

    target: int
    owner: int | None
    key: Any  # None if the step has only made an empty entry
    value: Any


class _Opaque:
    """Stands for an object that a step may carry around, but not use."""

    def __init__(self, kind: type) -> None:
        vars(self)["_kind"] = kind

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Untraceable(f"it uses a {vars(self)['_kind'].__name__} that the optimizer holds")

    __getattr__ = __setattr__ = __call__ = __bool__ = __len__ = __iter__ = _refuse
    __getitem__ = __setitem__ = __contains__ = __eq__ = __hash__ = __enter__ = _refuse  # type: ignore[assignment]
    __class__ = property(_refuse)  # type: ignore[assignment]


class Shadow:
    """Takes the optimizer apart in the same order as `HeldOptimizer.read`."""

    def __init__(self, held: HeldOptimizer, reading: Reading, recorder: Recorder) -> None:
        real = held.get()
        self._recorder, self._reading = recorder, reading
        self._positions = iter(reading.spans[held])
        self._targets = {id(items): k for k, items in enumerate(reading.dicts)}
        self._dicts: list[tuple[int, int | None, dict[Any, Any], dict[Any, Any]]] = []
        self._lists: list[tuple[list[Any], list[Any]]] = []
        self._copies: dict[int, Any] = {}
        self.optimizer = object.__new__(type(real))
        self._fill(vars(self.optimizer), vars(real), own_names(real))

        if (
            type(real.state) is not collections.defaultdict
            or real.state.default_factory is not dict
        ):
            raise Untraceable("its state is not a dict of dicts")
        self._target = self._targets[id(real.state)]
        state: dict[Any, dict[Any, Any]] = collections.defaultdict(dict)
        self._state = vars(self.optimizer)["state"] = state
        self._dicts[0][3]["state"] = state
        keys = [self._leaf() for _ in real.state]
        for key, entry in zip(keys, real.state.values(), strict=True):
            if not isinstance(key, Traced) or type(entry) is not dict:
                raise Untraceable("its state is not a dict for each parameter")
            state[key] = {name: self._leaf(role=name) for name in entry}
        self._entries = {key: (entry, dict(entry)) for key, entry in state.items()}

    def parameters(self) -> Iterator[Any]:
        return (p for group in self.optimizer.param_groups for p in group["params"])

    def tensors(self) -> Iterator[Ref]:
        """Each parameter, followed by its state."""
        for parameter in self.parameters():
            found = (parameter, *self._state.get(parameter, {}).values())
            yield from (x._ref for x in found if type(x) is Traced)

    def set_setting(self, group: int, key: str, value: Any) -> None:
        """For a value that the traced code has stored, which Dynamo will store for real."""
        items = self.optimizer.param_groups[group]
        items[key] = next(before for *_, now, before in self._dicts if now is items)[key] = value

    def step(self, function: Any) -> Any:
        own = vars(self.optimizer)
        if not isinstance(self.optimizer, _HAVE_FUSED_KERNELS):
            return function(self.optimizer)
        fused = []

        def init_group(group: dict[str, Any], *args: Any) -> Any:
            """The flag decides where a step count is kept. After that, it only picks a kernel."""
            result = type(self.optimizer)._init_group(self.optimizer, group, *args)
            self._recorder.is_unrounded = bool(group.get("fused"))
            if group.get("fused"):
                fused.append(group)
                group["fused"] = False
            return result

        own["_init_group"] = init_group
        result = function(self.optimizer)
        del own["_init_group"]
        self._recorder.is_unrounded = False
        for group in fused:
            group["fused"] = True
        return result

    def stores(self) -> Iterator[Store]:
        if not all(_are_same(now, before) for now, before in self._lists):
            raise Untraceable("it changes a list that the optimizer holds")
        changed = list(self._dicts)
        for key, entry in self._state.items():
            was, before = self._entries.get(key, (entry, None))
            if not isinstance(key, Traced) or key._ref.position is None or type(entry) is not dict:
                raise Untraceable("its state is not a dict for each parameter")
            if was is not entry or before is None:
                yield Store(self._target, key._ref.position, None, None)
                before = {}
            changed.append((self._target, key._ref.position, entry, before))
        if not self._entries.keys() <= self._state.keys():
            raise Untraceable("it deletes a part of its state")
        for target, owner, now, before in changed:
            if not before.keys() <= now.keys():
                raise Untraceable("it deletes a part of its state")
            for key, value in now.items():
                if key not in before or value is not before[key]:
                    yield Store(target, owner, key, value)

    def _fill(self, items: dict[Any, Any], real: dict[Any, Any], keys: tuple[Any, ...]) -> None:
        before: dict[Any, Any] = {}
        self._dicts.append((self._targets[id(real)], None, items, before))
        items.update((key, self._copy(real[key])) for key in keys)
        before.update(items)

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if kind in DICTS:
            if not all(type(key) in (str, int) for key in value):
                return _Opaque(kind)
            copy: Any = kind()
            self._fill(copy, value, tuple(value))
        elif kind in (list, tuple):
            copy = kind(self._leaf() if is_flat(value) else self._copy(x) for x in value)
            self._lists.append((copy, list(copy)))
        else:
            return self._leaf()
        if kind in DICTS and self._copies.setdefault(id(value), copy) is not copy:
            return _Opaque(kind)  # a write through one name would have to show through the other
        return copy

    def _leaf(self, role: Any = "") -> Any:
        position = next(self._positions)
        value, memory = self._reading.leaves[position], self._recorder.memory
        if isinstance(value, torch.Tensor) and is_plain(value):
            if not value.is_leaf:
                raise Untraceable("it holds a tensor with a history")
            is_weight = value.requires_grad or type(value) is torch.nn.Parameter
            return self._recorder.tensor(memory.leaf(position, role=None if is_weight else role))
        if value is None:  # the types of all leaves are checked
            return None
        if is_constant(value):
            return from_term(memory.host, memory.host.leaf(position, role or None))
        return _Opaque(type(value))


def _are_same(now: list[Any], before: list[Any]) -> bool:
    return list(map(id, now)) == list(map(id, before))
