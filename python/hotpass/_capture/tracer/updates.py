"""Makes operations of the calls that follow `backward` in a training step."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.functions import LocalGeneratorObjectVariable
from torch.optim import optimizer as torch_optimizers

from hotpass._capture.tracer.calls import inline
from hotpass._capture.tracer.guards import guard_that
from hotpass._capture.tracer.steps import Step, are_plain, bind, reads_settings, real_input
from hotpass._lowering.layer_graph import TensorSpec
from hotpass._step import operations
from hotpass._step.code import Code, is_torchs
from hotpass._step.host import Untraceable
from hotpass._step.objects import Held, HeldModule, HeldOptimizer, HeldScaler, HeldTensors, Reading
from hotpass._step.running import restless
from hotpass._support import history

_Scaler = torch.amp.GradScaler


def call_function(
    original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    callee: Any = getattr(function, "fn", None)
    given = [*function.self_args(), *args]
    handler = _HANDLERS.get(id(callee)) or (_handler_for_step(callee, given[0]) if given else None)
    if handler is not None and not (step := Step.of(tx)).obstacle:
        named = bind(callee, given, kwargs)
        try:
            if named is not None:
                return handler(step, callee, *named.values(), names=list(named))
        except Untraceable as obstacle:
            history.log.info("%s is traced as it is written, since %s", callee.__name__, obstacle)
            if handler is not _step_scheduler:  # at which the graph breaks
                step.step_aside(str(obstacle))
    return original(function, tx, args, kwargs)


def init_group(optimizer: Any, tx: Any) -> None:
    """Dynamo is about to run `_init_group` on the real gradients, which are not yet there."""
    Step.of(tx).step_aside("its optimizer has to be traced as it is written")


def mark_static(original: Callable[..., Any], tensor: Any, guard: bool = False) -> None:
    """Reading `param_groups` would make constants of the parameters, which a step cannot write."""
    step = Step.of(InstructionTranslator.current_tx())
    original(tensor, guard=guard and bool(step.obstacle or step.has_stepped_aside))


def _handler_for_step(callee: Any, owner: Any) -> Any:
    if getattr(callee, "__name__", None) not in ("step", "wrapper"):
        return None
    # Looking at a value that Dynamo has not needed yet would add a guard on it.
    value = getattr(owner.unwrap(), "value", None) if owner.is_realized() else owner.peek_value()
    if isinstance(value, torch.optim.Optimizer) and callee is operations.unhooked_step(value):
        return _step_optimizer
    if isinstance(value, torch.optim.lr_scheduler.LRScheduler) and callee is type(value).step:
        return _step_scheduler
    return None


def _constants(values: Any) -> list[Any]:
    if not all(x.is_python_constant() for x in values):
        raise Untraceable("one of its calls has an argument that changes")
    return [x.as_python_constant() for x in values]


def _hold(step: Step, kind: Any, variable: Any) -> Any:
    variable = variable.realize()
    if variable.source is None or not hasattr(variable, "value"):
        raise Untraceable("it makes its own module or optimizer")
    return step.hold(kind, variable)


def _hold_optimizer(step: Step, variable: Any) -> tuple[HeldOptimizer, list[Any]]:
    """Also gives its parameters."""
    optimizer = getattr(variable.realize(), "value", None)
    if not isinstance(optimizer, torch.optim.Optimizer) or "param_groups" not in vars(optimizer):
        raise Untraceable("its optimizer wraps another")
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    if not are_plain(parameters) or optimizer in restless:
        raise Untraceable("its optimizer has to be traced as it is written")
    lists = {id(optimizer.param_groups), *(id(g["params"]) for g in optimizer.param_groups)}
    if _changed(step, {id(optimizer), *lists}):
        raise Untraceable("it changes its optimizer")
    return _hold(step, HeldOptimizer, variable), parameters


def _hold_module(step: Step, variable: Any) -> tuple[HeldModule, list[Any]]:
    module = getattr(variable.realize(), "value", None)
    methods = ("parameters", "named_parameters", "named_modules")
    if not isinstance(module, torch.nn.Module) or any(
        getattr(type(m), name) is not getattr(torch.nn.Module, name)
        for m in module.modules()
        for name in methods
    ):
        raise Untraceable("its module lists its parameters in a way of its own")
    registries = {id(items) for m in module.modules() for items in (m._parameters, m._modules)}
    if not are_plain(module.parameters()) or _changed(step, registries):
        raise Untraceable("its module has parameters that are not plain")
    return _hold(step, HeldModule, variable), list(module.parameters())


def _changed(step: Step, ids: set[int]) -> list[int]:
    effects = step.tx.output.side_effects
    known = effects.id_to_variable
    return [key for key in ids & known.keys() if effects.is_modified(known[key])]


def _zero_grad(step: Step, callee: Any, owner: Any, *flags: Any, names: Any) -> Any:
    hold = _hold_module if callee is torch.nn.Module.zero_grad else _hold_optimizer
    (set_to_none,) = _constants(flags) or [True]
    held, parameters = hold(step, owner)
    result = step.add(operations.ZeroGrad(held, bool(set_to_none)))
    if set_to_none:
        step.foresee(parameters, False)
    return result


def _clip(step: Step, callee: Any, tensors: Any, *values: Any, names: list[str]) -> Any:
    settings = dict(zip(names[1:], _constants(values), strict=True))
    held, parameters = _hold_tensors(step, tensors.realize())
    step.take_stored_gradients()
    clipped = [p for p in parameters if step.will_have_gradient(p)]
    if not clipped:
        raise Untraceable("it clips no gradient")
    dtype = functools.reduce(torch.promote_types, {p.dtype for p in clipped})
    norm = TensorSpec((), (), dtype, clipped[0].device, False)
    has_result = callee is torch.nn.utils.clip_grad_norm_
    if isinstance(tensors, LocalGeneratorObjectVariable):
        tensors.call_method(step.tx, "close", [], {})  # as it would be once it has been read
    return step.add(operations.Clip(callee, held, settings), like=norm if has_result else None)


def _hold_tensors(step: Step, tensors: Any) -> tuple[Held, list[Any]]:
    """`model.parameters()` is not traced. Dynamo would take many milliseconds for each."""
    if isinstance(tensors, LocalGeneratorObjectVariable):
        names = tensors.inline_tracer.symbolic_locals  # more of them once it has begun
        is_whole = tensors.code is torch.nn.Module.parameters.__code__ and len(names) == 2
        if is_whole and _constants([names["recurse"]])[0]:
            return _hold_module(step, names["self"])
    if not isinstance(tensors, (variables.ListVariable, variables.TupleVariable)):
        raise Untraceable("it clips something other than a list or a module's parameters")
    items: Any = tensors.items
    found = [_real(x.realize()) if x.is_realized() else x.peek_value() for x in items]
    if not are_plain(found) or any(x.source is None for x in items):
        raise Untraceable("it clips tensors that are not plain")
    held, name = HeldTensors(found), tensors.source.name if tensors.source else ""
    # Dynamo prints each tensor that it guards by identity, which takes a millisecond.
    if name and all(x.source.name == f"{name}[{k}]" for k, x in enumerate(items)):
        guard_that(held.lead, [name], f"{name} holds the same tensors")
    else:
        install_guard(*(x.source.make_guard(GuardBuilder.ID_MATCH) for x in items))
    return held, found


def _real(variable: Any) -> Any:
    return real_input(variable) if isinstance(variable, variables.TensorVariable) else None


def _step_optimizer(step: Step, callee: Any, variable: Any, *closure: Any, names: Any) -> Any:
    if any(value is not None for value in _constants(closure)):
        raise Untraceable("its optimizer takes a closure")
    held, _ = _hold_optimizer(step, variable)
    optimizer = held.get()
    if Code(callee, type(optimizer)).reads_constants and step.lasting_writes():
        raise Untraceable("its optimizer may read a variable that it has changed")
    if not is_torchs(optimizer) and _has_global_hooks():
        raise Untraceable("its optimizer may run a global hook itself")
    settings = _new_settings(step, held)
    operation = operations.OptimizerStep(callee, held, list(settings), step.scaler)
    step.scaler = None
    return step.add(operation, *settings.values())


def _has_global_hooks() -> bool:
    hooks = (
        torch_optimizers._global_optimizer_pre_hooks,
        torch_optimizers._global_optimizer_post_hooks,
    )
    # Those of `hotpass.shard` do nothing for plain parameters.
    return not all(hasattr(hook, "hotpass_is_idle_for") for each in hooks for hook in each.values())


def _new_settings(step: Step, held: HeldOptimizer) -> dict[tuple[int, str], Any]:
    """The numbers that the traced code has put in the optimizer's groups, as a schedule does."""
    optimizer, known = held.get(), step.tx.output.side_effects.id_to_variable
    groups = {id(group): k for k, group in enumerate(optimizer.param_groups)}
    dicts = {*map(id, Reading((), [held]).dicts), *map(id, optimizer.state.values())}
    settings = {}
    for changed in _changed(step, dicts):
        group = known[changed]
        if changed not in groups or len(group.items) != len(group.original_items):
            raise Untraceable("it changes its optimizer")
        before = {key.as_python_constant(): value for key, value in group.original_items.items()}
        for key, value in group.items.items():
            name = key.vt.as_python_constant()
            # Dynamo itself sets `capturable`.
            if name == "capturable" or value.unwrap() is before[name].unwrap():
                continue
            if isinstance(value.realize(), variables.SymNodeVariable):
                value = inline(step.tx, _as_tensor, value)
            elif not (
                value.is_python_constant() and type(value.as_python_constant()) in (int, float)
            ):
                raise Untraceable("it changes its optimizer")
            settings[groups[changed], name] = value
    return settings


