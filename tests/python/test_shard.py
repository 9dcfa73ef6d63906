"""`hotpass.shard`, on Gloo."""

import contextlib
import copy
import functools
import json
import os
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from frontend import through_backend
from ranks.pool import TIMEOUT, long, pool  # noqa: F401
from ranks.training import (
    STEPS,
    WIDTH,
    Layer,
    Net,
    adam,
    assert_trains_like_one_process,
    batch,
    counting_graphs,
    seeded,
    train,
    whole,
)
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import hotpass

# ruff: noqa: F811

STAGES = [1, 2, 3]
LARGEST = {"ids": (2, 600)}


def sharding(**settings):
    return functools.partial(hotpass.shard, **settings)


def executor_of(net):
    return net.forward.sharding.executor


def count(net, kind, direction):
    return [entry[0] for entry in getattr(executor_of(net).schedule, direction)].count(kind)


@contextlib.contextmanager
def no_repeats():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "hotpass.shard needs")
        yield


@contextlib.contextmanager
def counting(name):
    """Gives a list that gets an entry for each call of a collective."""
    calls, original = [], getattr(dist, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, name, lambda *a, **k: calls.append(name) or original(*a, **k))
        yield calls


def least_budget(make=Net, **settings):
    net = hotpass.shard(seeded(make), memory_budget=1, max_shapes=LARGEST, **settings)
    with pytest.raises(hotpass.BudgetError, match="The least that would do") as refusal:
        net(batch(0, 0, dist.get_rank()))
    return refusal.value.least


def trains(stage):
    make = functools.partial(Net, spare=True)
    with no_repeats():
        net = assert_trains_like_one_process(sharding(stage=stage), make, parts=2, clip=0.01)
    assert all(isinstance(parameter, DTensor) for parameter in net.parameters())
    assert count(net, "reduce", "backward") > 3

    buckets = count(net, "gather", "forward")
    with counting("all_to_all_single") as reductions, counting("all_gather_into_tensor") as gathers:
        train(net, steps=[0], parts=3, loss=lambda net, ids, rank: net(ids))
    assert len(reductions) == count(net, "reduce", "backward") * (1 if stage == 1 else 3)
    assert stage == 3 or len(gathers) == buckets


def on_rank_one_in_eager(net, ids, rank):
    with torch.compiler.set_stance("force_eager" if dist.get_rank() == 1 else "default"):
        return net(ids)


def one_rank_runs_eagerly(stage):
    with no_repeats():
        assert_trains_like_one_process(sharding(stage=stage), loss=on_rank_one_in_eager)


@pytest.mark.parametrize("stage", STAGES)
def test_two_ranks_match_one_process(pool, stage):
    pool.run(2, trains, stage)


@pytest.mark.parametrize("stage", STAGES)
def test_one_rank_runs_eagerly_alone(pool, stage):
    pool.run(2, one_rank_runs_eagerly, stage)


def recompiles_alone():
    def loss(net, ids, rank):  # a batch of one is compiled apart
        return net(ids[:1] if rank == 1 and ids.shape[1] % 2 else ids)

    with no_repeats(), counting_graphs() as graphs:
        assert_trains_like_one_process(
            sharding(stage=3), functools.partial(Net, layers=3), loss=loss
        )
    return len(graphs)


@long
def test_one_rank_recompiles_alone(pool):
    assert pool.run(2, recompiles_alone) == [1, 2]


def checkpoints_activations():
    make = functools.partial(Net, checkpoints=True)
    with no_repeats():
        assert_trains_like_one_process(sharding(stage=3), make, loss=on_rank_one_in_eager)


class Broken(Net):
    """Has graph breaks in its layers and before its tied head."""

    def __init__(self):
        super().__init__(layers=3)
        for layer in self.layers:
            layer.up.register_forward_hook(self.interrupt)

    @staticmethod
    def interrupt(*unused):
        torch._dynamo.graph_break()


