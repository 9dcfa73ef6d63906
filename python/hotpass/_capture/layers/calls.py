"""Recognises a call to a layer: an entry of a container, among several modules of its class."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.source import DictGetItemSource, NNModuleSource
from torch._guards import Source

from hotpass._capture.layers import tensor_hooks
from hotpass._capture.layers.layer_guards import evaluate, move
from hotpass._compat.modes import Modes, backend_flags


@dataclass
class LayerCall:
    """A call of the module that lies under `key` in a container's `_modules`."""

    tx: Any
    module: torch.nn.Module
    source: Source
    container: Source
    key: str
    siblings: list[torch.nn.Module]  # the container's modules of its class, itself included
    arguments: list[Any] = field(default_factory=list)
    signature: list[Any] = field(default_factory=list)  # what is called, and with which keywords

    def context(self) -> tuple[Any, ...]:
        """The state around the call that decides what it does."""
        modes = self.tx.symbolic_torch_function_state
        switches = modes.torch_function_subclass_enabled, modes.torch_function_mode_enabled
        stack = list(map(id, modes.mode_stack))
        devices = vars(self.tx.output).get("hotpass_devices", [])[-1:]  # `with torch.device`
        return Modes.current(), backend_flags(), switches, stack, devices, self.signature

    def own(self, source: Source, other: "LayerCall") -> Source:
        """What corresponds in this layer to `source` in another."""
        moved = {other.source: self.source}
        result = move(source, moved)
        ordered = self.tx.output.guard_on_key_order  # a hook is found by its position
        ordered.update([new for old, new in moved.items() if old in ordered])
        return result

    def learned(self, lesson: str) -> set[str]:
        """The stacks for which an earlier attempt at this frame has ruled something out."""
        stacks: set[str] = vars(self.tx.speculation_log).setdefault(f"hotpass_{lesson}", set())
        return stacks


def direct_call(
    tx: Any, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> LayerCall | None:
    """`module(*args, **kwargs)`, if that calls a layer."""
    call = _locate(tx, module)
    if call is not None:
        call.arguments, call.signature = [*args, *kwargs.values()], [len(args), *kwargs]
    return call


def checkpointed_call(tx: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> LayerCall | None:
    """`checkpoint(*args, **kwargs)`, if its function is a layer or is made from exactly one."""
    signature: list[Any] = ["checkpoint", len(args), *kwargs]
    bound = _unbind(tx, args[0], signature) if args else []
    modules = [value.realize() for value in bound if _is_module(value)]
    calls = [(module, call) for module in modules if (call := _locate(tx, module))]
    if len(calls) != 1:
        return None
    ((module, call),) = calls
    call.signature = [*signature, [value.unwrap() is module for value in bound]]
    others = [value for value in bound if value.unwrap() is not module]
    call.arguments = [*others, *args[1:], *kwargs.values()]
    return call


def _unbind(tx: Any, function: Any, signature: list[Any]) -> list[Any]:
    """The values that a callable is bound to. What it does with them goes into `signature`."""
    function = function.realize()
    if type(function) is variables.UserMethodVariable:
        signature.append(id(function.get_function()))
        return [*function.self_args()]
    if type(function) is variables.FunctoolsPartialVariable:
        signature += ["partial", len(function.args), *function.keywords]
        return [*_unbind(tx, function.func, signature), *function.args, *function.keywords.values()]
    if type(function) is variables.NestedUserFunctionVariable and function.kwdefaults is None:
        stored = tx.output.side_effects.store_attr_mutations
        closure: Any = function.closure
        cells = closure.items if closure else []
        if all("cell_contents" in stored.get(cell, ()) for cell in cells):
            signature += [id(function.get_code()), id(function.get_globals())]
            defaults = function.defaults.unpack_var_sequence(tx) if function.defaults else []
            return [*(stored[cell]["cell_contents"] for cell in cells), *defaults]
    return [function]


def _is_module(value: Any) -> bool:
    if not value.is_realized():
        return issubclass(value.peek_type(), torch.nn.Module)
    return isinstance(value, variables.UnspecializedNNModuleVariable)


def _locate(tx: Any, module: Any) -> LayerCall | None:
    place: Any = module.source
    while isinstance(place, NNModuleSource):
        place = place.base
    if (
        not isinstance(place, DictGetItemSource)
        or not isinstance(place.index, str)
        or getattr(place.base, "member", None) != "_modules"
        or not place.index[-1:].isdigit()
        or not module.value._modules  # a single operator is traced as fast as it is compared
        or not tx.output.is_root_tracer()
        or tensor_hooks.forbid_reuse(tx)
        or torch._C._functorch.peek_interpreter_stack() is not None
        or torch.autograd.forward_ad._current_level >= 0
    ):
        return None
    layer: torch.nn.Module = module.value
    modules: Any = place.base
    entries = _modules_at(tx, modules)
    siblings = [entry for entry in entries.values() if type(entry) is type(layer)]
    if entries.get(place.index) is not layer:
        return None
    if len(siblings) < 2 and not (len(entries) == 1 and _recurs(tx, module.source, type(layer))):
        return None
    return LayerCall(tx, layer, module.source, modules.base, place.index, siblings)


def _recurs(tx: Any, source: Any, kind: type) -> bool:
    """Whether the outermost module on the way to `source` has several modules of that class."""
    outermost = source
    while hasattr(source, "base"):
        if getattr(source, "member", None) == "_modules":
            outermost = source
        source = source.base
    children = (child for child in _modules_at(tx, outermost).values() if child is not None)
    return sum(type(m) is kind for child in children for m in child.modules()) > 1


def _modules_at(tx: Any, source: Source) -> Mapping[str, Any]:
    with contextlib.suppress(Exception):
        return dict(evaluate(tx, source))
    return {}
