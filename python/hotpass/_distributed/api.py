"""`hotpass.shard`."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_module_registration_hook

from hotpass._budget import parse_budget
from hotpass._compat import patches
from hotpass._compat.table import SHARDING
from hotpass._distributed.compiled import ShardedInputs
from hotpass._distributed.mesh import Mesh
from hotpass._distributed.model import shard_model, shardings_in
from hotpass._distributed.optimizers import follow_optimizers
from hotpass._distributed.planning import Options
from hotpass._distributed.sharding import Sharding, live_shardings
from hotpass._lowering.sharding import find_weights_with
from hotpass._options import Settings
from hotpass._support.ranks import has_process_group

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
    mesh: DeviceMesh | None = None,
    expert_axis: str | None = None,
    dtype: torch.dtype | None = None,
    float8: bool = False,
    memory_budget: int | str | None = None,
    max_shapes: Mapping[str, Sequence[int]] | None = None,
    offload: bool = False,
    optimizer_states: float = 2,
    init: Callable[[nn.Module], object] | None = None,
) -> Model:
    """Splits a model's parameters among the ranks, and compiles it. Every rank must call this.

    The model is changed in place and returned. Its parameters become DTensors with rank 0's values,
    so make the optimizer afterwards. It gains a `no_sync()` context for gradient accumulation.

    Args:
        stage: The ZeRO stage: 1 shards the optimizer's state, 2 also gradients, 3 also weights.
        mesh: The ranks to use, if not all as one group. With two axes, the model is replicated over
            the first and sharded over the second. The axes of tensor parallelism do not count.
        expert_axis: The name of a further axis of `mesh`, over which experts are split.
        dtype: What forward and backward compute in. The shards and reduce-scatters keep theirs.
        float8: Run the GEMMs that gain by it in FP8, as for `hotpass.compile`.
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
    if mesh is not None and not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, not {type(mesh).__name__}")
    _check_model(model, has_mesh=mesh is not None)
    options = Options(stage, budget.bytes if budget else None, offload, float(optimizer_states))
    settings = _ShardedSettings(budget=budget, float8=float8, fitted_to=options if budget else None)
    _join_process_group()
    _install()

    ranks = Mesh(_device_for(model, mesh), mesh, model.parameters(), expert_axis)
    shard_model(model, Sharding(ranks, options, dtype), settings, init)
    follow_optimizers()
    return model


@functools.cache
def _install() -> None:
    patches.install(SHARDING)
    find_weights_with(ShardedInputs.of)
    register_module_module_registration_hook(_refuse_ddp)


def _refuse_ddp(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, nn.parallel.DistributedDataParallel) and shardings_in(child):
        trained = {id(parameter) for parameter in parent._module_parameters}
        if any(trained & sharding.weights_by_shard().keys() for sharding in shardings_in(child)):
            raise TypeError(
                "This model is from hotpass.shard, which averages its gradients already. Use it as "
                "it is, without DistributedDataParallel. To replicate it over nodes, pass a mesh= "
                "with two axes. In Lightning, use hotpass.lightning.ShardStrategy."
            )


def _join_process_group() -> None:
    """A trainer would make it only later."""
    if has_process_group():
        return
    if not (dist.is_available() and {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()):
        raise RuntimeError(
            "hotpass.shard needs a process group. Start the script with torchrun, or call "
            "torch.distributed.init_process_group() first."
        )
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")


def _device_for(model: nn.Module, mesh: DeviceMesh | None) -> torch.device:
    gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    if len(gpus) > 1:
        found = ", ".join(sorted(map(str, gpus)))
        raise ValueError(f"hotpass.shard takes a model on one device, and this one is on {found}")
    if gpus:
        return gpus.pop()
    wants_gpu = dist.get_backend() != "gloo" if mesh is None else mesh.device_type == "cuda"
    if wants_gpu and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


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


def _check_model(model: Any, *, has_mesh: bool) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"hotpass.shard takes a module, not {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise TypeError("hotpass.shard takes the place of DistributedDataParallel; use only one")
    parameters = dict(model.named_parameters())
    if not parameters:
        raise ValueError("hotpass.shard takes a model with parameters, and this one has none")
    shards = {key for sharding in live_shardings() for key in sharding.weights_by_shard()}
    for name, parameter in parameters.items():
        if type(parameter) is DTensor and id(parameter) not in shards:
            if not has_mesh:
                raise TypeError(
                    f"{name} is a DTensor. To combine hotpass.shard with tensor parallelism, pass "
                    "mesh=, with an axis to shard over."
                )
        elif type(parameter) is not nn.Parameter or parameter.layout != torch.strided:
            raise TypeError(
                f"hotpass.shard takes plain, dense parameters that are not sharded yet, and {name} "
                f"is a {type(parameter).__name__} with layout {parameter.layout}"
            )
