"""Follows Dynamo through a stack of layers, and spares it the ones that it has seen before.

The first layer is traced as usual and becomes a template. The next one that looks like it is
traced too, as a witness: if it gives the same graph from the inputs that the template predicts,
the template is confirmed. From then on a layer that looks like it is not traced at all.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo.source import DictGetItemSource, NNModuleSource
from torch._dynamo.variables import UnspecializedNNModuleVariable
from torch._dynamo.variables.builder import VariableBuilder, wrap_fx_proxy
from torch._guards import Source
from torch.fx import Node

from hotpass._torch import records
from hotpass._torch.blocks.block import Block, TensorSpec, is_plain, same_sizes
from hotpass._torch.blocks.effects import Effects
from hotpass._torch.blocks.likeness import Likeness, Lookalikes, Reading, are_alike
from hotpass._torch.blocks.outline import Span, example
from hotpass._torch.blocks.values import Arguments, NotABlock, put_together, take_apart
from hotpass._torch.modes import Modes, backend_flags
from hotpass._torch.tokens import tokens

_MOST_TEMPLATES = 8  # in one stack; with more, its layers are not worth comparing


@dataclass
class _Call:
    """A call of the module that lies under `key` in a container's `_modules`."""

    tx: Any
    module: torch.nn.Module
    source: Source
    container: Source
    key: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    checkpointed: bool

    @property
    def arguments(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]

    def context(self) -> tuple[Any, ...]:
        """The state around the call that decides what it does."""
        modes = self.tx.symbolic_torch_function_state
        switches = modes.torch_function_subclass_enabled, modes.torch_function_mode_enabled
        stack = list(map(id, modes.mode_stack))
        return Modes.current(), backend_flags(), switches, stack, self.checkpointed


@dataclass
class _Template:
    """A traced call, and how to make the same call on another module."""

    block: Block
    key: str
    context: tuple[Any, ...]
    arguments: Arguments
    likeness: Likeness
    reading: Reading
    operands: list[Node]  # the arguments' tensors and sizes, then the module's tensors
    specs: list[Any]
    inputs: list[int | Node]  # each of the block's: an operand, or a node that every call uses
    result: Any  # its tensors count through the arguments' operands, then the block's outputs
    writes: int  # how many had been traced when the call began
    shared: list[int] | None = None  # once confirmed, the operands that the witness had too
    guard: Lookalikes | None = None

    def inputs_from(self, operands: list[Node]) -> list[Node]:
        return [operands[i] if isinstance(i, int) else i for i in self.inputs]


