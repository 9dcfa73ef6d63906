"""`hotpass.shard` with replicas, tensor and expert parallelism, and the model's own collectives."""

import functools
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from ranks.pool import long, pool  # noqa: F401
from ranks.training import (
    VOCABULARY,
    WIDTH,
    Layer,
    Net,
    batch,
    counting_graphs,
    seeded,
    train,
    whole,
)
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import hotpass
import hotpass.moe

# ruff: noqa: F811


def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def recompiling_on_the_last(count):
    """A batch of one is compiled apart."""

    def loss(net, ids, rank):
        return net(ids[:1] if rank == count - 1 and ids.shape[1] % 2 else ids)

    return loss


def matches_one_process(wrap, make, data_ranks, data_rank, *, loss=None, **settings):
    """Gives the model and how many graphs this rank has compiled."""
    loss = loss or recompiling_on_the_last(data_ranks)
    settings = {"loss": loss, "parts": 2, "clip": 0.01, **settings}
    expected = train(seeded(make), alone=data_ranks, **settings)
    torch._dynamo.reset()
    net = wrap(seeded(make))
    with counting_graphs() as graphs:
        torch.testing.assert_close(train(net, rank=data_rank, **settings), expected)
    return net, len(graphs)


def replicates(stage):
    wrap = functools.partial(hotpass.shard, stage=stage, mesh=mesh_of(nodes=2, gpus=2))
    net, graphs = matches_one_process(wrap, functools.partial(Net, layers=3), 4, dist.get_rank())
    assert net.embedding.weight.placements == (Replicate(), Shard(0))
    return graphs


@long
@pytest.mark.parametrize("stage", [1, 3])
def test_two_replicas_of_two_shards(pool, stage):
    assert pool.run(4, replicates, stage) == [1, 1, 1, 2]


class Wide(Net):
    """Its width divides, so that a weight that is split by rows can be sharded by columns."""

    def __init__(self, *, checkpoints=False):
        super().__init__(layers=0, checkpoints=checkpoints)
        self.layers.extend(Layer(94).double() for _ in range(2))
        self.widen = nn.Sequential(nn.Linear(WIDTH, 6), nn.Linear(6, 8), nn.Linear(8, WIDTH))
        self.double()

    def hidden_states(self, ids):
        return self.widen(super().hidden_states(ids))


