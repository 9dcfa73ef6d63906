"""Traces optimizers: `hotpass._ops.adam` for a stock Adam, and the guards on any step."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.guards import install_guard
from torch._dynamo.pgo import FrameStateSizeEntry, process_automatic_dynamic
from torch._dynamo.source import AttrSource, GradSource
from torch._dynamo.variables import UserFunctionVariable, VariableTracker
from torch._dynamo.variables.optimizer import OptimizerVariable

from hotpass._ops import adam

_STEP = inspect.unwrap(torch.optim.Adam.step)


def call_function(
    original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    """Takes over below the wrapper that runs the optimizer's hooks, so those still run."""
    if getattr(getattr(function, "fn", None), "__wrapped__", None) is _STEP:
        given = [*function.self_args(), *args, *kwargs.values()]
        if given and _is_stock(given[0]) and _are_none(given[1:]):
            return _inline(tx, adam.step, given[0])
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
            if _is_stock(optimizer) and _are_none([*args, *kwargs.values()]):
                owner._opt_called = True  # all that the wrapper adds, and it stays so
                return _inline(tx, adam.scheduled_step, optimizer)
    return original(function, tx, args, kwargs)


def expect_change(builder: Any, value: float) -> None:
    """Has Dynamo believe that it has seen another learning rate, and so make it an input."""
    if re.search(r"\.param_groups\[\d+\]\['lr'\]$", name := builder.source.name):
        other: Any = value + 1
        process_automatic_dynamic(builder.tx, name, FrameStateSizeEntry.make_scalar(other))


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


def is_static(original: Callable[..., Any], gradient: torch.Tensor) -> bool:
    """The answer only serves a hint about Inductor's CUDA graphs, and takes seconds to import."""
    return True


def _expect_same(builder: Any, guard: Any, other: Any) -> None:
    """Dynamo leaves its own guard of this kind out for an optimizer's tensors."""
    test = f"{guard.name} is {other.name}"
    builder.add_python_lambda_leaf_guard_to_root([test], [test])


def _is_stock(variable: Any) -> bool:
    variable = variable.realize()
    return isinstance(variable, OptimizerVariable) and adam.is_stock(variable.value)


def _are_none(variables: list[Any]) -> bool:
    return all(x.is_python_constant() and x.as_python_constant() is None for x in variables)


def _inline(tx: Any, function: Any, optimizer: Any) -> Any:
    return UserFunctionVariable(function).call_function(tx, [optimizer], {})
