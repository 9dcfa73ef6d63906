"""A slow network between processes of one machine. It needs Python 3.12 and the `ip` program.

Each rank lives in a network namespace of its own, whose only way out is a tun device. A thread
passes packets between those devices when they are due.
"""

import fcntl
import heapq
import os
import select
import struct
import subprocess
import sys
import threading
import time

DEVICE = "link0"
_MTU = 65000
_SET_INTERFACE, _BARE_TUN = 0x400454CA, 0x1001  # TUNSETIFF, and IFF_TUN with IFF_NO_PI
_LAST_BYTE_OF_DESTINATION = 19  # in an IPv4 header
_LONGEST_ACKNOWLEDGEMENT = 52  # the headers of IP and TCP, with timestamps


def gain_rights() -> None:
    """Starts this script again as root of a user namespace, unless it is root."""
    if os.geteuid() != 0:
        os.execvp("unshare", ["unshare", "--map-root-user", sys.executable, *sys.argv])


def start(ranks: int, gigabits: float, milliseconds: float) -> list[str]:
    """Gives each rank's namespace, for `join`. The rate is what each rank can send."""
    namespaces, tunnels = zip(*map(_make_namespace, range(ranks)), strict=True)
    settings = tunnels, 8e-9 / gigabits, milliseconds / 1e3
    threading.Thread(target=_relay, args=settings, daemon=True).start()
    return [f"/proc/{os.getpid()}/fd/{namespace}" for namespace in namespaces]


def join(namespace: str) -> None:
    with open(namespace) as file:
        os.setns(file, os.CLONE_NEWNET)
    os.environ["GLOO_SOCKET_IFNAME"] = DEVICE


def _make_namespace(rank: int) -> tuple[int, int]:
    os.unshare(os.CLONE_NEWNET)
    tunnel = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tunnel, _SET_INTERFACE, struct.pack("16sH22x", DEVICE.encode(), _BARE_TUN))
    commands = f"""link set lo up
        link set {DEVICE} addrgenmode none
        address add 10.0.0.{rank + 1}/24 dev {DEVICE}
        link set {DEVICE} up mtu {_MTU}"""
    subprocess.run(["ip", "-batch", "-"], input=commands, text=True, check=True)
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY), tunnel


def _relay(tunnels: tuple[int, ...], seconds_per_byte: float, delay: float) -> None:
    under_way: list[tuple[float, bytes]] = []
    busy_until = dict.fromkeys(tunnels, 0.0)
    while True:
        wait = max(under_way[0][0] - time.monotonic(), 0) if under_way else None
        for tunnel in select.select(tunnels, [], [], wait)[0]:
            packet, sent = os.read(tunnel, _MTU), time.monotonic()
            # An acknowledgement that waited behind data would slow the other direction down.
            if len(packet) > _LONGEST_ACKNOWLEDGEMENT:
                sent = max(busy_until[tunnel], sent) + len(packet) * seconds_per_byte
                busy_until[tunnel] = sent
            heapq.heappush(under_way, (sent + delay, packet))
        while under_way and under_way[0][0] <= time.monotonic():
            _, packet = heapq.heappop(under_way)
            rank = packet[_LAST_BYTE_OF_DESTINATION] - 1
            if packet[0] >> 4 == 4 and 0 <= rank < len(tunnels):
                os.write(tunnels[rank], packet)
