"""Mixture-of-experts layers with the interface and the checkpoints of ScatterMoE 0.3.

They run in eager, and fuse with the code around them under `hotpass.compile`.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from hotpass._ops.experts import inverse
from hotpass._ops.routing import Routing, compute_dtype

__all__ = ["GLUMLP", "MLP", "ParallelExperts", "flatten_sort_count", "parallel_linear"]


def flatten_sort_count(expert_idxs: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The ids in order, the permutation that sorts them, and where each expert's rows end.

    An id of `num_experts` or more means no expert. One below zero is an error.
    """
    if expert_idxs.is_floating_point():
        raise TypeError(f"the experts' ids must be integers, not {expert_idxs.dtype}")
    order, _, ends = torch.ops.hotpass.route(expert_idxs, num_experts)
    return expert_idxs.flatten()[order], order, ends.long()


def parallel_linear(
    inputs: Tensor,
    expert_weights: Tensor,
    k: int,
    sorted_expert_idxs: Tensor,
    sorted_scattered_idxs: Tensor,
    expert_offsets: Tensor,
    expert_biases: Tensor | None = None,
    gates: Tensor | None = None,
    grouped_in: bool = False,
    grouped_out: bool = False,
) -> Tensor:
    """Sends each row through its expert's weights, [experts, in, out].

    Args:
        k: How many rows each row of `inputs` makes.
        sorted_expert_idxs, sorted_scattered_idxs, expert_offsets: From `flatten_sort_count`.
        gates: [tokens, choices]. Each token's results are weighted by them and added up.
        grouped_in: `inputs` already has one row for each choice, sorted by expert.
        grouped_out: Leave the results sorted by expert.
    """
    count = sorted_scattered_idxs.size(0)
    wanted = (count if grouped_in else count // k, expert_weights.size(1))
    if inputs.shape != wanted or (not grouped_in and count % k != 0):
        raise ValueError(f"inputs must be {wanted} for these experts, not {tuple(inputs.shape)}")
    if expert_offsets.size(0) != expert_weights.size(0):
        raise ValueError("expert_offsets must have one entry for each expert")
    if gates is not None and (grouped_out or gates.numel() != count):
        raise ValueError("gates must have one entry for each row, and rule out grouped_out")
    routing = Routing(sorted_scattered_idxs, inverse(sorted_scattered_idxs), expert_offsets.int())
    rows = inputs if grouped_in else routing.spread(inputs.to(compute_dtype(expert_weights)), k)
    rows = routing.linear(rows, expert_weights, expert_biases, gates)
    return rows if grouped_out else routing.gather(rows, 1 if gates is None else gates.size(-1))


class ParallelExperts(nn.Module):
    """One linear layer for each expert: `weight` is [experts, out, in], `bias` [experts, out]."""

    def __init__(
        self, num_experts: int, input_size: int, output_size: int, bias: bool = False
    ) -> None:
        super().__init__()
        if bias not in (True, False, None):
            raise TypeError(
                f"bias must be True or False, not {bias!r}. The arguments are those of ScatterMoE "
                "0.3, so pass an activation by keyword: activation=..."
            )
        self.num_experts, self.input_size, self.output_size = num_experts, input_size, output_size
        self.weight = nn.Parameter(torch.empty(num_experts, output_size, input_size))
        self.bias = nn.Parameter(torch.empty(num_experts, output_size)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"{self.num_experts} x ({self.input_size} to {self.output_size})"

    def forward(
        self,
        inputs: Tensor,
        k: int,
        sorted_expert_idxs: Tensor,
        sorted_scattered_idxs: Tensor,
        expert_offsets: Tensor,
        gates: Tensor | None = None,
        grouped_in: bool = False,
        grouped_out: bool = False,
    ) -> Tensor:
        """As `parallel_linear`, with this layer's weights."""
        routing = (sorted_expert_idxs, sorted_scattered_idxs, expert_offsets)
        return parallel_linear(
            inputs, self.weight.mT, k, *routing, self.bias, gates, grouped_in, grouped_out
        )


class MLP(nn.Module):
    """Two layers for each expert, with an activation between them: GELU unless one is given."""

    _parts = 1  # of the first layer's output

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        bias: bool = False,
        activation: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.input_size, self.hidden_size = input_size, hidden_size
        self.num_experts, self.top_k = num_experts, min(top_k, num_experts)
        self.experts = ParallelExperts(num_experts, input_size, self._parts * hidden_size, bias)
        self.output_experts = ParallelExperts(num_experts, hidden_size, input_size, bias)
        self.activation = self._default_activation() if activation is None else activation

    def forward(self, x: Tensor, expert_p: Tensor, expert_idxs: Tensor) -> Tensor:
        """`expert_idxs` has the `top_k` experts of each token, and `expert_p` their weights."""
        routing = flatten_sort_count(expert_idxs, self.num_experts)
        hidden = self.experts(x.reshape(-1, x.size(-1)), self.top_k, *routing, grouped_out=True)
        gates = expert_p.reshape(-1, self.top_k)
        y: Tensor = self.output_experts(
            self._activate(hidden), 1, *routing, gates=gates, grouped_in=True
        )
        return y.view(x.shape)

    def _default_activation(self) -> Callable[[Tensor], Tensor]:
        return nn.GELU()

    def _activate(self, hidden: Tensor) -> Tensor:
        return self.activation(hidden)


class GLUMLP(MLP):
    """A gated `MLP`, with SiLU unless another is given. Its first layer holds [up; gate]."""

    _parts = 2

    def _default_activation(self) -> Callable[[Tensor], Tensor]:
        return nn.SiLU()

    def _activate(self, hidden: Tensor) -> Tensor:
        up, gate = hidden.chunk(2, -1)
        return self.activation(gate) * up
