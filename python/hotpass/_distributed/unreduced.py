"""What `shard.grad` holds at ZeRO stage 1 inside `no_sync`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Placement
from torch.utils import _pytree as pytree

_METADATA = {"shape", "size", "stride", "ndim", "dim", "numel", "dtype", "device", "layout"}
_METADATA |= {"grad_fn", "requires_grad", "requires_grad_"}


class UnreducedGradient(DTensor):
    """A `Partial` DTensor of this rank's own gradient. Zeroing it sends nothing. Any other operator
    first reduces it in place, since few of DTensor's in-place operators take a `Partial`."""

    sharded: Sequence[Placement]  # what it then becomes

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        with torch._C.DisableTorchFunctionSubclass():
            if name in _METADATA or name.startswith("is_"):
                return func(*args, **(kwargs or {}))
            if name in ("zero_", "_foreach_zero_"):
                for tensor in pytree.tree_leaves(args):
                    getattr(tensor, "_local_tensor", tensor).zero_()
                return args[0]
            args, kwargs = pytree.tree_map_only(cls, cls.reduced, (args, kwargs or {}))
            return func(*args, **kwargs)

    def reduced(self) -> DTensor:
        plain = DTensor(self._local_tensor, self._spec, requires_grad=False)
        if plain.placements != self.sharded:
            plain = plain.redistribute(placements=self.sharded)
            self._local_tensor, self._spec = plain._local_tensor, plain._spec
        return plain
