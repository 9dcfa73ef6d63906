"""The global modes that decide what a torch call does."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

_DEVICES = ("cpu", "cuda")
_CUDNN = int(torch.backends.cuda.SDPBackend.CUDNN_ATTENTION)  # type: ignore[call-overload]


class Modes(NamedTuple):
    gradients: bool
    autocast: tuple[tuple[bool, torch.dtype], ...]  # for each kind of device

    @staticmethod
    def current() -> "Modes":
        autocast = ((torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in _DEVICES)
        return Modes(torch.is_grad_enabled(), tuple(autocast))

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Puts these modes in force for a while."""
        previous = Modes.current()
        caches_casts = torch.is_autocast_cache_enabled()
        try:
            self._apply()
            torch.set_autocast_cache_enabled(False)  # nothing here would clear that cache
            yield
        finally:
            previous._apply()
            torch.set_autocast_cache_enabled(caches_casts)

    def _apply(self) -> None:
        torch._C._set_grad_enabled(self.gradients)
        for device, (enabled, dtype) in zip(_DEVICES, self.autocast, strict=True):
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)


def backend_flags() -> tuple[object, ...]:
    """The other settings that decide which ATen operators a torch call turns into."""
    cuda = torch.backends.cuda
    return (
        torch.get_default_dtype(),
        torch.is_inference_mode_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.backends.cudnn.enabled,
        torch.backends.mkldnn.enabled,
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cuda.math_sdp_enabled(),
        cuda.fp16_bf16_reduction_math_sdp_allowed(),
        # Torch moves cuDNN to the front when a process first runs attention on a GPU.
        tuple(backend for backend in torch._C._get_sdp_priority_order() if backend != _CUDNN),
    )
