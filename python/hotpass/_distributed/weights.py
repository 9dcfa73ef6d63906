"""One parameter in its two forms: the shard that the user sees, and the whole that forward does."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from hotpass._distributed.ranks import Ranks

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
        ranks: Ranks,
        dtype: torch.dtype | None,
    ) -> None:
        self.name, self._places, self._ranks = name, places, ranks
        self.stored_dtype = value.dtype
        self.dtype = dtype if dtype is not None and value.is_floating_point() else value.dtype
        height = math.ceil(len(value) / ranks.count) if value.ndim else 1
        self.part = height * math.prod(value.shape[1:])  # elements on each rank, with padding
        self.shard = self._split(value, height)

        # `rows` is what a gather writes. It has its own version counter, since autograd would take
        # the second gather of a step for a change to a tensor that it has saved.
        self.rows = torch.empty(ranks.count, self.part, dtype=self.dtype, device=ranks.device)
        self._storage = self.rows.untyped_storage()
        whole = self.rows.new_empty(0).set_(self._storage, 0, value.shape, self.shard.stride())
        self.whole = nn.Parameter(whole, requires_grad=False)
        vars(self.whole).update(vars(value))
        self.free()

        self.bucket = -1
        self.gradient: torch.Tensor | None = None  # of the whole, until it is reduced
        self._owns_gradient = False
        self.show(self.shard)

    def _split(self, value: nn.Parameter, height: int) -> nn.Parameter:
        ranks = self._ranks
        whole = value.detach().to(ranks.device).contiguous()
        ranks.broadcast(whole)
        local = whole[ranks.rank * height : (ranks.rank + 1) * height] if whole.ndim else whole
        shard = DTensor.from_local(
            local.clone(),
            ranks.mesh,
            [Shard(0) if whole.ndim else Replicate()],
            shape=whole.shape,
            stride=whole.stride(),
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
