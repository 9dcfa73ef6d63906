"""Compiled modules under torch's own kinds of parallelism, on Gloo."""

import functools
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from frontend import through_backend
from ranks.pool import long, pool  # noqa: F401
from ranks.training import (
    STEPS,
    WIDTH,
    Layer,
    Net,
    assert_trains_like_one_process,
    batch,
    counting_graphs,
    seeded,
    train,
)
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import hotpass

# ruff: noqa: F811


def replicate(net, **settings):
    return DistributedDataParallel(net, bucket_cap_mb=0.05, **settings)  # about one for each layer


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def by_block(net, *, reshard=True):
    for layer in net.layers:
        fully_shard(layer, mesh=mesh(), reshard_after_forward=reshard)
    return fully_shard(net, mesh=mesh())


def compile_layers(net):
    for layer in net.layers:
        hotpass.compile(layer)
    return net


WRAPPINGS = {
    "DDP outside": lambda net: replicate(hotpass.compile(net)),
    "DDP inside": lambda net: hotpass.compile(replicate(net)),
    "DDP inside, by backend": lambda net: through_backend(replicate(net)),
    "FSDP2 outside": lambda net: by_block(compile_layers(net)),
    "FSDP2 outside, not resharding": lambda net: by_block(compile_layers(net), reshard=False),
    "FSDP2 inside": lambda net: hotpass.compile(by_block(net)),
}
WRAPPING_NAMES = [
    pytest.param(name, marks=[long] * (name in ("DDP inside", "FSDP2 inside")))
    for name in WRAPPINGS
]


def trains_when_wrapped(name):
    torch._dynamo.reset()
    with counting_graphs() as graphs:
        assert_trains_like_one_process(WRAPPINGS[name], parts=2)
    assert len(graphs) == 1 if "DDP" in name else graphs


@pytest.mark.parametrize("name", WRAPPING_NAMES)
def test_two_ranks_with_different_lengths_match_one_process(pool, name):
    pool.run(2, trains_when_wrapped, name)


def trains_under_fsdp1():
    torch._dynamo.reset()
    net = FullyShardedDataParallel(
        compile_layers(seeded(Net).requires_grad_()),
        auto_wrap_policy=ModuleWrapPolicy([Layer]),
        device_id=torch.device("cpu"),
        use_orig_params=True,
    )
    with counting_graphs() as graphs:
        train(net, parts=2)
    expected = train(seeded(Net).requires_grad_(), alone=dist.get_world_size(), parts=2)
    with FullyShardedDataParallel.summon_full_params(net):
        torch.testing.assert_close(list(net.parameters()), expected)
    assert graphs


def test_fsdp1_matches_one_process(pool):
    pool.run(2, trains_under_fsdp1)


EVENTS = []


@torch.library.custom_op("distributed_test::note", mutates_args=())
def note(x: torch.Tensor, event: str) -> torch.Tensor:
    EVENTS.append(event)
    return x.clone()


note.register_fake(lambda x, event: torch.empty_like(x))
note.register_autograd(lambda ctx, gradient: (note(gradient, "backward ends"), None))


class Noting(Net):
    def __init__(self, *, returns_views=False):
        super().__init__()
        self.embedding.register_forward_hook(lambda module, args, x: note(x, "forward"))
        self.returns_views = returns_views

    def forward(self, ids):
        x = self.hidden_states(ids)
        x = self.norm(x) * 2
        return (
            (x[0], x[1]) if self.returns_views else (x,)
        )  # such views need AOTAutograd's wrappers


def first_squared(net, ids, rank):
    return net(ids)[0].square().mean()


def overlaps(returns_views):
    def note_bucket(group, bucket):
        EVENTS.append("all-reduce")
        return allreduce_hook(group, bucket)

    def wrap(net):
        net = replicate(hotpass.compile(net))
        net.register_comm_hook(None, note_bucket)
        return net

    make = functools.partial(Noting, returns_views=returns_views)
    net = assert_trains_like_one_process(wrap, make, loss=first_squared, steps=range(3))
    EVENTS.clear()
    first_squared(net, batch(0, 0, 0), 0).backward()
    assert EVENTS[: EVENTS.index("backward ends")].count("all-reduce") >= 2, EVENTS


@pytest.mark.parametrize("returns_views", [False, pytest.param(True, marks=long)])
def test_ddp_communicates_before_backward_has_ended(pool, returns_views):
    pool.run(2, overlaps, returns_views)


