"""Sharding one model changes nothing for the compiled optimizers of others."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hotpass


class Subclass(torch.optim.SGD):
    def step(self):
        super().step()


@pytest.fixture
def sharded(tmp_path):
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield hotpass.shard(nn.Linear(4, 4), stage=2)
    dist.destroy_process_group()


@pytest.mark.parametrize("kind", [torch.optim.AdamW, Subclass])
def test_other_optimizer_is_one_graph(kind, sharded):
    model = nn.Linear(4, 4)
    eager = copy.deepcopy(model)
    optimizer, reference = (kind(each.parameters(), lr=0.1) for each in (model, eager))
    step = hotpass.compile(optimizer.step, fullgraph=True)
    for x in torch.randn(3, 2, 4):
        for each, update in ((model, step), (eager, reference.step)):
            each(x).square().sum().backward()
            update()
    torch.testing.assert_close(model.state_dict(), eager.state_dict())


@pytest.mark.parametrize("compile", [hotpass.compile, lambda function: function])
def test_optimizer_that_has_stepped_is_refused_once_its_model_is_sharded(compile, sharded):
    model = nn.Linear(4, 4)
    step = compile(torch.optim.SGD(model.parameters(), lr=0.1).step)
    model(torch.randn(2, 4)).sum().backward()
    step()
    hotpass.shard(model, stage=2)
    with pytest.raises(RuntimeError, match="Make the optimizer after"):
        step()