def _as_tensor(number: float) -> torch.Tensor:
    return torch.ones((), dtype=torch.float64, device="cpu") * number


def _step_scheduler(step: Step, callee: Any, variable: Any, *epoch: Any, names: Any) -> Any:
    scheduler, output = variable.realize().value, step.tx.output
    if (
        epoch
        or not step.has_begun
        or hasattr(step.tx.speculation_log, "hotpass_scheduler_obstacle")
        or step.lasting_writes()
        or reads_settings(output, scheduler)
        or any(torch.is_tensor(group["lr"]) for group in scheduler.optimizer.param_groups)
    ):
        raise Untraceable("its scheduler cannot wait for the end of the graph")
    step.schedulers.append(scheduler)
    return step.add(operations.SchedulerStep(_hold(step, Held, variable)))


def _hold_scaler(step: Step, variable: Any) -> HeldScaler | None:
    """None if the scaler is turned off. Dynamo guards on that."""
    scaler = getattr(variable.realize(), "value", None)
    names = ("scale", "unscale_", "step", "update", "_unscale_grads_", "_maybe_opt_step")
    if any(getattr(type(scaler), name, None) is not getattr(_Scaler, name) for name in names):
        raise Untraceable("its gradient scaler is not torch's own")
    is_enabled = inline(step.tx, _is_enabled, variable).as_python_constant()
    return _hold(step, HeldScaler, variable) if is_enabled else None