def breaks_the_graph():
    with no_repeats():
        assert_trains_like_one_process(sharding(stage=3), Broken)
    net = hotpass.shard(Broken(), stage=3, memory_budget="1GiB")
    with pytest.warns(hotpass.BudgetWarning, match="as one graph"):
        net(batch(0, 0, 0))


class Wayward(Net):
    """Its ranks call the layers in different orders, and one of them not at all."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.5, dtype=torch.float64))

    def forward(self, ids, rank):
        x = self.embedding(ids) * self.scale
        for number in [[0, 1, 2, 3], [2, 0, 2, 1]][rank]:
            x = checkpoint(self.layers[number], x, use_reentrant=number == 2)
        return (x @ self.layers[0].up.weight.T).square().mean()


def leaves_the_schedule():
    def twice(net, ids, rank):
        return net(ids) * net(ids.flip(1))

    def nested(net, ids, rank):
        return checkpoint(net, ids, use_reentrant=False)

    warnings.filterwarnings("ignore", "hotpass.shard needs")
    for stage in (2, 3):
        settings = {"wrap": sharding(stage=stage), "steps": range(3)}
        assert_trains_like_one_process(loss=twice, **settings)
        assert_trains_like_one_process(loss=nested, **settings)
        with torch.compiler.set_stance("force_eager"):
            assert_trains_like_one_process(loss=nested, **settings)
            assert_trains_like_one_process(make=Wayward, loss=Wayward.__call__, **settings)


def survives_interruptions():
    def loss(net, ids, rank):
        with torch.no_grad():
            net(ids)
        with pytest.raises(IndexError):
            net(ids + 1000)
        value = net(ids)
        if hasattr(net, "no_sync"):
            value.grad_fn.register_hook(lambda *unused: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                value.backward()
            net.zero_grad()
        return net(ids)

    assert_trains_like_one_process(sharding(stage=3), loss=loss, steps=range(3))

    net, plain = hotpass.shard(seeded(Net), stage=3), seeded(Net)
    for model in (net, plain):
        value = model(batch(0, 0, 0))
        value.backward(retain_graph=True)
        value.backward()
    torch.testing.assert_close(gradients(net), gradients(plain))


class Odd(nn.Module):
    """Has an empty and an integer parameter, and returns a weight and views that need wrappers."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Layer(), Layer()).double()
        self.empty = nn.Parameter(torch.ones(0, 3, dtype=torch.float64))
        self.order = nn.Parameter(torch.randperm(WIDTH), requires_grad=False)

    def forward(self, x):
        torch.ops.aten._print("")  # an effect, whose token comes before the other inputs
        y = self.layers(x[:, self.order]) * 2 + self.empty.sum()
        return y[0], y[1], self.layers[0].up.weight


def has_odd_inputs_and_outputs():
    net, plain, found = hotpass.shard(seeded(Odd), stage=3, memory_budget="1GiB"), seeded(Odd), []
    for model in (net, plain):
        x = torch.arange(3.0 * WIDTH, dtype=torch.float64).view(3, -1).sin().requires_grad_()
        (alone,) = torch.autograd.grad(model(x)[0].sum(), x)
        assert all(p.grad is None for p in model.parameters())
        outputs = model(x)
        sum(output.square().sum() for output in outputs).backward()
        found.append((alone, outputs, x.grad, gradients(model)))
    torch.testing.assert_close(*found)


def is_called_from_compiled_code():
    def loss(net, ids, rank):
        return net(ids) * 2

    def wrap(net):
        hotpass.compile(net.layers[0])
        return hotpass.shard(hotpass.compile(net), stage=3)

    assert_trains_like_one_process(wrap, loss=hotpass.compile(loss), steps=range(2))


def gradients(net):
    return [whole(p.grad) for p in net.parameters() if p.requires_grad]


