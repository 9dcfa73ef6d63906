"""Has Dynamo trace an optimizer as it is written, with no graph break.

That is for those which `updates.py` leaves to it, such as one with sharded parameters.
"""

import functools
import inspect
import re
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._dynamo.pgo import FrameStateSizeEntry, process_automatic_dynamic
from torch._dynamo.source import AttrSource, GradSource
from torch._dynamo.variables import ConstantVariable, VariableTracker
from torch._dynamo.variables.optimizer import OptimizerVariable
from torch.optim.optimizer import _use_grad_for_differentiable

from hotpass._capture.tracer.calls import inline
from hotpass._capture.tracer.guards import guard_that

_IN_GRAD_MODE = _use_grad_for_differentiable(inspect.unwrap(torch.optim.Adam.step)).__code__
_SETTING = re.compile(r"(.*\.param_groups\[\d+\])(\['lr'\]|\['momentum'\]|\['betas'\]\[0\])")


def call_function(
    original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    """Takes over below the wrapper that runs the optimizer's hooks, so those still run."""
    given = [*function.self_args(), *args, *kwargs.values()]
    if function.get_code() is _IN_GRAD_MODE and given and _is_plain_step(given[0], given[1:]):
        step = function.fn.__wrapped__
        source = function.source and AttrSource(function.source, "__wrapped__")
        return inline(tx, _step_in_grad_mode, VariableTracker.build(tx, step, source), given[0])
    if _is_zero_grad(function) and _drops_known_gradients(tx, given):
        return inline(tx, _drop_gradients, given[0])
    return original(function, tx, args, kwargs)


def call_skipped(
    original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    """Dynamo would break the graph at the wrapper that a scheduler puts around `step`."""
    wrapper, source = function.value, function.source
    if hasattr(wrapper, "_wrapped_by_lr_sched") and isinstance(source, AttrSource):
        owner = inspect.getclosurevars(wrapper).nonlocals.get("opt_ref", lambda: None)()
        if source.member == "step" and wrapper.__wrapped__ is getattr(type(owner), "step", None):
            optimizer = VariableTracker.build(tx, owner, source.base)
            if _is_plain_step(optimizer, [*args, *kwargs.values()]):
                owner._opt_called = True  # all that the wrapper adds, and it stays so
                return inline(tx, _unscheduled_step, optimizer)
    return original(function, tx, args, kwargs)


def skip_idle_hook(
    original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    """`hotpass.shard` has hooks on all optimizers, which must not break the graphs of others."""
    is_function = isinstance(function.value, types.FunctionType)
    is_idle: Any = is_function and vars(function.value).get("hotpass_is_idle_for")
    if is_idle and (optimizer := args[0].realize()).source and is_idle(optimizer.value):
        guard_that(is_idle, [optimizer.source.name], "the optimizer has no sharded parameters")
        return ConstantVariable.create(None)
    return original(function, tx, args, kwargs)


def _step_in_grad_mode(step: Callable[..., Any], optimizer: Any) -> Any:
    """Torch's own wrapper does this between two graph breaks."""
    with torch.set_grad_enabled(optimizer.defaults["differentiable"]):
        return step(optimizer)


def _unscheduled_step(optimizer: Any) -> Any:
    return type(optimizer).step(optimizer)


def _is_zero_grad(function: Any) -> bool:
    return getattr(function, "fn", None) is torch.optim.Optimizer.zero_grad


def _drops_known_gradients(tx: Any, given: list[Any]) -> bool:
    """Whether `zero_grad` only drops gradients of the graph's inputs. If not, eager is faster."""
    optimizer, *flags = (x.realize() for x in given)
    if not isinstance(optimizer, OptimizerVariable):
        return False
    known = tx.output.side_effects
    return all(x.is_python_constant() and x.as_python_constant() is True for x in flags) and all(
        p in known for group in optimizer.value.param_groups for p in group["params"]
    )


def _drop_gradients(optimizer: Any) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def expect_change(builder: Any, value: float) -> None:
    """Has Dynamo believe that it has seen a scheduled setting change, and so make it an input."""
    name = builder.source.name
    if (found := _SETTING.fullmatch(name)) and ("lr" in found[2] or _cycles(builder, found[1])):
        other: Any = value + 1
        process_automatic_dynamic(builder.tx, name, FrameStateSizeEntry.make_scalar(other))


def _cycles(builder: Any, group: str) -> bool:
    """Whether one of torch's schedulers changes the momentum of this group."""
    output = builder.tx.output
    scope = {**_get_closure_vars(), "L": output.local_scope, "G": output.global_scope}
    return "max_momentum" in eval(group, scope)  # a source's name is the code that guards run


def guard_duplicate(original: Callable[..., Any], source: Any, known_as: Any) -> Any:
    """Dynamo has two kinds of source for `p.grad`, and would check at each step that they agree."""
    is_same = known_as is not None and source.name == known_as.name
    return None if is_same else original(source, known_as)


def guard_shared_gradients(original: Callable[..., None], optimizer: Any, tx: Any) -> None:
    """Dynamo reads a gradient that parameters share from one of them, even once they cease to."""
    original(optimizer, tx)
    for group in optimizer.value.param_groups:
        for parameter in group["params"]:
            own = GradSource(optimizer.tensor_to_source[parameter])
            if (read := optimizer.grad_to_source.get(parameter.grad, own)) != own:
                install_guard(own.make_guard(functools.partial(_expect_same, other=read)))


def is_attribute_mutation(original: Callable[..., bool], effects: Any, item: Any) -> bool:
    """Dynamo does not track optimizers, and so would drop a `self.steps += 1`."""
    if type(item) is OptimizerVariable and item.value not in effects:
        effects.track_object_existing(item.value, item)
    return original(effects, item)


def is_static(original: Callable[..., Any], gradient: torch.Tensor) -> bool:
    """The answer only serves a hint about Inductor's CUDA graphs, and takes seconds to import."""
    return True


def _expect_same(builder: Any, guard: Any, other: Any) -> None:
    """Dynamo leaves its own guard of this kind out for an optimizer's tensors."""
    test = f"{guard.name} is {other.name}"
    builder.add_python_lambda_leaf_guard_to_root([test], [test])


def _is_plain_step(optimizer: Any, arguments: list[Any]) -> bool:
    """Whether a step has no closure, which would run a backward pass in the middle of it."""
    return isinstance(optimizer.realize(), OptimizerVariable) and all(
        x.is_python_constant() and x.as_python_constant() is None for x in arguments
    )
