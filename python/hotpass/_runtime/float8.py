"""Whether the devices of a graph can run `float8=True`."""

from collections.abc import Sequence

import torch

from hotpass._runtime import kernels
from hotpass._support.errors import CompileError


def require_float8(inputs: Sequence[object]) -> None:
    """Raises, where any other failure would fall back to eager: that would hide the mistake."""
    for device in {x.device for x in inputs if isinstance(x, torch.Tensor) and x.is_cuda}:
        target = kernels.target(device.index)
        if not target.has_float8:
            raise CompileError(
                "float8=True needs tensor cores that multiply FP8, which GPUs have from compute "
                f"capability 8.9 on (RTX 4090, L4, H100). {device} has {target.capability / 10}. "
                "Compile without float8 on this GPU."
            )