def follows_changes_to_the_shards():
    ids = batch(0, 0, 0)
    for stage in (1, 3):
        net, plain = hotpass.shard(seeded(Net), stage=stage), seeded(Net)
        for model in (net, plain):
            model(ids).backward()
            model.zero_grad()
            model.layers[1].up.weight.data.mul_(2)
            model.load_state_dict({k: v * 0.5 for k, v in model.state_dict().items()}, assign=True)
            model.norm.bias.requires_grad_()
            model.embedding.requires_grad_(False)
            model(ids).backward()
        torch.testing.assert_close(gradients(net), gradients(plain))
        assert net.embedding.weight.grad is None


@pytest.mark.parametrize(
    "scenario",
    [
        checkpoints_activations,
        pytest.param(breaks_the_graph, marks=long),
        pytest.param(leaves_the_schedule, marks=long),
        pytest.param(survives_interruptions, marks=long),
        pytest.param(follows_changes_to_the_shards, marks=long),
        has_odd_inputs_and_outputs,
        pytest.param(is_called_from_compiled_code, marks=long),
    ],
)
def test_irregular_steps_match_one_process(pool, scenario):
    pool.run(2, scenario)


def computes_in_bfloat16():
    def make():
        return Net(layers=3).float()

    def descend(model):  # its rate is a power of two, so shards round as the whole does
        return torch.optim.SGD(model.parameters(), lr=2**-3)

    master, ranks = seeded(make), range(dist.get_world_size())
    narrow, optimizer = hotpass.compile(seeded(make).bfloat16()), descend(master)
    trained = [p for p in master.parameters() if p.requires_grad]
    for step in range(STEPS):
        narrow.load_state_dict(master.state_dict())
        each = []
        for rank in ranks:
            narrow.zero_grad()
            narrow(batch(step, 0, rank)).backward()
            each.append(gradients(narrow))
        for parameter, *parts in zip(trained, *each, strict=True):
            parameter.grad = torch.stack(parts).float().sum(0).div_(len(ranks))
        optimizer.step()

    net = hotpass.shard(seeded(make), stage=3, dtype=torch.bfloat16)
    torch.testing.assert_close(train(net, optimizer=descend(net)), list(master.parameters()))
    assert net(batch(0, 0, 0)).dtype == torch.bfloat16


def test_bfloat16_compute_keeps_float32_weights_and_reduction(pool):
    pool.run(2, computes_in_bfloat16)


def saves_no_weight():
    saved = []
    net = hotpass.shard(Net().float(), stage=3)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    with torch.autocast("cpu", torch.bfloat16), hooks:
        loss = net(batch(0, 0, 0))
    weights = [x for x in saved if sorted(x.shape) == sorted(net.layers[0].up.weight.shape)]
    held = [x for x in weights if x.untyped_storage().nbytes()]
    assert len(weights) == 2 * len(net.layers) and len(held) <= 2, (len(weights), len(held))
    loss.backward()
    assert not any(x.untyped_storage().nbytes() for x in weights)


@long
def test_stage_three_saves_neither_weights_nor_their_casts(pool):
    pool.run(2, saves_no_weight)


def keeps_to_the_budget():
    least = least_budget(stage=3)
    settings = {"stage": 3, "max_shapes": LARGEST}
    with pytest.raises(hotpass.BudgetError):
        hotpass.shard(Net(), memory_budget=least - 1, **settings)(batch(0, 0, 0))
    with no_repeats():
        tight = assert_trains_like_one_process(sharding(memory_budget=least, **settings))
        roomy = assert_trains_like_one_process(sharding(memory_budget="1GiB", **settings))
    assert executor_of(tight).schedule.peak_bytes == least
    assert count(tight, "gather", "backward") > 0 == count(roomy, "gather", "backward")


