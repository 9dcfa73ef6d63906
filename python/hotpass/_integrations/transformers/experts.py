"""Traces Hotpass's routing in place of the ways in which transformers runs its experts.

One of those loops over the experts that got a token, which no graph can hold. The others hide
from the core that their indices are a permutation.

Users copy and edit these functions, so none is trusted for its name. One is replaced only if it is
written in a known vocabulary, and gives our outputs and gradients on a small trial.
"""

import copy
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.variables import UserFunctionVariable, VariableTracker

from hotpass._integrations.transformers.forward import run_experts

_INTERFACE = "transformers.integrations.moe"
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")
# All that a loop over the experts may name. It can read no other state, and no size or mode.
_LOOP_NAMES = frozenset(
    [
        "torch",
        "nn",
        "functional",
        "F",
        "no_grad",
        "float32",
        "zeros_like",
        "one_hot",
        "permute",
        "greater",
        "sum",
        "nonzero",
        "where",
        "squeeze",
        "item",
        "numel",
        "linear",
        "chunk",
        "index_add_",
        "to",
        "float",
        "dtype",
        "device",
        "num_experts",
        "act_fn",
        "_apply_gate",
        "gate_up_proj",
        "up_proj",
        "down_proj",
        "gate_up_proj_bias",
        "up_proj_bias",
        "down_proj_bias",
    ]
)
_LOOP_GLOBALS = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional}
# Where the activation modules are that the trial may run.
_ACTIVATIONS = ("torch.nn.modules.activation", "transformers.activations")

# The trial. Its experts get 0, 1, 2, 6 and 9 rows.
_EXPERTS, _WIDTH, _INNER_WIDTH = 5, 8, 24
_CHOICES = [[4, 3], [3, 4], [4, 2], [1, 4], [4, 3], [2, 4], [3, 4], [4, 3], [4, 3]]


def call_function(
    original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    """Takes over where the module's `forward` calls the implementation that is configured."""
    is_dispatch = tx.f_code.co_name == "forward" and tx.f_globals.get("__name__") == _INTERFACE
    if is_dispatch and args and isinstance(args[0], VariableTracker):
        callee: Any = getattr(function, "fn", None)
        module: Any = getattr(args[0].realize(), "value", None)
        if _is_understood(callee, module) and _passes_trial(callee, module):
            given = inspect.signature(callee).bind(*args, **kwargs).args
            if len(given) == 4:
                return UserFunctionVariable(run_experts).call_function(tx, list(given), {})  # type: ignore[arg-type]
    return original(function, tx, args, kwargs)


def has_stock_forward(module: Any) -> bool:
    """Whether `run_experts` does what the module's `forward` does."""
    forward = getattr(module.forward, "__func__", None)
    if not isinstance(forward, types.FunctionType) or forward.__globals__["__name__"] != _INTERFACE:
        return False
    interface = inspect.getclosurevars(forward).nonlocals["experts_interface"]
    callee = interface.get_interface(module.config._experts_implementation, inspect.unwrap(forward))
    return callee is run_experts or (
        _is_understood(callee, module) and _passes_trial(callee, module)
    )


def _is_understood(callee: Any, module: Any) -> bool:
    if not isinstance(callee, types.FunctionType) or not isinstance(module, torch.nn.Module):
        return False
    moe = sys.modules[_INTERFACE]
    weights = [*module.parameters()]
    if not all(type(p) is torch.nn.Parameter and p.dtype in _FLOATS for p in weights):
        return False  # they are quantised or sharded
    if callee.__name__ in ("grouped_mm_experts_forward", "batched_mm_experts_forward"):
        return _is_as_written(callee, moe, set())
    code = callee.__code__
    has_own_gate = getattr(module._apply_gate, "__func__", None) is not moe._default_apply_gate
    return (
        _LOOP_NAMES.issuperset(code.co_names)
        and all(callee.__globals__.get(name, x) is x for name, x in _LOOP_GLOBALS.items())
        and all(map(_is_axis_or_text, code.co_consts))
        and (code.co_argcount, code.co_kwonlyargcount, code.co_freevars) == (4, 0, ())
        and ("_apply_gate" in code.co_names or not (module.has_gate and has_own_gate))
        and all(len(weight) == module.num_experts for weight in weights)
    )


def _is_as_written(function: Any, moe: types.ModuleType, seen: set[str]) -> bool:
    """Whether nothing has been patched in for a function of the interface, or for its helpers."""
    code = getattr(function, "__code__", None)
    if code is None or code.co_filename != moe.__file__:
        return False
    helpers = {name for name in code.co_names if name.startswith(("_grouped", "_batched"))}
    helpers = (helpers & vars(moe).keys()) - seen
    return all(_is_as_written(vars(moe)[name], moe, seen | helpers) for name in helpers)


def _is_axis_or_text(constant: object) -> bool:
    if isinstance(constant, tuple):
        return all(map(_is_axis_or_text, constant))
    return constant is None or type(constant) is str or constant in range(-2, 3)


def _passes_trial(callee: Callable[..., Any], module: Any) -> bool:
    """Runs both functions on a small copy of the module, out of sight of the caller's modes."""
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x),
        ):
            theirs, ours = (_trial(function, module) for function in (callee, run_experts))
    except Exception:  # it needs something that the copy lacks
        return False
    tolerance = 3e-2 if torch.get_float32_matmul_precision() == "medium" else 1e-4
    return all(
        (a.shape, a.dtype) == (b.shape, b.dtype) and (a - b).norm() <= tolerance * b.norm()
        for a, b in zip(theirs, ours, strict=True)
    )


def _trial(function: Callable[..., Any], module: Any) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return values.requires_grad_()

    small = copy.copy(module)
    parameters = {}
    for name in filter(module._parameters.__contains__, _WEIGHTS):
        shape = (_WIDTH, _INNER_WIDTH) if name == "down_proj" else (_INNER_WIDTH, _WIDTH)
        outputs, inputs = shape[0] * (1 + (name == "gate_up_proj")), shape[1]
        matrix = (inputs, outputs) if module.is_transposed else (outputs, inputs)
        parameters[name] = random(_EXPERTS, *matrix)
        if module.has_bias:
            parameters[f"{name}_bias"] = random(_EXPERTS, outputs)
    children = {name: m for name, m in module._modules.items() if _is_plain_activation(m)}
    vars(small).update(_parameters=parameters, _buffers={}, _modules=children, num_experts=_EXPERTS)
    x, gates = random(len(_CHOICES), _WIDTH), random(len(_CHOICES), 2)
    y = function(small, x, torch.tensor(_CHOICES, device="cpu"), gates)
    gradients = torch.autograd.grad(y, [x, gates, *parameters.values()], random(*y.shape).detach())
    return [y.detach(), *gradients]


def _is_plain_activation(module: Any) -> bool:
    """Whether running it leaves no trace."""
    has_hooks = any(value for name, value in vars(module).items() if "hooks" in name)
    return type(module).__module__ in _ACTIVATIONS and not has_hooks and not module.state_dict()
