"""Nearest and linear `interpolate` as one operator. Torch would trace it as dozens."""

from collections.abc import Sequence

import torch
from torch._prims_common import suggest_memory_format
from torch.nn import functional

_library = torch.library.Library("hotpass", "FRAGMENT")
_library.define("resize(Tensor x, SymInt[] size, str mode, bool align_corners) -> Tensor")
RESIZE = torch.ops.hotpass.resize.default


def _resize(x: torch.Tensor, size: Sequence[int], mode: str, align_corners: bool) -> torch.Tensor:
    result: torch.Tensor = functional.interpolate(x, size, None, mode, align_corners or None)
    return result


def _resized(x: torch.Tensor, size: Sequence[int], *_: object) -> torch.Tensor:
    sizes, memory_format = (*x.shape[:2], *size), suggest_memory_format(x)
    return torch.empty(sizes, dtype=x.dtype, device=x.device, memory_format=memory_format)


_library.impl("resize", _resize, "CompositeExplicitAutograd")
_library.impl("resize", _resized, "Meta")