def offloads(stage):
    least, needed = least_budget(stage=stage, offload=True), least_budget(stage=stage)
    assert least < needed
    for budget, parts in ((least, 2), (needed - 1, 1)):
        wrap = sharding(stage=stage, memory_budget=budget, max_shapes=LARGEST, offload=True)
        net = assert_trains_like_one_process(wrap, parts=parts)
    assert 0 < count(net, "evict", "forward") < len(executor_of(net).buckets)

    optimizer = adam(net)
    train(net, steps=[0], optimizer=optimizer)
    net(batch(0, 0, 0))

    def away(state):
        return [type(values["exp_avg"]) is not DTensor for values in state.values()]

    assert any(away(optimizer.state))
    assert not any(away(optimizer.state_dict()["state"]))


def test_the_least_budget_is_enough_and_a_larger_one_is_spent(pool):
    pool.run(2, keeps_to_the_budget)


@pytest.mark.parametrize("stage", [pytest.param(2, marks=long), 3])
def test_state_that_does_not_fit_is_offloaded(pool, stage):
    pool.run(2, offloads, stage)


def recomputes():
    def peak(net):
        return executor_of(net).schedule.peak_bytes

    def products(net):
        (graph,) = json.loads(hotpass.explain(net).to_json())["graphs"]
        return [action["kind"] for action in graph["actions"]].count("product")

    settings = {"stage": 2, "max_shapes": LARGEST}
    roomy = hotpass.shard(seeded(Net), memory_budget="1GiB", **settings)
    roomy(batch(0, 0, dist.get_rank())).backward()
    budget = (least_budget(stage=2) + peak(roomy)) // 2
    with no_repeats():
        net = assert_trains_like_one_process(sharding(memory_budget=budget, **settings))
    assert peak(net) <= budget < 0.9 * peak(roomy)
    assert products(net) > products(roomy)
    assert executor_of(net).schedule.backward[1][0] == "reduce"  # the first is still under way


@long
def test_activations_that_do_not_fit_are_recomputed(pool):
    pool.run(2, recomputes)


def starts_with_a_batch_of_one():
    net = hotpass.shard(seeded(Net), stage=3, memory_budget="1GiB", max_shapes=LARGEST)
    net(batch(0, 0, 0)[:1]).backward()
    assert count(net, "gather", "backward") > 0


@long
def test_room_is_left_if_the_first_graph_cannot_take_the_largest_shapes(pool):
    pool.run(2, starts_with_a_batch_of_one)


