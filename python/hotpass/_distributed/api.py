"""`hotpass.shard`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from hotpass._budget import parse_budget
from hotpass._capture.modules import CompiledForward
from hotpass._distributed.compiled import ShardedInputs
from hotpass._distributed.model import ShardedForward, split_model
from hotpass._distributed.planning import Options
from hotpass._lowering.sharding import find_weights_with
from hotpass._options import Settings

Model = TypeVar("Model", bound=nn.Module)
_MOST_STATES = 100


@dataclass(frozen=True)
class _ShardedSettings(Settings):
    """Equals no plain settings, so a sharded model shares no graph with one that is not."""

    fitted_to: Options | None = None  # with a budget, they decide what the graph recomputes


def shard(
    model: Model,
    /,
    *,
    stage: int,
    dtype: torch.dtype | None = None,
    memory_budget: int | str | None = None,
    max_shapes: Mapping[str, Sequence[int]] | None = None,
    offload: bool = False,
    optimizer_states: float = 2,
    init: Callable[[nn.Module], object] | None = None,
) -> Model:
    """Splits a model's parameters among all ranks, and compiles it. Every rank must call this.

    The model is changed in place and returned. Its parameters become DTensors with rank 0's values,
    so make the optimizer afterwards. It gains a `no_sync()` context for gradient accumulation.

    Args:
        stage: The ZeRO stage: 1 shards the optimizer's state, 2 also gradients, 3 also weights.
        dtype: What forward and backward compute in. The shards and reduce-scatters keep theirs.
        memory_budget: The most that a rank may hold on its device: bytes, or text like "70GiB".
            Activations are recomputed until the step fits. What is left over is spent on
            communicating less and earlier.
        max_shapes: The largest shape of each input, by name, for the budget to plan for.
        offload: Keep as much of the optimizer's state on the host as does not fit the budget.
        optimizer_states: How many tensors like each parameter the optimizer keeps, for the budget
            to plan for: 2 for Adam, 1 for SGD with momentum.
        init: Is called on each module that was on the meta device, after its `reset_parameters`.
    """
    budget = parse_budget(memory_budget, max_shapes)
    _check_settings(stage, dtype, offload, optimizer_states, init)
    if offload and budget is None:
        raise ValueError("offload=True moves what does not fit, and so needs a memory_budget")
    _check_model(model)
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            "hotpass.shard needs a process group. Start the script with torchrun, and call "
            "torch.distributed.init_process_group() first."
        )

    options = Options(stage, budget.bytes if budget else None, offload, float(optimizer_states))
    find_weights_with(ShardedInputs.of)
    sharding = split_model(model, options, dtype, init)
    for module in model.modules():
        if isinstance(own := vars(module).get("forward"), CompiledForward):
            del module.forward  # the graphs that it has would not ask for their weights
            if own._override is not None:
                module.forward = own._override
    own = vars(model).get("forward")
    settings = _ShardedSettings(budget=budget, fitted_to=options if budget else None)
    model.forward = ShardedForward(sharding, CompiledForward(model, settings, own), dtype)
    vars(model)["no_sync"] = sharding.no_sync
    return model


def _check_settings(
    stage: object, dtype: object, offload: object, states: Any, init: object
) -> None:
    if type(stage) is not int or not 1 <= stage <= 3:
        raise ValueError(f"stage must be 1, 2 or 3, not {stage!r}")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating dtype such as torch.bfloat16, not {dtype!r}")
    if not isinstance(offload, bool):
        raise TypeError(f"offload must be True or False, not {offload!r}")
    if type(states) not in (int, float) or not 0 <= states <= _MOST_STATES:
        raise ValueError(f"optimizer_states must be from 0 to {_MOST_STATES}, not {states!r}")
    if init is not None and not callable(init):
        raise TypeError(f"init must be a function of a module, not {init!r}")


def _check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"hotpass.shard takes a module, not {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise TypeError("hotpass.shard takes the place of DistributedDataParallel; use only one")
    parameters = dict(model.named_parameters())
    if not parameters:
        raise ValueError("hotpass.shard takes a model with parameters, and this one has none")
    for name, parameter in parameters.items():
        if type(parameter) is not nn.Parameter or parameter.layout != torch.strided:
            raise TypeError(
                f"hotpass.shard takes plain, dense parameters that are not sharded yet, and {name} "
                f"is a {type(parameter).__name__} with layout {parameter.layout}"
            )
