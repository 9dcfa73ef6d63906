"""Expert parallelism: each rank keeps some experts, and tokens travel to them and back.

How many rows arrive depends on the routing. It is one size that depends on data, so nothing is
compiled again when it changes. The experts between the two all-to-alls run as they do on one rank.
"""

import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import _resolve_process_group

from hotpass import moe
from hotpass._distributed.mesh import Mesh
from hotpass._ops.expected_sizes import expect_size
from hotpass._ops.routing import Routing, compute_dtype


class Experts(NamedTuple):
    """A module all of whose parameters have one entry of their first dimension for each expert."""

    number: int
    forward: Callable[..., Tensor]  # replaces its own, and calls `exchange`


# Each describes a module that it knows. It raises if it knows that it cannot replace its forward.
kinds: list[Callable[[nn.Module], Experts | None]] = []


def find_experts(model: nn.Module, mesh: Mesh) -> dict[nn.Module, Experts]:
    if not mesh.expert_axes:
        return {}
    found = {m: experts for m in model.modules() for kind in kinds if (experts := kind(m))}
    if not found:
        raise ValueError(f"expert_axis is given, but {type(model).__name__} has no known experts")
    ranks = mesh.device_mesh.size(mesh.expert_axes[0])
    for module, experts in found.items():
        name = type(module).__name__
        if experts.number % ranks:
            raise ValueError(f"the {experts.number} experts of {name} do not divide among {ranks}")
        for key, parameter in module.named_parameters():
            if parameter.shape[:1] != (experts.number,):
                raise ValueError(f"the experts of {name} share {key}, and cannot be split")
    return found


def split_experts(found: Mapping[nn.Module, Experts], mesh: Mesh) -> None:
    for module, experts in found.items():
        group = mesh.group(mesh.expert_axes)
        vars(module)["_expert_parallel"] = (
            group.process_group.group_name,
            group.count,
            experts.number,
        )
        module.forward = types.MethodType(experts.forward, module)


def exchange(
    module: Any, run: Callable[[Tensor, Tensor], Tensor], tokens: Tensor, ids: Tensor, gates: Tensor
) -> Tensor:
    """For each token, the sum of its experts' results times their gates.

    `run` takes rows and, for each, the number of an expert among those of this rank.
    """
    group, ranks, experts = module._expert_parallel
    k, local = ids.size(-1), experts // ranks
    gates = gates * (ids < experts)  # a larger id means no expert
    routing = Routing(*torch.ops.hotpass.route(ids.clamp(max=experts - 1), experts))
    rows = routing.spread(tokens.to(compute_dtype(tokens)), k)

    sent = torch.diff(routing.ends, prepend=routing.ends.new_zeros(1)).view(ranks, local)
    received = _ops.exchange_counts(sent, group)
    sizes = torch.stack([sent.sum(1), received.sum(1)]).cpu()
    count: Any = sizes[1].sum().item()
    torch._check(count >= 0)
    positions = torch.arange(count, dtype=torch.int32, device=rows.device)
    ends = received.flatten().cumsum(0, dtype=torch.int32)
    own_ids = torch.searchsorted(ends, positions, right=True) % local

    # The experts see the tokens of all these ranks, and their gradient is to be the mean over them.
    own = _ops.all_to_all(rows, sizes[0], sizes[1], count, group, float(ranks))
    results = _ops.all_to_all(run(own, own_ids), sizes[1], sizes[0], rows.size(0), group, 1 / ranks)
    weighted = results * routing.spread(gates.reshape(-1, 1), 1)
    return routing.gather(weighted.to(results.dtype), k)


# --- hotpass.moe ---


def _describe_mlp(module: nn.Module) -> Experts | None:
    if not isinstance(module, moe.MLP):
        return None
    if getattr(module.forward, "__func__", None) is not moe.MLP.forward:
        raise TypeError(f"expert_axis cannot split {type(module).__name__}, whose forward differs")
    return Experts(module.num_experts, _mlp_forward)


def _mlp_forward(self: Any, x: Tensor, expert_p: Tensor, expert_idxs: Tensor) -> Tensor:
    def run(rows: Tensor, ids: Tensor) -> Tensor:
        routing = moe.flatten_sort_count(ids, self.experts.weight.size(0))
        hidden = self._activate(self.experts(rows, 1, *routing, grouped_out=True))
        return self.output_experts(hidden, 1, *routing, grouped_in=True)  # type: ignore[no-any-return]

    ids, gates = expert_idxs.reshape(-1, self.top_k), expert_p.reshape(-1, self.top_k)
    return exchange(self, run, x.reshape(-1, x.size(-1)), ids, gates).view(x.shape)


kinds.append(_describe_mlp)


# --- The operators. Their namespace marks them as collectives. ---


def _exchange_counts(counts: Tensor, group: Any) -> Tensor:
    """Row `r` goes to rank `r`."""
    received = counts.clone(memory_format=torch.contiguous_format)
    dist.all_to_all_single(received, counts.contiguous(), group=_resolve_process_group(group))
    return received


def _all_to_all(
    x: Tensor, sent: Tensor, received: Tensor, rows: int, group: Any, gradient_scale: float
) -> Tensor:
    """`sent` and `received` are on the host, and count the rows for and from each rank."""
    result = x.new_empty(rows, x.size(1))
    sizes = received.tolist(), sent.tolist()
    dist.all_to_all_single(result, x.contiguous(), *sizes, group=_resolve_process_group(group))
    return result


def _fake_all_to_all(x: Tensor, sent: Tensor, received: Tensor, rows: int, *unused: Any) -> Tensor:
    expect_size(rows, like=x.size(0))  # if the routing is balanced
    return x.new_empty(rows, x.size(1))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, sent, received, _, ctx.group, ctx.scale = inputs
    ctx.rows = x.size(0)
    ctx.save_for_backward(sent, received)


def _all_to_all_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    sent, received = ctx.saved_tensors
    returned = _ops.all_to_all(gradient, received, sent, ctx.rows, ctx.group, 1.0)
    return returned * ctx.scale, None, None, None, None, None


_library = torch.library.Library("hotpass_c10d", "FRAGMENT")
_library.define("exchange_counts(Tensor counts, str group) -> Tensor")
_library.define(
    "all_to_all(Tensor x, Tensor sent, Tensor received, SymInt rows, str group, "
    "float gradient_scale) -> Tensor"
)
_library.impl("exchange_counts", _exchange_counts, "CompositeExplicitAutograd")
_library.impl("all_to_all", _all_to_all, "CompositeExplicitAutograd")
_ops = torch.ops.hotpass_c10d
torch.library.register_fake(
    _ops.exchange_counts.default, lambda counts, group: counts.new_empty(counts.shape), lib=_library
)
torch.library.register_fake(_ops.all_to_all.default, _fake_all_to_all, lib=_library)
torch.library.register_autograd(
    _ops.all_to_all.default, _all_to_all_backward, setup_context=_save, lib=_library
)
