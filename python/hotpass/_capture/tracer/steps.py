"""Leaves `backward`, clipping and the calls of optimizers and their helpers as one node each.

`hotpass._step` makes one program of such a graph. Once it has an operation, Dynamo no longer knows
what a tensor's `grad` holds, so reading or setting that is an operation too. If the step turns out
not to fit in one program, the frame is traced again with none of this.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch._dynamo import variables
from torch._dynamo.exc import TensorifyScalarRestartAnalysis, UnspecializeRestartAnalysis
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.builder import wrap_fx_proxy

from hotpass._capture import failure_logs, records
from hotpass._capture.layers.effects import Effects, output_of
from hotpass._capture.tracer.breaks import break_graph
from hotpass._capture.tracer.guards import guard_that, rule_out_reuse
from hotpass._compat.nodes import example
from hotpass._lowering.importer.literals import quote
from hotpass._lowering.layer_graph import TensorSpec, spec_of
from hotpass._lowering.pipeline import Compiler
from hotpass._runtime.activation_share import ActivationShare
from hotpass._step import operations, running
from hotpass._step.hooks import Watchers
from hotpass._step.host import Untraceable
from hotpass._step.memory import is_plain
from hotpass._step.objects import Held
from hotpass._step.repeats import NotRepeatable
from hotpass._step.sections import history_of
from hotpass._support import history


@dataclass
class Step:
    """What the operations of one trace have in common."""

    tx: Any
    held: dict[int, Held] = field(default_factory=dict)
    has_gradient: dict[int, bool] = field(default_factory=dict)  # by the id of a real tensor
    replaced: set[int] = field(default_factory=set)  # those whose gradient it has set or dropped
    gradients: dict[Any, Any] = field(default_factory=dict)  # the variable for each that was read
    schedulers: list[Any] = field(default_factory=list)
    scaler: Any = None  # the one whose `step` is being traced
    first_calls: dict[str, list[Any]] = field(default_factory=dict)  # for `micro_batches.py`
    is_in_model: bool = False
    has_begun: bool = False
    has_stepped_aside: bool = False

    @staticmethod
    def of(tx: Any) -> "Step":
        step: Step = vars(tx.output).setdefault("hotpass_step", Step(tx))
        step.tx = tx
        return step

    @property
    def obstacle(self) -> str | None:
        """Why this frame can have no operation here."""
        if not self.tx.output.is_root_tracer() or torch._C._are_functorch_transforms_active():
            return "it is inside a transform"
        return vars(self.tx.speculation_log).get("hotpass_step_obstacle")

    def hold(self, kind: Any, variable: Any) -> Any:
        if id(variable.value) not in self.held:
            install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
            self.held[id(variable.value)] = kind(variable.value)
        return self.held[id(variable.value)]

    def add(self, operation: Any, *args: Any, like: TensorSpec | None = None) -> Any:
        """Gives the variable for its result, which is None or a tensor `like` that."""
        if not isinstance(operation, operations.GetGradient):
            self.take_stored_gradients()
            # It may write into these, so `item` must not give the number that it gave before.
            inputs = (x.fake_tensor for x in self.tx.output.graphargs if not x.pass_arg_as_tensor)
            read = (example(x.proxy.node) for x in self.gradients.values() if x.is_tensor())
            for tensor in (*inputs, *read):
                if hasattr(tensor, "item_memo"):
                    tensor.item_memo = None
        return self._add(operation, args, like)

    def _add(self, operation: Any, args: Any, like: TensorSpec | None = None) -> Any:
        output, self.has_begun = self.tx.output, True
        rule_out_reuse(output)
        line = records.traced_line()
        operation.marks = f"at {quote(str(line))}" if line else ""
        given = (x.as_proxy() if isinstance(x, variables.VariableTracker) else x for x in args)
        proxy = output.create_proxy("call_function", operation, tuple(given), {})
        proxy.node.meta[failure_logs.UNREPEATABLE] = True
        if like is None:
            return variables.ConstantVariable.create(None)
        with output.fake_mode:
            value = like.empty()
        return wrap_fx_proxy(self.tx, proxy, example_value=value)

    def take_stored_gradients(self) -> None:
        """Dynamo would make the traced code's stores to `grad` only after the graph has run."""
        stored = self.tx.output.side_effects.store_attr_mutations
        for tensor, attributes in list(stored.items()):
            if isinstance(tensor, variables.TensorVariable) and "grad" in attributes:
                real, value = real_input(tensor), attributes["grad"]
                is_none = value.is_python_constant() and value.as_python_constant() is None
                if real is None and is_none:  # a leaf that the graph has made
                    continue
                if real is None or not (is_none or isinstance(value, variables.TensorVariable)):
                    self.give_up("it sets a gradient that no operation can reach")
                del attributes["grad"]
                if not attributes:
                    del stored[tensor]
                self._add(operations.SetGradient(), (tensor, value))
                self.foresee([real], not is_none)

    def foresee(self, tensors: Any, has_gradient: bool, *, adds: bool = False) -> None:
        ids = dict.fromkeys(map(id, tensors), has_gradient)
        self.replaced.update(() if adds else ids)
        self.has_gradient |= ids
        self.gradients = {key: value for key, value in self.gradients.items() if key not in ids}

    def will_have_gradient(self, tensor: torch.Tensor) -> bool:
        return self.has_gradient.get(id(tensor), tensor.grad is not None)

    def lasting_writes(self) -> list[Any]:
        """The Python objects that the traced code has changed. An operation would not see that."""
        writes = Effects(self.tx.output).visible_writes(0, ())
        return [w.variable for w in writes if not isinstance(w.variable, variables.TensorVariable)]

    def step_aside(self, reason: str) -> None:
        """Before a call is traced as it is written. That cannot follow an operation."""
        if self.has_begun:
            self.give_up(reason)
        self.has_stepped_aside = True

    def give_up(self, reason: str) -> NoReturn:
        self.tx.speculation_log.hotpass_step_obstacle = reason
        raise UnspecializeRestartAnalysis(restart_reason=reason)


