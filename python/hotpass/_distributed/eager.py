"""Provides the weights for code that runs eagerly. Dynamo sees none of this."""

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch._C import _autograd
from torch.utils._python_dispatch import _disable_current_modes

from hotpass._compat.frames import never_a_frame
from hotpass._distributed.layers import Site
from hotpass._distributed.sharding import Sharding
from hotpass._distributed.weights import Weight


def wrap_modules(sharding: Sharding, model: nn.Module, sites: Sequence[Site]) -> None:
    """Makes each module hold its layer's weights while it is called, or pin those in no layer."""
    layers: dict[nn.Module, list[Weight]] = {}
    pinned: dict[nn.Module, list[Weight]] = {}
    for site, weight in zip(sites, sharding.weights, strict=True):
        if site.layer is not None:
            layers.setdefault(site.layer, []).append(weight)
        else:
            for module, _ in site.places:
                pinned.setdefault(module, []).append(weight)
    held = {
        module: weights
        for layer, weights in layers.items()
        for module in layer.modules()
        if any(True for _ in module.parameters())
    }
    for name, module in model.named_modules():
        if module is not model and (module in held or module in pinned):
            scope = _Scope(sharding, name, held.get(module, []), pinned.get(module, []))
            vars(module)["_hotpass_scope"] = scope
            module._compiled_call_impl = types.MethodType(_call_in_scope, module)


@never_a_frame
def _call_in_scope(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """One function for all modules, or layer reuse would take each layer to differ."""
    if torch.compiler.is_dynamo_compiling():
        return module._call_impl(*args, **kwargs)
    leave = module._hotpass_scope.enter()
    try:
        return module._call_impl(*args, **kwargs)
    finally:
        leave()


vars(_call_in_scope)["hotpass_is_traced_as_plain"] = True  # for `tracer/leaves.py`


class _Scope:
    def __init__(
        self, sharding: Sharding, name: str, held: list[Weight], pinned: list[Weight]
    ) -> None:
        self._sharding, self._name, self._held, self._pinned = sharding, name, held, pinned

    def __deepcopy__(self, memo: object) -> "_Scope":
        return self

    @torch.compiler.disable
    def enter(self) -> Callable[[], None]:
        """Gives the function that leaves again."""
        sharding, executor = self._sharding, self._sharding.executor
        sharding.enter_eager(self._name)
        sharding.pin(self._pinned)
        buckets = executor.buckets_of(self._held)
        executor.hold(buckets)
        saving = _saving(sharding, self._held) if buckets and executor.zero_stage == 3 else None
        if saving is not None:
            saving.__enter__()

        @torch.compiler.disable
        def leave() -> None:
            if saving is not None:
                saving.__exit__()
            executor.unhold(buckets)

        return leave  # type: ignore[no-any-return]


def _saving(sharding: Sharding, layer: list[Weight]) -> Any:
    """Hooks that gather a layer again when backward asks for one of its saved weights.

    They take the place of any that are in force, and so pass all other tensors on to those.
    """
    outer = _autograd._top_saved_tensors_default_hooks(False)

    @torch.compiler.disable
    def pack(tensor: torch.Tensor) -> tuple[Any, ...]:
        weight = sharding.weight_behind(getattr(tensor, "_local_tensor", tensor))
        if weight is None and outer:
            return None, outer[0](tensor), None
        is_plain = type(tensor) in (torch.Tensor, nn.Parameter)  # a subclass needs its dispatch
        with torch._C._DisableTorchDispatch() if is_plain else _disable_current_modes():
            return weight, tensor.detach(), tensor._version

    @torch.compiler.disable
    def unpack(packed: tuple[Any, ...]) -> Any:
        weight, saved, version = packed
        if version is None:
            return outer[1](saved)
        if saved._version != version:  # autograd leaves this check to the hooks
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a {saved.dtype} tensor of shape {list(saved.shape)}"
            )
        if weight is not None:
            sharding.hold_saved([*layer, weight])
        return saved

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
