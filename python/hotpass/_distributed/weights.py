"""One parameter in its two forms: the shard that the user sees, and the unsharded tensor."""

import contextlib
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Placement, Replicate

from hotpass._distributed.mesh import Mesh, local_part
from hotpass._distributed.unreduced import UnreducedGradient

Place = tuple[nn.Module, str]


class Weight:
    def __init__(
        self,
        name: str,
        places: Sequence[Place],
        value: nn.Parameter,
        mesh: Mesh,
        dtype: torch.dtype | None,
        *,
        is_expert: bool,
        original: "weakref.ref[torch.Tensor]",
    ) -> None:
        """Takes the values of the first rank that has the same part of `value` as this one."""
        self.name, self.places, self._mesh = name, places, mesh
        self.original = original  # the parameter that the user has made
        self.layout = layout = mesh.layout(name, value, is_expert=is_expert)
        self.stored_dtype = value.dtype
        self.dtype = dtype if dtype is not None and value.is_floating_point() else value.dtype
        self._like, self.size = torch.empty(value.shape, device="meta"), value.numel()

        full = self._first_ranks_values(value)
        pairs = zip(layout.sharded, layout.unsharded, strict=True)
        self._cut = [Replicate() if new == old else new for new, old in pairs]
        local = self._own_part(full).clone(memory_format=torch.contiguous_format)
        self.shard: Any = nn.Parameter(self._distribute(local, layout.sharded), value.requires_grad)
        vars(self.shard).update(vars(value))

        # The dimensions before the cut one, and the elements of a shard with its padding.
        shape, count = full.shape or (1,), layout.shards.count
        self.outer = math.prod(shape[: layout.dim])
        self.part = math.ceil(shape[layout.dim] / count) * math.prod(shape[layout.dim + 1 :])
        self.part *= self.outer

        # `rows` is what an all-gather writes. It has its own version counter: autograd would
        # take backward's all-gather for a change to a tensor that it has saved.
        self.rows = torch.empty(count, self.part, dtype=self.dtype, device=mesh.device)
        self._storage = self.rows.untyped_storage()
        stride = torch.empty(full.shape, device="meta").stride()
        unsharded = self.rows.new_empty(0).set_(self._storage, 0, full.shape, stride)
        self.unsharded = nn.Parameter(unsharded, requires_grad=False)
        vars(self.unsharded).update(vars(value))
        self.free()

        self.bucket = -1
        self.gradient: torch.Tensor | None = None  # unsharded, until the reduce-scatter
        self._owns_gradient = False
        self._unreduced: Any = None  # the spec of a DTensor that shows such a gradient
        self._version = self.shard._version
        self._inherit(value)
        self.show(self.shard)

    def _first_ranks_values(self, value: torch.Tensor) -> torch.Tensor:
        mesh, value = self._mesh, value.detach()
        if isinstance(value, DTensor):
            full = value.to_local().to(mesh.device).contiguous()
            mesh.group(mesh.data_axes).broadcast(full)
            return full
        full = value.to(mesh.device).contiguous()
        mesh.everyone.broadcast(full)
        return local_part(full, mesh.device_mesh, self.layout.unsharded)

    def _inherit(self, value: Any) -> None:
        """The shard takes over the parameter's hooks and its gradient."""
        for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            if getattr(value, hooks):
                setattr(self.shard, hooks, getattr(value, hooks))
        if type(value.grad) is torch.Tensor:
            local = local_part(value.grad, self._mesh.device_mesh, self.layout.unsharded)
            self.add_gradient(local.detach().to(self._mesh.device))
            self.publish_gradient()
        value.grad = None

    # --- The shard ---

    @property
    def local(self) -> torch.Tensor:
        return self.shard._local_tensor  # type: ignore[no-any-return]

    def _own_part(self, unsharded: torch.Tensor) -> torch.Tensor:
        return local_part(unsharded, self._mesh.device_mesh, self._cut)

    def _distribute(self, local: torch.Tensor, placements: Sequence[Placement]) -> DTensor:
        shape, stride = self._like.shape, self._like.stride()
        return DTensor.from_local(
            local, self._mesh.device_mesh, placements, shape=shape, stride=stride
        )

    def like_shard(self, local: torch.Tensor) -> DTensor:
        return DTensor(local, self.shard._spec, requires_grad=False)

    def show(self, form: nn.Parameter) -> None:
        """Puts one of the forms in the modules."""
        for module, name in self.places:
            module._parameters[name] = form

    def find_shard(self) -> bool:
        """Gives whether the user has replaced it, as `load_state_dict(assign=True)` does."""
        module, name = self.places[0]
        found: Any = module._parameters.get(name)
        is_new = found is not self.shard
        if is_new and not (isinstance(found, DTensor) and found._spec == self.shard._spec):
            raise ValueError(
                f"{self.name} has been replaced by something that is not a shard like it. Change "
                "the model before hotpass.shard."
            )
        if found.dtype != self.stored_dtype:
            raise ValueError(
                f"{self.name} has been converted to {found.dtype}. Convert the model before "
                "hotpass.shard, or pass dtype= to that."
            )
        self.shard = found
        return is_new

    # --- Writes into the shard ---

    def follow_version(self) -> None:
        """Makes a backward that has saved the weight raise, as in eager, if it has changed."""
        if self.shard._version != self._version:
            self._version = self.shard._version
            torch.autograd.graph.increment_version(self.unsharded)

    def watch_for_writes(self) -> None:
        """No version counter sees a write through `.data`, or by a fused optimizer.

        So the shard's memory is marked copy-on-write. The lazy copy is dropped at once, and so the
        next write copies nothing and only removes the mark.
        """
        with contextlib.suppress(RuntimeError):  # a mapped file, say, which then counts as written
            torch._lazy_clone(self.local)

    @property
    def may_be_written(self) -> bool:
        return bool(self.local.numel()) and not torch._C._is_cow_tensor(self.local)

    # --- The unsharded form ---

    def allocate(self) -> None:
        if self._storage.nbytes() == 0:
            self._storage.resize_(self.rows.nbytes)

    def free(self) -> None:
        self._storage.resize_(0)

    def add_gradient(self, gradient: torch.Tensor, *, must_own: bool = False) -> None:
        gradient = gradient.to_dense() if gradient.is_sparse else gradient
        if self.gradient is None:
            self.gradient, self._owns_gradient = gradient, False
            if must_own:
                self._own_gradient()
        else:
            self._own_gradient().add_(gradient)

    def _own_gradient(self) -> torch.Tensor:
        """One from autograd may share its memory with another."""
        assert self.gradient is not None
        if not self._owns_gradient:
            self.gradient, self._owns_gradient = (
                self.gradient.to(self.stored_dtype, copy=True),
                True,
            )
        return self.gradient

    def publish_gradient(self) -> None:
        """Leaves a gradient that is not reduced yet in `shard.grad`.

        There `zero_grad`, and whatever else the user does to gradients, reaches it.
        """
        if self.gradient is None:
            return
        gradient, self.gradient = self._own_gradient(), None
        if (earlier := self.reduced_gradient()) is not None:
            self._own_part(gradient).add_(earlier, alpha=self.layout.shards.count)
        if self._unreduced is None:
            self._unreduced = self._distribute(gradient, self.layout.unreduced)._spec
        shown: Any = UnreducedGradient(gradient.contiguous(), self._unreduced, requires_grad=False)
        shown.sharded, self.shard.grad = self.layout.sharded, shown

    def reclaim_gradient(self) -> None:
        """Undoes `publish_gradient`. What then stays in `shard.grad` is laid out as the shard."""
        found = self.shard.grad
        if found is None or found.placements == self.layout.sharded:
            if isinstance(found, UnreducedGradient):
                self.shard.grad = found.reduced()
        elif found.placements == self.layout.unreduced:
            self.gradient, self._owns_gradient, self.shard.grad = found._local_tensor, True, None
        else:  # the user has assigned it
            self.shard.grad = found.redistribute(placements=self.layout.sharded)

    def reduced_gradient(self) -> torch.Tensor | None:
        """This rank's part of `shard.grad`."""
        found = self.shard.grad
        return None if found is None else found._local_tensor
