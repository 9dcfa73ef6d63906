"""Tensors that the program makes from one number, as `torch.tensor(0.0)` does."""

import torch
from torch.fx import Node
from torch.utils._python_dispatch import _disable_current_modes

from hotpass._lowering.importer.examples import has_tensor_type
from hotpass._lowering.importer.literals import literal


def written_number(node: Node, value: object) -> str | None:
    """A call that makes the attribute `value` anew, if it is such a tensor. The core folds that."""
    if type(value) is not torch.Tensor or value.ndim != 0 or not has_tensor_type(value):
        return None
    if any(user.target is not torch.ops.aten.lift_fresh_copy.default for user in node.users):
        return None  # the user may hold it, and change it
    with _disable_current_modes():
        arguments = (value.item(), value.dtype, torch.strided, value.device, None)
    return f"aten.scalar_tensor.default({', '.join(str(literal(x)) for x in arguments)})"
