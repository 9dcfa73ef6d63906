"""How the hosts of a sharded model reach each other, and what happens when one is lost."""

import os
import shutil
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks.pool import long, pool  # noqa: F401
from ranks.training import assert_trains_like_one_process

import hotpass
from hotpass._distributed import votes
from hotpass._distributed.collectives import Group

# ruff: noqa: F811


def trains_without_gloo_on_one_rank():
    def wrap(net):
        interface = "lo" if dist.get_rank() else "missing0"

        def connect(*args, original=votes.connect):
            with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=interface):
                return original(*args)

        with mock.patch.multiple(votes, connect=connect, _CONNECT_TIMEOUT=timedelta(seconds=1)):
            return hotpass.shard(net, stage=3)

    with torch.compiler.set_stance("force_eager"):
        net = assert_trains_like_one_process(wrap, steps=range(2))
    assert isinstance(net.forward.sharding.mesh.vote, votes.StoreVote)


def test_votes_go_through_the_store_if_gloo_cannot_connect(pool):
    pool.run(2, trains_without_gloo_on_one_rank)


def connects_again_with_a_late_rank():
    group, original = Group(dist.group.WORLD, torch.device("cpu")), votes.GlooVote.__init__
    for late in (None, 0, 1):

        def start(*args, late=late):
            time.sleep(0.2 * (dist.get_rank() == late))
            original(*args)

        with mock.patch.object(votes.GlooVote, "__init__", start):
            vote = votes.connect(group, timedelta(seconds=10))
        assert isinstance(vote, votes.GlooVote)
        assert vote([dist.get_rank()]) == [1]


def test_second_model_does_not_find_the_first_ones_addresses(pool):
    pool.run(2, connects_again_with_a_late_rank)


def test_a_vote_through_the_store_leaves_one_key_and_times_out():
    store = dist.HashStore()
    alone = votes.StoreVote(store, 1, timedelta(seconds=1))
    assert [alone([number, -number]) for number in range(3)] == [[0, 0], [1, -1], [2, -2]]
    assert store.num_keys() == 1
    with pytest.raises(dist.DistStoreError):
        votes.StoreVote(dist.HashStore(), 2, timedelta(milliseconds=10))([1])


@long
def test_a_mesh_spans_two_network_namespaces():
    isolated = ["unshare", "--map-root-user", "--net"]
    probe = [*isolated, "ip", "link", "add", "host0", "type", "veth", "peer", "name", "host1"]
    if not shutil.which("unshare") or subprocess.run(probe, check=False).returncode:
        pytest.skip("needs network namespaces, and the ip program")
    command = [*isolated, sys.executable, "-m", "ranks.two_hosts"]
    subprocess.run(command, cwd=Path(__file__).parent, check=True, timeout=500)
