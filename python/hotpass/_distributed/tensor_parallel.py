"""Shows a tensor-parallel weight to its modules as the DTensor that it was.

The unsharded form is this rank's plain local tensor. A property wraps it at each use, so a graph
takes plain tensors, and autograd brings each gradient back to the weight's placements.
"""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from hotpass._distributed.weights import Place

_classes: dict[tuple[object, ...], type] = {}


def wrap_at_each_use(place: Place, like: DTensor) -> None:
    """Gives the module a subclass with that property. Modules that are alike share one."""
    module, name = place
    form = like.device_mesh, like.placements, tuple(like.shape), tuple(like.to_local().shape)
    key = (type(module), name, id(like.device_mesh), *form[1:])
    if key not in _classes:
        members = {name: _property(name, *form), "__module__": type(module).__module__}
        _classes[key] = type(type(module).__name__, (type(module),), members)
    module.__class__ = _classes[key]


def _property(
    name: str, mesh: Any, placements: Any, shape: tuple[int, ...], local_shape: tuple[int, ...]
) -> property:
    stride = torch.empty(shape, device="meta").stride()

    def get(module: nn.Module) -> Any:
        found = module._parameters[name]
        if found is None or isinstance(found, DTensor) or found.shape != local_shape:
            return found
        return DTensor.from_local(found, mesh, placements, shape=shape, stride=stride)  # type: ignore[arg-type]

    return property(get)
