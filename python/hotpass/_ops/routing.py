"""Sends tokens through their experts."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hotpass._ops import experts  # noqa: F401

_ops = torch.ops.hotpass
_LEAST_TERMS = 8  # that tensor cores take


class Routing(NamedTuple):
    """How rows are sorted by expert. `hotpass._ops.experts` defines the parts."""

    order: Tensor
    place: Tensor
    ends: Tensor

    def spread(self, tokens: Tensor, k: int) -> Tensor:
        return _ops.spread_rows(tokens, self.order, self.place, k)  # type: ignore[no-any-return]

    def gather(self, rows: Tensor, k: int) -> Tensor:
        return _ops.sum_rows(rows, self.order, self.place, k)  # type: ignore[no-any-return]

    def linear(
        self, rows: Tensor, weights: Tensor, biases: Tensor | None, gates: Tensor | None = None
    ) -> Tensor:
        """Sorted rows through their experts' [in, out] weights, and times their gates.

        The gates scale the inputs, so that their gradient needs no output to be kept.
        """
        dtype = compute_dtype(weights)
        if gates is not None:
            gates = self.spread(gates.reshape(-1, 1), 1)
            rows = rows * gates
        y: Tensor = _ops.grouped_mm(rows.to(dtype), weights.to(dtype), self.ends)
        if biases is None:
            return y
        # A bias is one more GEMM, so that its gradient is a GEMM too, with no atomics.
        scales = y.new_ones(y.size(0), 1) if gates is None else gates.to(dtype)
        scales = F.pad(scales, (0, _LEAST_TERMS - 1))
        biases = F.pad(biases.to(dtype)[:, None], (0, 0, 0, _LEAST_TERMS - 1))
        return y + _ops.grouped_mm(scales, biases, self.ends)  # type: ignore[no-any-return]


def compute_dtype(weights: Tensor) -> torch.dtype:
    device = weights.device.type
    casts = torch.is_autocast_enabled(device) and weights.dtype != torch.float64
    return torch.get_autocast_dtype(device) if casts else weights.dtype