def plans_for_the_optimizer():
    with torch.compiler.set_stance("force_eager"):
        saved = least_budget(stage=3) - least_budget(stage=3, optimizer_states=1)
        net = hotpass.shard(Net(), stage=3, memory_budget="1GiB", optimizer_states=1)
        with pytest.warns(hotpass.BudgetWarning) as caught:
            train(net, steps=[0], optimizer=torch.optim.SGD(net.parameters(), momentum=0.9))
            train(net, steps=[0, 1])
    shards = [-(-len(p) // 2) * p.nbytes // len(p) for p in net.parameters() if p.requires_grad]
    assert saved == sum(shards)
    (message,) = [str(w.message) for w in caught if "more state" in str(w.message)]
    assert message.startswith("AdamW") and "optimizer_states=2 " in message


def test_the_budget_counts_the_optimizers_state(pool):
    pool.run(2, plans_for_the_optimizer)


def is_explained():
    through_backend(lambda x: x.sin())(torch.ones(2))
    net = hotpass.shard(seeded(Net), stage=3)
    train(net, steps=[0])
    with torch.profiler.profile() as profile:
        net(batch(0, 0, dist.get_rank())).backward()
    report = hotpass.explain(net, profile=profile)
    facts = json.loads(report.to_json())
    (graph,), (sharding,), overlap = facts["graphs"], facts["shardings"], facts["overlap"]
    assert "one by one" not in str(report)
    assert graph["sharded"] and not any(graph["memory"]["timeline"]["gradient"])
    assert sharding["peak_bytes"] == executor_of(net).schedule.peak_bytes
    assert sharding["resident_bytes"] < max(sharding["timeline"]) <= sharding["peak_bytes"]
    gathers = count(net, "gather", "forward") + count(net, "gather", "backward")
    assert [name for name, *_ in overlap["collectives"]].count("gloo:all_gather") == gathers
    assert 0 < overlap["exposed_seconds"] <= overlap["communicating_seconds"] < overlap["seconds"]
    assert "stage 3 on 2 ranks" in str(report) and f"has {gathers} all-gathers" in str(report)


def test_the_report_has_the_schedule_and_the_collectives(pool):
    pool.run(2, is_explained)


def builds_from_meta():
    def shrink(module):
        if isinstance(module, Layer):
            module.down.weight.fill_(0.01)

    with torch.device("meta"):
        net, bare = Net(), nn.Sequential(nn.Linear(2, 2), nn.ParameterList([torch.ones(2)]))
    torch.manual_seed(dist.get_rank())
    hotpass.shard(net, stage=3, init=shrink)
    plain = Net()
    full = states.StateDictOptions(full_state_dict=True)
    plain.load_state_dict(states.get_model_state_dict(net, options=full))
    assert (plain.layers[2].down.weight == 0.01).all() and (plain.norm.weight == 1).all()
    assert len(plain.layers[0].up.weight.unique(dim=0)) == len(plain.layers[0].up.weight)
    torch.testing.assert_close(train(net), train(plain, alone=dist.get_world_size()))
    with pytest.raises(ValueError, match=r"1\.0 is on the meta device and nothing initializes it"):
        hotpass.shard(bare, stage=3)


def test_a_model_is_built_from_the_meta_device(pool):
    pool.run(2, builds_from_meta)


def refuses_differences():
    other = dist.get_rank() == 1
    with pytest.raises(ValueError, match=r"layers.0.up.weight is \S+97, 47\] on rank 0 and \S+98"):
        hotpass.shard(Net(hidden=97 + other), stage=3)
    with pytest.raises(ValueError, match=r"layers.4.up.weight is missing on rank 0"):
        hotpass.shard(Net(layers=4 + other), stage=3)
    with pytest.raises(ValueError, match="stage is 2 on rank 0 and 3 on rank 1"):
        hotpass.shard(Net(), stage=2 + other)

    net = hotpass.shard(Net(), stage=3)
    with pytest.raises(TypeError, match="not sharded yet"):
        hotpass.shard(net, stage=3)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(net)
    with pytest.raises(RuntimeError, match=r"layers\.0 is part of a sharded model"):
        net.layers[0](torch.ones(WIDTH))
    net.norm.weight = nn.Parameter(torch.ones(WIDTH))
    with pytest.raises(ValueError, match=r"norm\.weight has been replaced"):
        net(batch(0, 0, 0))


def test_ranks_that_differ_are_told_how(pool):
    pool.run(2, refuses_differences)


def freezes_alone(stage):
    net, ids = hotpass.shard(seeded(Net), stage=stage), batch(0, 0, 0)
    for _ in range(2):  # before the first step, and between two
        net.norm.weight.requires_grad_(dist.get_rank() == 0)
        with pytest.raises(ValueError, match=r"norm\.weight is trained on rank 0 and frozen on"):
            net(ids)
        net.norm.weight.requires_grad_()
        net(ids).backward()


@pytest.mark.parametrize("stage", STAGES)
def test_freezing_on_one_rank_alone_is_an_error_on_all(pool, stage):
    pool.run(2, freezes_alone, stage)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"stage": 0}, ValueError, "1, 2 or 3"),
        ({"stage": True}, ValueError, "1, 2 or 3"),
        ({"stage": 3, "dtype": "bf16"}, TypeError, "floating dtype"),
        ({"stage": 3, "offload": True}, ValueError, "needs a memory_budget"),
        ({"stage": 3, "memory_budget": "lots"}, ValueError, "memory_budget"),
        ({"stage": 3, "optimizer_states": -1}, ValueError, "optimizer_states"),
        ({"stage": 3}, RuntimeError, "torchrun"),
    ],
)
def test_bad_arguments_leave_the_model_alone(settings, error, message):
    net = nn.Linear(2, 2)
    with pytest.raises(error, match=message):
        hotpass.shard(net, **settings)
    assert "forward" not in vars(net) and type(net.weight) is nn.Parameter


