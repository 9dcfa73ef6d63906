"""What the core has chosen by timing, kept so that later runs need not time it and sum alike."""

import torch

from hotpass._runtime import kernels
from hotpass._support import disk_cache

_known: dict[tuple[int, str], int] = {}


def recall(device: int, question: str) -> int | None:
    if (device, question) not in _known:
        stored = disk_cache.load("choice", _key(device, question))
        if stored is None:
            return None
        _known[device, question] = int(stored)
    return _known[device, question]


def remember(device: int, question: str, answer: int) -> None:
    _known[device, question] = answer
    disk_cache.store("choice", _key(device, question), b"%d" % answer)


def _key(device: int, question: str) -> str:
    machine = kernels.toolchain(device).identity
    return f"{machine} {torch.cuda.get_device_name(device) if device >= 0 else ''}\n{question}"
