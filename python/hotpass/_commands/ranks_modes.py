"""The small transformer of `hotpass ranks`, and each way in which that distributes it."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import hotpass
from hotpass.moe import GLUMLP

VOCABULARY, HEADS, EXPERTS = 2048, 8, 8


class Block(nn.Module):
    def __init__(self, width: int, has_experts: bool) -> None:
        super().__init__()
        self.head_width, self.has_experts = width // HEADS, has_experts
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        if has_experts:
            self.router, self.experts = nn.Linear(width, EXPERTS), GLUMLP(width, width, EXPERTS, 2)
        else:
            self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, 3, self.head_width))
        query, key, value = heads.permute(3, 0, 2, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        y = self.mlp_norm(x)
        if self.has_experts:
            return x + self.experts(y, *self.router(y).softmax(-1).topk(2))  # type: ignore[no-any-return]
        return x + self.down(F.gelu(self.up(y)))  # type: ignore[no-any-return]


class Transformer(nn.Module):
    def __init__(self, layers: int, width: int, has_experts: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width, has_experts) for _ in range(layers))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, VOCABULARY)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x)
        logits = self.head(self.norm(x)).float()
        return F.cross_entropy(logits.flatten(0, 1), ids.roll(-1, 1).flatten())


class Mode(NamedTuple):
    distribute: Callable[[Any], nn.Module]
    sharing_data: int = 1  # how many neighbouring ranks get the same batches
    has_experts: bool = False
    tolerance: float = 2e-3  # of the weights' change, relative to its size


def make_mode(name: str, device: torch.device, example: Tensor, states: int) -> Mode:
    """`example` is the largest batch, and the optimizer keeps `states` tensors for each weight."""
    count = dist.get_world_size()
    inner = (
        math.gcd(count // 2 or 1, HEADS) if count > 2 else count
    )  # leaves two for the outer axis
    shard = functools.partial(hotpass.shard, stage=3, optimizer_states=states)

    def mesh() -> DeviceMesh:
        names = ("outer", "inner")
        return init_device_mesh(device.type, (count // inner, inner), mesh_dim_names=names)

    def under_fsdp1(model: Any) -> nn.Module:
        policy = ModuleWrapPolicy([Block])
        return fsdp.FullyShardedDataParallel(
            _compile_blocks(model), auto_wrap_policy=policy, device_id=device, use_orig_params=True
        )

    def under_fsdp2(model: Any, over: DeviceMesh) -> nn.Module:
        for part in (*_compile_blocks(model).blocks, model):
            fsdp.fully_shard(part, mesh=over)
        return model  # type: ignore[no-any-return]

    def with_tensor_parallelism(model: Any, *, by_hotpass: bool) -> nn.Module:
        both = mesh()
        for block in model.blocks:
            plan = {"qkv": ColwiseParallel(), "out": RowwiseParallel()}
            plan |= {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, both["inner"], plan)
        return shard(model, mesh=both) if by_hotpass else under_fsdp2(model, both["outer"])  # type: ignore[no-any-return]

    def under_ddp(model: Any) -> nn.Module:
        wrapped = nn.parallel.DistributedDataParallel(hotpass.compile(model))
        if dist.get_backend() == "fake":  # in torch 2.11 its all-reduce gives DDP no result
            wrapped.register_comm_hook(None, noop_hook)
        return wrapped

    def offloading(model: Any) -> nn.Module:
        settings: Any = {"offload": True, "max_shapes": {"ids": example.shape}}
        with torch.device("meta"):
            twin = Transformer(len(model.blocks), model.embedding.embedding_dim, False)
        try:
            shard(twin, memory_budget=1, **settings)(example)
        except hotpass.BudgetError as refusal:
            least = refusal.least
        return shard(model, memory_budget=least, **settings)  # type: ignore[no-any-return]

    return {
        "ddp": Mode(under_ddp),
        "fsdp1": Mode(under_fsdp1),
        "fsdp2": Mode(lambda model: under_fsdp2(model, init_device_mesh(device.type, (count,)))),
        "tensor": Mode(functools.partial(with_tensor_parallelism, by_hotpass=False), inner),
        **{f"zero-{n}": Mode(functools.partial(shard, stage=n)) for n in (1, 2, 3)},
        "bfloat16": Mode(functools.partial(shard, dtype=torch.bfloat16), tolerance=0.1),
        "offload": Mode(offloading),
        "replicas": Mode(lambda model: shard(model, mesh=mesh())),
        "zero-tensor": Mode(functools.partial(with_tensor_parallelism, by_hotpass=True), inner),
        # Rounding may send a token whose scores are tied to another expert.
        "experts": Mode(
            lambda model: shard(model, mesh=mesh(), expert_axis="inner"), 1, True, 2e-2
        ),
    }[name]


def _compile_blocks(model: Any) -> Any:
    for block in model.blocks:
        hotpass.compile(block)
    return model