def differentiates_through_bucket_nodes():
    def derivatives(net):
        x = torch.ones(3, WIDTH, dtype=torch.float64, requires_grad=True)
        weight, loss = net.module[-1].up.weight, net(x).square().sum()
        (of_weight,) = torch.autograd.grad(loss, weight, retain_graph=True)
        (of_input,) = torch.autograd.grad(loss, x, create_graph=True)
        (loss + of_input.square().sum()).backward()
        return of_weight, of_input, x.grad, [p.grad for p in net.parameters()]

    def make():
        return nn.Sequential(Layer(), Layer(), Layer()).double()

    expected = derivatives(replicate(seeded(make)))
    torch.testing.assert_close(derivatives(replicate(hotpass.compile(seeded(make)))), expected)


def test_partial_repeated_and_second_derivatives_under_ddp(pool):
    pool.run(2, differentiates_through_bucket_nodes)


class TwoHeads(Net):
    def __init__(self):
        super().__init__(layers=2, spare=True)
        self.other = Layer().double()

    def forward(self, ids):
        x = self.norm(self.hidden_states(ids))
        return x.square().mean(), self.other(x).square().mean()


def leaves_parameters_unused():
    assert_trains_like_one_process(
        lambda net: replicate(hotpass.compile(net), find_unused_parameters=True),
        TwoHeads,
        loss=lambda net, ids, rank: net(ids)[rank % 2],
    )


def test_ddp_finds_parameters_that_one_rank_or_every_rank_leaves_unused(pool):
    pool.run(2, leaves_parameters_unused)


def restarts_from_the_cache():
    for wrap in (replicate, by_block):
        prepare = hotpass.compile if wrap is replicate else compile_layers
        torch._dynamo.reset()
        wrap(prepare(Net()))(batch(0, 0, 0)).backward()
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        with counting_graphs() as graphs:
            wrap(prepare(Net()))(batch(0, 0, 0)).backward()
        assert len(graphs) == 1
        assert not torch._dynamo.utils.counters["aot_autograd"]["total"]


@long
def test_a_restart_traces_one_graph_and_skips_aot_autograd(pool):
    pool.run(2, restarts_from_the_cache)


def splits_tensors(checkpoints=False):
    def same_data(net, ids, rank):
        return net(batch(ids.shape[1] - 3 * rank, 0, 0))

    make = functools.partial(Net, hidden=96, layers=1, checkpoints=checkpoints)
    net = seeded(make)
    for layer in net.layers:
        parallelize_module(layer, mesh(), {"up": ColwiseParallel(), "down": RowwiseParallel()})
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01, weight_decay=0.1, foreach=False)
    found = train(hotpass.compile(net, fullgraph=True), loss=same_data, optimizer=optimizer)
    torch.testing.assert_close(found, train(seeded(make), alone=1, loss=same_data))


def falls_back_alone():
    """The other rank's compiled code must call the collectives that this one's eager code does."""
    torch._dynamo.reset()
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if dist.get_rank() == 1:
            patch.setenv("HOTPASS_STRICT", "0")
            patch.setattr("hotpass._runtime.executable.Executable.prepare", lambda self: 1 / 0)
        splits_tensors(checkpoints=True)
    return any(issubclass(warning.category, hotpass.FallbackWarning) for warning in caught)


def test_a_tensor_parallel_rank_falls_back_alone(pool):
    assert pool.run(2, falls_back_alone) == [False, True]


def calls_collectives():
    """Each rank has some rows of a weight, and all share a statistic of their batches."""
    rank, ranks = dist.get_rank(), dist.get_world_size()

    def rows(step, rank):
        return batch(step, 0, rank).T.double() / 100

    def loss(x, total, weight):
        return ((x + total.detach()) @ weight.T).tanh().square().mean()

    @hotpass.compile(fullgraph=True)
    def on_a_rank(x, part):
        total = collectives.all_reduce(x.mean(0), "sum", dist.group.WORLD)
        return loss(
            x, total, collectives.all_gather_tensor_autograd(part.sin(), 0, dist.group.WORLD)
        )

    weight = nn.Parameter(torch.randn(6, 2, dtype=torch.float64) / 4)
    part = nn.Parameter(weight.detach().chunk(ranks)[rank].clone())
    optimizer = torch.optim.SGD([weight, part], lr=0.1)
    for step in range(STEPS):
        batches = [rows(step, other) for other in range(ranks)]
        total = sum(x.mean(0) for x in batches)
        sum(loss(x, total, weight.sin()) for x in batches).backward()
        on_a_rank(batches[rank], part).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(part, weight.chunk(ranks)[rank])


@pytest.mark.parametrize("scenario", [splits_tensors, calls_collectives])
def test_collectives_inside_a_graph(pool, scenario):
    pool.run(2, scenario)


@pytest.mark.parametrize("name", WRAPPING_NAMES)
def test_three_ranks_match_one_process(pool, name):
    pool.run(3, trains_when_wrapped, name)


@pytest.mark.parametrize("scenario", [leaves_parameters_unused, splits_tensors, calls_collectives])
def test_three_ranks_in_the_other_modes(pool, scenario):
    pool.run(3, scenario)
