"""Votes: all-reduces of a few integers among the hosts, which wait for no GPU.

They go through Gloo. Torch would have it listen on the address of the host's name, which is often
loopback. Here it listens on the address from which the host reaches the job's store. If Gloo still
cannot connect, votes go through that store, which every process group needs.
"""

import ipaddress
import itertools
import os
import socket
import struct
import uuid
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from hotpass._distributed.collectives import Group

# Gives the highest of each value over all ranks. Values fit in 32 bits.
Vote = Callable[[Sequence[int]], list[int]]

_CONNECT_TIMEOUT = timedelta(seconds=20)


def connect(group: Group, timeout: timedelta) -> Vote:
    if group.count == 1 or not group.is_real:
        return lambda values: list(map(int, values))
    shared = group.process_group.get_group_store()
    routes, names = zip(*group.all_gather_object((_route_to(shared), uuid.uuid4())), strict=True)
    # Under an earlier model's keys, a rank that is ahead would find old addresses and results.
    store = dist.PrefixStore(f"hotpass-votes-{names[0]}", shared)
    through_store = StoreVote(store, group.count, timeout)
    try:
        gloo = GlooVote(store, group.rank, group.count, timeout, _address(routes, group.rank))
    except (AttributeError, OSError, RuntimeError):  # torch may be built without Gloo
        gloo = None
    (has_failed,) = through_store([gloo is None])
    return through_store if has_failed or gloo is None else gloo


class GlooVote:
    def __init__(
        self, store: Any, rank: int, count: int, timeout: timedelta, address: str | None
    ) -> None:
        gloo: Any = dist.ProcessGroupGloo
        if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
            device = gloo.create_device(interface=interfaces.split(",")[0], lazy_init=False)
        elif address is not None:
            device = gloo.create_device(hostname=address, lazy_init=False)
        else:
            device = gloo.create_default_device(lazy_init=False)
        options = gloo._Options()
        options._devices, options._threads = [device], 1
        options._timeout = min(timeout, _CONNECT_TIMEOUT)
        self._group = gloo(dist.PrefixStore("gloo", store), rank, count, options)
        self._options = dist.AllreduceOptions()
        self._options.reduceOp = dist.ReduceOp.MAX  # type: ignore[assignment]
        self._options.timeout = timeout

    def __call__(self, values: Sequence[int]) -> list[int]:
        votes = torch.tensor(values, dtype=torch.int32, device="cpu")
        self._group.allreduce([votes], self._options).wait()
        return votes.tolist()


class StoreVote:
    """Each rank appends its values to one key. The last to do so publishes the result."""

    def __init__(self, store: Any, count: int, timeout: timedelta) -> None:
        self._store, self._count, self._timeout = store, count, timeout
        self._numbers = itertools.count()

    def __call__(self, values: Sequence[int]) -> list[int]:
        store, number, layout = self._store, next(self._numbers), f"<{len(values)}i"
        store.append(f"{number}/values", struct.pack(layout, *values))
        if store.add(f"{number}/count", 1) == self._count:
            rows = struct.iter_unpack(layout, store.get(f"{number}/values"))
            store.set(f"{number}/result", struct.pack(layout, *map(max, zip(*rows, strict=True))))
            for key in (f"{number}/values", f"{number}/count", f"{number - 1}/result"):
                store.delete_key(key)
        store.wait([f"{number}/result"], self._timeout)
        return list(struct.unpack(layout, store.get(f"{number}/result")))


def _route_to(store: Any) -> tuple[str, str] | None:
    """This host's address and the store's, on the route between them. Nothing is sent."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if not isinstance(store, dist.TCPStore):
        return None
    try:
        family, kind, _, _, to = socket.getaddrinfo(store.host, store.port, 0, socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(to)
            return probe.getsockname()[0], probe.getpeername()[0]
    except OSError:
        return None


def _address(routes: Sequence[tuple[str, str] | None], rank: int) -> str | None:
    """Where `rank` listens. On the store's own host, that is where other hosts find the store."""
    own = routes[rank]
    if own is None:
        return None
    from_outside = [route[1] for route in routes if route and not _is_loopback(route[0])]
    return from_outside[0] if from_outside and _is_loopback(own[0]) else own[0]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