def real_input(variable: Any) -> Any:
    argument = variable.as_proxy().node.meta.get("grapharg")
    return None if argument is None else argument.example


def are_plain(tensors: Any) -> bool:
    return all(is_plain(x) and x.is_leaf and (x.grad is None or is_plain(x.grad)) for x in tensors)


def bind(function: Any, args: Any, kwargs: Any) -> dict[str, Any] | None:
    """The variables that a call gives for each parameter, if they fit."""
    try:
        return dict(inspect.signature(function).bind(*args, **kwargs).arguments)
    except TypeError:
        return None


def call_tensor_method(
    original: Callable[..., Any], tensor: Any, tx: Any, name: str, args: Any, kwargs: Any
) -> Any:
    if name != "backward":
        return original(tensor, tx, name, args, kwargs)
    step = Step.of(tx)
    leaves = [x for x in (arg.example for arg in tx.output.graphargs) if _requires_grad(x)]
    obstacle = step.obstacle or _obstacle_to_backward(tensor, tx, [*args, *kwargs.values()], leaves)
    if obstacle is not None:
        step.step_aside(obstacle)
        break_graph("Call of backward", f"Autograd runs it, since {obstacle}.")
    result = step.add(operations.Backward(), tensor)
    vars(tx.output).pop("hotpass_stacks", None)  # the next micro-batch's layers start afresh
    step.foresee(_reached(tensor.as_proxy().node), True, adds=True)
    return result