def same_data(net, ids, rank):
    return net(batch(ids.shape[1] - 3 * rank, 0, 0))


def continues(folder, stage, steps):
    net = hotpass.shard(seeded(Net), stage=stage)
    optimizer = adam(net)
    if steps.start:
        state = dict(
            zip(("model", "optimizer"), states.get_state_dict(net, optimizer), strict=True)
        )
        dcp.load(state, checkpoint_id=folder / str(steps.start))
        states.set_state_dict(
            net, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    found = train(net, steps=steps, loss=same_data, optimizer=optimizer)
    model, moments = states.get_state_dict(net, optimizer)
    dcp.save({"model": model, "optimizer": moments}, checkpoint_id=folder / str(steps.stop))
    expected = train(seeded(Net), alone=1, steps=range(steps.stop), loss=same_data)
    torch.testing.assert_close(found, expected)


def test_a_checkpoint_resumes_on_more_ranks_at_another_stage(pool, tmp_path):
    pool.run(2, continues, tmp_path, 3, range(5))
    pool.run(3, continues, tmp_path, 1, range(5, 10))


@pytest.mark.parametrize("stage", STAGES)
def test_three_ranks_match_one_process(pool, stage):
    pool.run(3, trains, stage)


def checkpoints_and_offloads():
    make, settings = functools.partial(Net, checkpoints=True), {"stage": 3, "offload": True}
    wrap = sharding(memory_budget=least_budget(make, **settings), max_shapes=LARGEST, **settings)
    assert count(assert_trains_like_one_process(wrap, make), "evict", "forward") > 0


@pytest.mark.parametrize(
    "scenario", [computes_in_bfloat16, builds_from_meta, checkpoints_and_offloads]
)
def test_three_ranks_in_the_other_modes(pool, scenario):
    pool.run(3, scenario)


@long
@pytest.mark.parametrize("stage", STAGES)
def test_one_of_three_ranks_runs_eagerly(pool, stage):
    pool.run(3, one_rank_runs_eagerly, stage)


# Gloo's wording depends on who notices first: this collective, another one, or the socket.
LOST_PEER = r"(?i)connection|socket|broken pipe|timed out|timeout"


def loses_a_rank(folder, how):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    store = dist.FileStore(f"{folder}/store", ranks)

    def meet(place):  # So that the short timeout measures the lost rank, not a busy machine.
        store.set(f"{place} {rank}", "")
        store.wait([f"{place} {other}" for other in range(ranks)], timedelta(seconds=TIMEOUT))

    with torch.compiler.set_stance("force_eager"):
        hotpass.shard(seeded(Net), stage=3)(batch(0, 0, rank)).backward()  # Imports what it needs.
        meet("warm")
        dist.destroy_process_group()
        timeout = timedelta(seconds=3)
        dist.init_process_group("gloo", store=store, timeout=timeout, rank=rank, world_size=ranks)
        mesh = init_device_mesh("cpu", (2, 2)) if ranks == 4 else None
        loss = hotpass.shard(seeded(Net), stage=3, mesh=mesh)(batch(0, 0, rank))
        meet("forward")
        if rank == 2:
            return os._exit(1) if how == "dies" else None
        with pytest.raises(RuntimeError, match=LOST_PEER):
            loss.backward()


@pytest.mark.parametrize(
    ("ranks", "how"), [(3, "stalls"), (3, "dies"), pytest.param(4, "dies", marks=long)]
)
def test_the_others_fail_when_a_rank_is_lost(pool, tmp_path, ranks, how):
    pool.run(ranks, loses_a_rank, tmp_path, how, may_die=2)
    pool.stop()
