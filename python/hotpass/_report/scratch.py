"""The memory that a reference implementation takes while it runs, which no plan sees.

Torch runs a higher-order operator such as `cond` as plain Python. That code is run here
on fake tensors of the sizes of its latest call.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hotpass._lowering.importer.calls import TensorType


def scratch_bytes(call: Any) -> int:
    """The most that the call has alive at once, beyond its operands and results. 0 if unknown."""
    kernels = getattr(getattr(call, "function", None), "py_kernels", {})
    reference = kernels.get(torch._C.DispatchKey.CompositeExplicitAutograd)
    if reference is None or not call.latest or "triton" in call.function.__name__:
        return 0
    try:
        with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
            operands = [x.empty() if isinstance(x, TensorType) else x for x in call.latest]
            args, kwargs = call.bind(operands)
            with _Tally(operands) as tally:
                results = reference(*args, **kwargs)
            return max(tally.peak - sum(_storages(results).values()), 0)
    except Exception:  # it depends on data
        return 0


def _storages(values: Any) -> dict[StorageWeakRef, int]:
    tensors = (x for x in tree_leaves(values) if isinstance(x, torch.Tensor))
    return {StorageWeakRef(x.untyped_storage()): x.untyped_storage().nbytes() for x in tensors}


class _Tally(TorchDispatchMode):
    def __init__(self, operands: Sequence[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak = 0
        self._alive = dict.fromkeys(_storages(operands), 0)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        alive = {storage: size for storage, size in self._alive.items() if not storage.expired()}
        self._alive = {**_storages(result), **alive}
        self.peak = max(self.peak, sum(self._alive.values()))
        return result