def _requires_grad(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _obstacle_to_backward(loss: Any, tx: Any, arguments: list[Any], leaves: Any) -> str | None:
    value = example(loss.as_proxy().node)
    if not all(x.is_python_constant() and not x.as_python_constant() for x in arguments):
        return "it has arguments"
    if (
        spec_of(value) is None
        or value.grad_fn is None
        or not all(str(n) == "1" for n in value.shape)
    ):
        return "its loss is not one number with a history"
    if tx.output.side_effects.tensor_hooks or tx.output.backward_state or Effects(tx.output).hooked:
        return "the traced code registers a hook"
    if not all(map(is_plain, leaves)):
        return "it reaches a tensor subclass"
    return Watchers().find(leaves)


def _reached(loss: Any) -> list[Any]:
    return [node.meta["grapharg"].example for node in history_of(loss) if "grapharg" in node.meta]


def _input_behind(tensor: Any, output: Any) -> Any:
    """After `p -= x`, the same tensor goes by another variable."""
    if real_input(tensor) is not None:
        return tensor
    value = example(tensor.as_proxy().node)
    inputs = (x for x in output.input_source_to_var.values() if x.is_tensor())
    return next((x for x in inputs if example(x.as_proxy().node) is value), tensor)


def set_attribute(
    original: Callable[..., Any],
    effects: Any,
    owner: Any,
    name: str,
    value: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if name != "grad" or not isinstance(owner, variables.TensorVariable):
        return original(effects, owner, name, value, *args, **kwargs)
    output = output_of(effects)
    original(effects, _input_behind(owner, output), name, value, *args, **kwargs)
    step = Step.of(output.current_tx)
    if step.has_begun and not step.obstacle and value.is_python_constant():
        step.take_stored_gradients()  # so that the program can free what is dropped
    return None


def get_attribute(original: Callable[..., Any], tensor: Any, tx: Any, name: str) -> Any:
    step = Step.of(tx)
    if name not in ("grad", "_grad") or not step.has_begun:
        return original(tensor, tx, name)
    tensor = _input_behind(tensor, tx.output)
    if tx.output.side_effects.has_pending_mutation_of_attr(tensor, "grad"):
        return tx.output.side_effects.load_attr(tensor, "grad")
    real = real_input(tensor)
    if real is None or step.obstacle:
        step.give_up("it reads the gradient of a tensor that it has computed")
    if id(real) not in step.gradients:
        exists = step.will_have_gradient(real)
        if id(real) not in step.replaced:  # so it may depend on what the call finds
            lacks = real.grad is None
            name = tensor.source.name
            guard_that(
                lambda x: (x.grad is None) == lacks, [name], f"({name}.grad is None) == {lacks}"
            )
        spec = TensorSpec.of(example(tensor.as_proxy().node).detach()) if exists else None
        found = step.add(operations.GetGradient(), tensor, exists, like=spec)
        step.gradients[id(real)] = found
    return step.gradients[id(real)]


def lower(
    graph: torch.fx.GraphModule, inputs: Any, compiler: Compiler, record: history.GraphRecord
) -> Callable[..., Any] | None:
    """Compiles a graph with operations, and gives None for any other."""
    targets = [n.target for n in graph.graph.nodes if isinstance(n.target, operations.Operation)]
    if not targets:
        return None
    has_budget = record.has_budget or ActivationShare.configured(graph, inputs) is not None
    try:
        if has_budget and any(isinstance(target, operations.Backward) for target in targets):
            raise Untraceable("it has a memory budget")
        return running.lower(graph, inputs, compiler, record, _seen_by_dynamo())
    except NotRepeatable as obstacle:
        _retrace("hotpass_repeats_obstacle", str(obstacle))
    except Untraceable as obstacle:
        history.log.info("The step is traced as it is written, since %s", obstacle)
        _retrace("hotpass_step_obstacle", str(obstacle))


def _seen_by_dynamo() -> set[Any]:
    """The ids of the dicts, and the names of the optimizers' attributes, that the trace has read.

    Restarts the trace if it has read a setting that a scheduler in the graph changes.
    """
    tx: Any = InstructionTranslator.current_tx()
    output, step = tx.output, Step.of(tx)
    known = output.side_effects.id_to_variable
    sources = [g.originating_source for g in output.guards]
    owners = {known[key].source.name for key in step.held if key in known}
    names = {s.member for s in sources if isinstance(s, AttrSource) and s.base.name in owners}
    for scheduler in step.schedulers:
        if names & vars(scheduler).keys() - {"step"} or reads_settings(output, scheduler):
            _retrace("hotpass_scheduler_obstacle", "the traced code reads what it changes")
    return {*known, *names}


def reads_settings(output: Any, scheduler: Any) -> bool:
    return any(group in output.side_effects for group in scheduler.optimizer.param_groups)


def _retrace(flag: str, reason: str) -> NoReturn:
    """Has the frame traced again, from within the compiler of its graph."""
    log = InstructionTranslator.current_tx().speculation_log
    setattr(log, flag, reason)
    log.clear()
    raise TensorifyScalarRestartAnalysis  # the one restart that Dynamo takes from a backend