def _is_enabled(scaler: Any) -> bool:
    return bool(scaler._enabled)


def _scale(step: Step, callee: Any, scaler: Any, loss: Any, names: Any) -> Any:
    held = _hold_scaler(step, scaler)
    if held is None:
        return loss
    if not isinstance(loss.realize(), variables.TensorVariable):
        raise Untraceable("it scales several losses at once")
    if held.get()._scale is None:  # done for real, or the second call would be traced again
        held.get()._lazy_init_scale_growth_tracker(loss.device)
    return inline(step.tx, _scaled, scaler, loss)


def _scaled(scaler: Any, loss: torch.Tensor) -> torch.Tensor:
    return loss * scaler._scale.to(loss.device)  # type: ignore[no-any-return]


def _unscale(step: Step, callee: Any, scaler: Any, optimizer: Any, names: Any) -> Any:
    if (held := _hold_scaler(step, scaler)) is None:
        return variables.ConstantVariable.create(None)
    return step.add(operations.Unscale(held, _hold_optimizer(step, optimizer)[0]))


def _step_scaled(
    step: Step, callee: Any, scaler: Any, optimizer: Any, *rest: Any, names: Any
) -> Any:
    if rest:
        raise Untraceable("its optimizer takes arguments")
    if (held := _hold_scaler(step, scaler)) is not None:
        real = _hold_optimizer(step, optimizer)[0].get()
        if real._optimizer_step_pre_hooks or real._optimizer_step_post_hooks or _has_global_hooks():
            raise Untraceable("its optimizer has hooks, which a scaler may skip")
    step.scaler = held
    result = inline(step.tx, _call_step, optimizer)
    if step.scaler is not None:
        step.give_up("its optimizer has to be traced as it is written")
    return result


def _call_step(optimizer: Any) -> Any:
    return optimizer.step()


def _update_scale(step: Step, callee: Any, scaler: Any, *scale: Any, names: Any) -> Any:
    if any(value is not None for value in _constants(scale)):
        raise Untraceable("it sets its scale")
    if (held := _hold_scaler(step, scaler)) is None:
        return variables.ConstantVariable.create(None)
    return step.add(operations.UpdateScale(held))


_HANDLERS: dict[int, Callable[..., Any]] = {
    id(torch.optim.Optimizer.zero_grad): _zero_grad,
    id(torch.nn.Module.zero_grad): _zero_grad,
    id(torch.nn.utils.clip_grad_norm_): _clip,
    id(torch.nn.utils.clip_grad_value_): _clip,
    id(_Scaler.scale): _scale,
    id(_Scaler.unscale_): _unscale,
    id(_Scaler.step): _step_scaled,
    id(_Scaler.update): _update_scale,
}
