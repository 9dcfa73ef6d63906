"""One parameter in its two forms: the shard that the user sees, and the unsharded tensor."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from hotpass._distributed.collectives import Collectives

Place = tuple[nn.Module, str]


def like_shard(local: torch.Tensor, shard: Any) -> DTensor:
    return DTensor(local, shard._spec, requires_grad=False)


class Weight:
    """Is split along its first axis, as `torch.chunk` would. Every rank holds all of a scalar."""

    def __init__(
        self,
        name: str,
        places: Sequence[Place],
        value: nn.Parameter,
        collectives: Collectives,
        dtype: torch.dtype | None,
    ) -> None:
        self.name, self._places, self._collectives = name, places, collectives
        self.stored_dtype = value.dtype
        self.dtype = dtype if dtype is not None and value.is_floating_point() else value.dtype
        height = math.ceil(len(value) / collectives.count) if value.ndim else 1
        self.part = height * math.prod(value.shape[1:])  # elements on each rank, with padding
        self.shard = self._split(value, height)

        # `rows` is what an all-gather writes. It has its own version counter: autograd would
        # take backward's all-gather for a change to a tensor that it has saved.
        self.rows = torch.empty(
            collectives.count, self.part, dtype=self.dtype, device=collectives.device
        )
        self._storage = self.rows.untyped_storage()
        full = self.rows.new_empty(0).set_(self._storage, 0, value.shape, self.shard.stride())
        self.unsharded = nn.Parameter(full, requires_grad=False)
        vars(self.unsharded).update(vars(value))
        self.free()

        self.bucket = -1
        self.gradient: torch.Tensor | None = None  # unsharded, until the reduce-scatter
        self._owns_gradient = False
        self.show(self.shard)

    def _split(self, value: nn.Parameter, height: int) -> nn.Parameter:
        collectives = self._collectives
        full = value.detach().to(collectives.device).contiguous()
        collectives.broadcast(full)
        local = (
            full[collectives.rank * height : (collectives.rank + 1) * height] if full.ndim else full
        )
        shard = DTensor.from_local(
            local.clone(),
            collectives.mesh,
            [Shard(0) if full.ndim else Replicate()],
            shape=full.shape,
            stride=full.stride(),
        )
        parameter = nn.Parameter(shard, value.requires_grad)
        vars(parameter).update(vars(value))
        return parameter

    def show(self, form: nn.Parameter) -> None:
        """Puts one of the two forms in the modules."""
        for module, name in self._places:
            module._parameters[name] = form

    def find_shard(self) -> None:
        """Notices a shard that the user has replaced, as `load_state_dict(assign=True)` does."""
        module, name = self._places[0]
        found: Any = module._parameters.get(name)
        if found is self.shard:
            return
        if not isinstance(found, DTensor) or found._spec != self.shard._spec:  # type: ignore[attr-defined]
            raise ValueError(
                f"{self.name} has been replaced by something that is not a shard like it. Change "
                "the model before hotpass.shard, and load with torch.distributed.checkpoint."
            )
        self.shard = found  # type: ignore[assignment]

    @property
    def local(self) -> torch.Tensor:
        return self.shard._local_tensor  # type: ignore[attr-defined,no-any-return]

    def allocate(self) -> None:
        if self._storage.nbytes() == 0:
            self._storage.resize_(self.rows.nbytes)

    def free(self) -> None:
        self._storage.resize_(0)

    def add_gradient(self, gradient: torch.Tensor) -> None:
        if self.gradient is None:
            self.gradient, self._owns_gradient = gradient, False
            return
        if not self._owns_gradient:  # it may share memory with another
            self.gradient, self._owns_gradient = (
                self.gradient.to(self.stored_dtype, copy=True),
                True,
            )
        self.gradient.add_(gradient)