def call_module(original: Callable[..., Any], module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Takes the place of Dynamo's tracing of a module's call."""
    run = functools.partial(original, module, tx, args, kwargs)
    call = _as_layer_call(module, tx, args, kwargs, checkpointed=False)
    return run() if call is None else _call_layer(call, run)


def call_checkpoint(original: Callable[..., Any], hop: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """The same for `checkpoint(module, ...)`, all of which becomes the block."""
    run = functools.partial(original, hop, tx, args, kwargs)
    if not args or not isinstance(args[0], UnspecializedNNModuleVariable):
        return run()
    call = _as_layer_call(args[0].realize(), tx, args[1:], kwargs, checkpointed=True)
    return run() if call is None else _call_layer(call, run)


def _call_layer(call: _Call, run: Callable[[], Any]) -> Any:
    effects = Effects(call.tx.output)
    stacks: dict[str, list[_Template]] = vars(call.tx.output).setdefault("hotpass_stacks", {})
    templates = stacks.setdefault(call.container.name, [])

    candidates = []
    for template in templates:
        operands = _match(template, call, effects)
        if operands is None:
            continue
        if template.shared is None:
            candidates.append((template, operands))
        elif all(operands[i] is template.operands[i] for i in template.shared):
            _guard(template, call)
            return _emit(template, call, operands)
    if len(templates) >= _MOST_TEMPLATES and not candidates:
        return run()

    result, traced = _trace(call, effects, run)
    if traced is None:
        return result
    for template, operands in candidates:
        if _agree(template, operands, traced):
            template.shared = [i for i, node in enumerate(operands) if node is template.operands[i]]
            return _emit(template, call, operands)
    templates.append(traced)
    return _emit(traced, call, traced.operands)


def _trace(call: _Call, effects: Effects, run: Callable[[], Any]) -> tuple[Any, _Template | None]:
    """Has Dynamo trace the call. If a template comes of it, its nodes leave the graph."""
    span, writes = Span(call.tx.output), len(effects.writes)
    before = call.context(), effects.deferred()
    result = run()
    span.close()
    if before != (call.context(), effects.deferred()) or effects.are_visible(
        writes, call.arguments
    ):
        records.note("layers", None, f"{type(call.module).__name__} changes Python state")
        return result, None
    try:
        template = _record(call, span, result, writes)
    except NotABlock as reason:
        records.note("layers", None, f"{type(call.module).__name__}: {reason}")
        return result, None
    span.erase()
    return result, template


def _as_layer_call(
    module: Any, tx: Any, args: Any, kwargs: Any, *, checkpointed: bool
) -> _Call | None:
    """The call, if it is to one of several modules of one class that lie side by side."""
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
        or torch._C._functorch.peek_interpreter_stack() is not None
        or torch.autograd.forward_ad._current_level >= 0
    ):
        return None
    layer: torch.nn.Module = module.value
    modules: Any = place.base
    siblings = _evaluate(tx, modules)
    if siblings.get(place.index) is not layer:
        return None
    if sum(type(sibling) is type(layer) for sibling in siblings.values()) < 2:
        return None
    return _Call(tx, layer, module.source, modules.base, place.index, args, kwargs, checkpointed)


def _evaluate(tx: Any, source: Source) -> Mapping[str, Any]:
    with contextlib.suppress(Exception):
        scope = {"L": tx.output.local_scope, "G": tx.output.global_scope}
        return dict(eval(source.name, scope))
    return {}


def _record(call: _Call, span: Span, result: Any, writes: int) -> _Template:
    arguments = Arguments.of(call.args, call.kwargs)
    nodes = arguments.nodes
    parts = take_apart(result, nodes)
    block = span.outline(nodes[len(arguments.operands) :])
    try:
        likeness = Likeness(call.module, call.source, list(call.tx.output.guards))
        reading = likeness.read(call.module)
    except Exception as error:
        raise NotABlock("it reads something that cannot be looked up in another module") from error
    operands = [*arguments.nodes, *_tensors(call, likeness, reading)]
    inputs = [operands.index(node) if node in operands else node for node in span.inputs]
    return _Template(
        block=block,
        key=call.key,
        context=call.context(),
        arguments=arguments,
        likeness=likeness,
        reading=reading,
        operands=operands,
        specs=[TensorSpec.of(x) if is_plain(x) else x for x in map(example, operands)],
        inputs=inputs,
        result=parts,
        writes=writes,
    )


def _match(template: _Template, call: _Call, effects: Effects) -> list[Node] | None:
    """The call's operands, if nothing tells it from the template's call."""
    arguments = Arguments.of(call.args, call.kwargs)
    if arguments.pattern != template.arguments.pattern or call.context() != template.context:
        return None
    try:
        reading = template.likeness.read(call.module)
        if not are_alike(reading, template.reading):
            return None
    except Exception:  # it lacks something that was read
        return None
    modified = effects.modified()
    for ours, theirs in zip(reading.visited, template.reading.visited, strict=True):
        if ours is not theirs and (id(ours) in modified or id(theirs) in modified):
            return None  # the readings are of what was there before the frame wrote to it
    if effects.are_visible(template.writes, call.arguments):
        return None
    operands = [*arguments.nodes, *_tensors(call, template.likeness, reading)]
    return operands if all(map(_fits, template.specs, operands)) else None


def _tensors(call: _Call, likeness: Likeness, reading: Reading) -> list[Node]:
    """Makes the module's tensors inputs of the graph, with Dynamo's usual guards."""
    found = likeness.tensors_of(reading, call.source)
    return [VariableBuilder(call.tx, source)(tensor).as_proxy().node for tensor, source in found]


def _fits(spec: Any, node: Node) -> bool:
    value = example(node)
    if isinstance(spec, TensorSpec):
        return spec.describes(value)
    if isinstance(spec, torch.SymInt) and isinstance(value, torch.SymInt):
        return same_sizes([spec], [value])
    return spec is value


def _agree(template: _Template, operands: list[Node], witness: _Template) -> bool:
    """Whether the template foretold what tracing the witness has found."""
    expected, found = list(tokens(template.block.graph)), list(tokens(witness.block.graph))
    return (
        template.inputs_from(operands) == witness.inputs_from(witness.operands)
        and template.result == witness.result
        and len(expected) == len(found)
        and all(map(_same_token, expected, found))
    )


def _same_token(first: Any, second: Any) -> bool:
    if isinstance(first, Block) and isinstance(second, Block):  # from a stack inside the layer
        expected, found = list(tokens(first.graph)), list(tokens(second.graph))
        return len(expected) == len(found) and all(map(_same_token, expected, found))
    return first is second or (isinstance(first, (str, torch.device)) and first == second)


def _guard(template: _Template, call: _Call) -> None:
    if template.guard is None:
        template.guard = Lookalikes(template.likeness, call.container, template.key)
    if call.key not in template.guard.keys:
        template.guard.keys.append(call.key)


def _emit(template: _Template, call: _Call, operands: list[Node]) -> Any:
    """Adds a call of the template's block to the graph, and returns the module's result."""
    output = call.tx.output
    inputs = [torch.fx.Proxy(n, output.current_tracer) for n in template.inputs_from(operands)]
    proxy = output.create_proxy("call_function", template.block, tuple(inputs), {})
    outputs: Any = wrap_fx_proxy(call.tx, proxy)
    passed = Arguments.of(call.args, call.kwargs).operands
    return put_together(template.result, [*passed, *outputs.items])
