"""DeepSpeed's engine around a compiled model, on Gloo: `make test-zero`."""

import os

import pytest
import torch
import torch.distributed as dist
from isolation import temporary_cache  # noqa: F401
from ranks.pool import pool  # noqa: F401
from ranks.training import STEPS, Net, batch, counting_graphs, seeded, train

import hotpass

# ruff: noqa: F811

PARTS = 2


def wide():
    return Net(hidden=16384, layers=3).float()  # large enough for its backward to pause


def momentum(net):
    return torch.optim.SGD([p for p in net.parameters() if p.requires_grad], 0.01, momentum=0.9)


def loss(net, ids, rank):  # a batch of one is compiled apart, here on one rank alone
    return net(ids[:1] if rank == 1 and ids.shape[1] % 2 else ids)


def trains(stage, by_backend):
    os.environ.update(LOCAL_RANK=str(dist.get_rank()), DS_ACCELERATOR="cpu")
    import deepspeed

    deepspeed.ops.__compatible_ops__.clear()  # or it builds an extension for shared memory
    torch._dynamo.reset()
    plain, net = seeded(wide), seeded(wide)
    ranks = dist.get_world_size()
    expected = train(plain, alone=ranks, parts=PARTS, loss=loss, optimizer=momentum(plain))

    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": PARTS,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 2_000_000},
        "zero_allow_untested_optimizer": True,
    }
    net = net if by_backend else hotpass.compile(net)
    engine, *_ = deepspeed.initialize(model=net, optimizer=momentum(net), config=config)
    if by_backend:
        engine.compile(backend="hotpass")
    with counting_graphs() as graphs:
        for step in range(STEPS):
            for part in range(PARTS):
                engine.backward(loss(engine, batch(step, part, dist.get_rank()), dist.get_rank()))
                engine.step()
    torch.testing.assert_close([p.detach() for p in net.parameters()], expected)
    return len(graphs)


@pytest.mark.parametrize("by_backend", [False, True])
@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_with_different_lengths_match_one_process(pool, ranks, stage, by_backend):
    assert pool.run(ranks, trains, stage, by_backend) == [1, 2, 1][:ranks]


def error_at_stage_3():
    os.environ.update(LOCAL_RANK=str(dist.get_rank()), DS_ACCELERATOR="cpu")
    import deepspeed

    deepspeed.ops.__compatible_ops__.clear()
    net = hotpass.compile(Net(hidden=16, layers=2).float(), fullgraph=True)
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {"stage": 3},
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(model=net, optimizer=momentum(net), config=config)
    with pytest.raises(hotpass.CompileError) as error:
        engine(batch(0, 0, 0))
    return str(error.value)


def test_error_at_stage_3_names_the_ways_that_work(pool):
    for message in pool.run(2, error_at_stage_3):
        assert "stage 1 or 2, or hotpass.shard" in message
