"""Two replicas of two shards, in two network namespaces that a veth pair joins.

Start it in a network namespace of its own, which is the first host. There the store is known by a
loopback address, as it is wherever a host's name resolves to one.
"""

import ctypes
import os
import subprocess
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from test_shard_mesh import replicates

import hotpass
from hotpass._distributed import votes

NEW_NETWORK = 0x40000000
libc = ctypes.CDLL(None)


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def make_hosts():
    first = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    assert libc.unshare(NEW_NETWORK) == 0
    second = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    ip(f"link add host1 type veth peer name host0 netns /proc/{os.getpid()}/fd/{first}")
    for number, host in enumerate((first, second)):
        assert libc.setns(host, NEW_NETWORK) == 0
        ip(f"address add 10.0.0.{number + 1}/24 dev host{number}", f"link set host{number} up")
        ip("link set lo up")
    return first, second


def connect_without_a_setting(*args, connect=votes.connect):
    with mock.patch.dict(os.environ):
        del os.environ["GLOO_SOCKET_IFNAME"]
        vote = connect(*args)
    assert isinstance(vote, votes.GlooVote)
    return vote


def run_rank(rank, hosts):
    host, timeout = rank // 2, timedelta(seconds=200)
    assert libc.setns(hosts[host], NEW_NETWORK) == 0
    os.environ["GLOO_SOCKET_IFNAME"] = f"host{host}"  # in place of NCCL, which finds its own way
    store = dist.TCPStore(("127.0.0.1", "10.0.0.1")[host], 29500, 4, rank == 0, timeout)
    dist.init_process_group("gloo", store=store, timeout=timeout, rank=rank, world_size=4)
    with mock.patch.object(votes, "connect", connect_without_a_setting):
        assert replicates(3) == 1 + (rank == 3)
    dist.barrier()


if __name__ == "__main__":
    torch.set_num_threads(1)
    assert hotpass.shard  # which imports it, once for all ranks
    torch.multiprocessing.start_processes(run_rank, (make_hosts(),), 4, start_method="fork")
