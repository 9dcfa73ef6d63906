"""Lets backward repeat the random draws of a call in a checkpointed region."""

import contextlib
from collections.abc import Iterator

import torch


def state(device: torch.device) -> torch.Tensor:
    """The states of the CPU's generator and of `device`'s, as one tensor that autograd can save."""
    return torch.cat([generator.get_state() for generator in _generators(device)])


@contextlib.contextmanager
def rewound(earlier: torch.Tensor, device: torch.device) -> Iterator[None]:
    """Puts the generators into an earlier `state` for a while."""
    generators = _generators(device)
    now = [generator.get_state() for generator in generators]
    try:
        for generator, part in zip(generators, earlier.split(list(map(len, now))), strict=True):
            generator.set_state(part.clone())  # which must start its storage
        yield
    finally:
        for generator, part in zip(generators, now, strict=True):
            generator.set_state(part)


def _generators(device: torch.device) -> list[torch.Generator]:
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]