def split_tensors(net, mesh):
    for layer in net.layers:
        parallelize_module(layer, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return parallelize_module(net.widen, mesh, {"1": ColwiseParallel(), "2": RowwiseParallel()})


def shards_split_tensors(stage):
    mesh = mesh_of(data=dist.get_world_size() // 2, tensor=2)

    def wrap(net):
        split_tensors(net, mesh["tensor"])
        return hotpass.shard(net, stage=stage, mesh=mesh["data"] if stage == 3 else mesh)

    net, graphs = matches_one_process(wrap, Wide, mesh.size(0), mesh.get_local_rank("data"))
    assert net.widen[1].weight.placements == (Shard(1), Shard(0))
    assert net.widen[2].weight.placements == (Shard(0), Shard(1))
    return graphs


@long
@pytest.mark.parametrize("stage", [1, 3])
def test_two_shards_of_two_tensor_parallel_parts(pool, stage):
    assert pool.run(4, shards_split_tensors, stage) == [1, 1, 2, 2]


def falls_back_with_its_peer():
    mesh = mesh_of(data=2, tensor=2)

    def wrap(net):
        split_tensors(net, mesh["tensor"])
        return hotpass.shard(net, stage=3, mesh=mesh)

    def loss(net, ids, rank):
        with torch.compiler.set_stance("force_eager" if dist.get_rank() == 3 else "default"):
            return net(ids)

    make = functools.partial(Wide, checkpoints=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        matches_one_process(wrap, make, 2, mesh.get_local_rank("data"), loss=loss, steps=range(2))
    return any(issubclass(warning.category, hotpass.FallbackWarning) for warning in caught)


@long
def test_a_tensor_parallel_group_runs_eagerly_together(pool):
    assert pool.run(4, falls_back_with_its_peer) == [False, False, True, False]


def splits_the_sequence():
    """The gradient of the norm's weight is a partial sum on each rank."""
    mesh, x = mesh_of(data=1, tensor=2), torch.randn(2, 4, 6)

    def make():
        return nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Linear(6, 4))

    plain, net = seeded(make), seeded(make)
    plan = {
        "0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "1": SequenceParallel(),
        "2": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    hotpass.shard(parallelize_module(net, mesh["tensor"], plan), stage=3, mesh=mesh)
    for model in (plain, net):
        model(x).square().sum().backward()
    found, expected = ([whole(p.grad) for p in model.parameters()] for model in (net, plain))
    torch.testing.assert_close(found, expected)


def test_sequence_parallelism_sums_the_gradients_of_norms(pool):
    pool.run(2, splits_the_sequence)


class Mixture(nn.Module):
    def __init__(self, layers=2):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 8)
        self.layers = nn.ModuleList(Routed() for _ in range(layers))
        self.head = nn.Linear(8, VOCABULARY)
        self.double()

    def forward(self, ids):
        x = self.embedding(ids)
        for layer in self.layers:
            x = layer(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), ids.roll(1, 1).flatten())


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(8, 6)
        self.experts = hotpass.moe.GLUMLP(8, 6, num_experts=6, top_k=2, bias=True)
        for parameter in self.experts.parameters():
            nn.init.normal_(parameter, std=0.3)

    def forward(self, x):
        gates, ids = self.router(x).softmax(-1).topk(2)
        return x + self.experts(x, gates, ids)


def splits_experts(stage):
    count = dist.get_world_size()
    mesh = mesh_of(shards=count // 2, experts=2)
    wrap = functools.partial(hotpass.shard, stage=stage, mesh=mesh, expert_axis="experts")
    net, graphs = matches_one_process(wrap, Mixture, count, dist.get_rank())
    assert net.layers[0].experts.experts.weight.placements == (Shard(1), Shard(0))
    assert "hotpass_c10d.all_to_all" in hotpass.explain(net).to_json()
    return graphs


@long
@pytest.mark.parametrize("stage", [1, 3])
def test_two_shards_of_two_groups_of_experts(pool, stage):
    assert pool.run(4, splits_experts, stage) == [1, 1, 1, 2]


class Qwen(nn.Module):
    def __init__(self):
        import transformers

        super().__init__()
        sizes = {"hidden_size": 8, "head_dim": 4, "moe_intermediate_size": 4, "num_experts": 4}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts_per_tok": 2}
        config = transformers.Qwen3MoeConfig(
            vocab_size=VOCABULARY, num_hidden_layers=1, initializer_range=0.3, **sizes, **heads
        )
        config._experts_implementation = "eager"
        self.model = transformers.Qwen3MoeForCausalLM(config)

    def forward(self, ids):
        return self.model(ids, labels=ids, use_cache=False).loss


def splits_the_experts_of_transformers():
    def descend(net):
        return torch.optim.SGD(net.parameters(), lr=0.1)

    plain, net = seeded(Qwen), seeded(Qwen)
    expected = train(plain, alone=2, steps=range(3), optimizer=descend(plain))
    hotpass.shard(net, stage=3, mesh=mesh_of(experts=2), expert_axis="experts")
    with counting_graphs() as graphs:
        torch.testing.assert_close(train(net, steps=range(3), optimizer=descend(net)), expected)
    assert len(graphs) == 1


@long
def test_the_experts_of_transformers_are_split(pool):
    pool.run(2, splits_the_experts_of_transformers)


def leaves_a_rank_without_tokens():
    def make():
        net = Mixture(layers=1)
        net.layers[0].router.bias.data[:2] += 100
        return net

    settings = {"stage": 2, "mesh": mesh_of(experts=2), "expert_axis": "experts"}
    wrap = functools.partial(hotpass.shard, **settings)
    matches_one_process(wrap, make, 2, dist.get_rank(), loss=lambda n, ids, _: n(ids), steps=[0])


def test_experts_that_get_no_token(pool):
    pool.run(2, leaves_a_rank_without_tokens)


class _Meet(torch.autograd.Function):
    """Has a collective in each direction, and changes nothing."""

    @staticmethod
    def forward(ctx, x):
        return x * _one(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * _one(gradient)


def _one(x):
    ones = x.flatten()[:1] * 0 + 1
    return collectives.wait_tensor(collectives.all_reduce(ones, "max", dist.group.WORLD))


@torch.library.custom_op("shard_mesh::meet", mutates_args=())
def _meet_inside(x: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(one := torch.ones(1), dist.ReduceOp.MAX)
    return x * one


_meet_inside.register_fake(torch.empty_like)
_meet_inside.register_autograd(lambda ctx, gradient: _meet_inside(gradient))


class Meeting(Net):
    """Eager code needs a layer's weights before its collective, and compiled code after it."""

    def __init__(self, is_hidden):
        super().__init__(layers=3)
        meet = _meet_inside if is_hidden else lambda x: _Meet.apply(x)
        for layer in self.layers:
            layer.norm.register_forward_pre_hook(lambda module, args: meet(args[0]))


def has_collectives_of_its_own(is_hidden):
    make = functools.partial(Meeting, is_hidden)

    def loss(net, ids, rank):
        with torch.compiler.set_stance("force_eager" if dist.get_rank() == 1 else "default"):
            return net(ids)

    settings = {"stage": 3, "max_shapes": {"ids": (2, 20)}}
    with pytest.raises(hotpass.BudgetError) as refusal:
        loss(hotpass.shard(make(), memory_budget=1, **settings), batch(0, 0, 0), 0)
    # The least budget has no room to start an all-gather early.
    wrap = functools.partial(hotpass.shard, memory_budget=refusal.value.least, **settings)
    matches_one_process(wrap, make, 2, dist.get_rank(), loss=loss, steps=range(2))


@pytest.mark.parametrize("is_hidden", [False, True], ids=["plain", "in a custom operator"])
def test_the_models_own_collectives_do_not_deadlock_with_the_schedule(pool, is_hidden):
    pool.run(2, has_collectives_of_its_own, is_hidden)


def refuses_bad_meshes():
    for error, message, settings in [
        (TypeError, "DeviceMesh", {"mesh": (2,)}),
        (ValueError, "axis to shard over", {"mesh": mesh_of(a=1, b=1, c=2)}),
        (ValueError, "expert_axis must be one of", {"mesh": mesh_of(a=2), "expert_axis": "b"}),
        (ValueError, "no known experts", {"mesh": mesh_of(a=2), "expert_axis": "a"}),
    ]:
        with pytest.raises(error, match=message):
            hotpass.shard(Net(), stage=3, **settings)
    net = Wide()
    split_tensors(net, mesh_of(tensor=2))
    with pytest.raises(TypeError, match="pass mesh="):
        hotpass.shard(net, stage=3)


def test_a_bad_mesh_is_refused(pool):
    pool.run(2, refuses_bad_meshes)
