"""Honours `torch._functorch.config.activation_memory_budget`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._functorch import config
from torch.fx import GraphModule

from hotpass._runtime.budget import largest_sizes
from hotpass._runtime.executable import Executable
from hotpass._support.errors import BudgetError


@dataclass(frozen=True)
class ActivationShare:
    """Puts a graph's peak between the least that recomputing allows, at 0, and the usual, at 1."""

    share: float
    device: int
    sizes: dict[str, int]

    @staticmethod
    def configured(graph: GraphModule, inputs: Sequence[Any]) -> "ActivationShare | None":
        share = config.activation_memory_budget
        if not 0 <= share <= 1:
            raise BudgetError(f"activation_memory_budget must be from 0 to 1, not {share!r}")
        if share == 1:
            return None
        gpus = (x.device.index for x in inputs if isinstance(x, torch.Tensor) and x.is_cuda)
        return ActivationShare(share, max(gpus, default=-1), largest_sizes(graph, inputs, []))

    def fit(self, executable: Executable) -> None:
        if executable.trains:
            usual = executable.memory().peak(self.device, self.sizes)
            least = executable.fit(self.device, 0, self.sizes)
            executable.fit(self.device, least + int(self.share * (usual - least)), self.sizes)
