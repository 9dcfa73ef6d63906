"""Turns a model's parameters into shards, one layer at a time."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from hotpass._distributed.checkpoints import accept_plain_state
from hotpass._distributed.layers import Site
from hotpass._distributed.mesh import Mesh
from hotpass._distributed.sharding import Sharding
from hotpass._distributed.tensor_parallel import wrap_at_each_use
from hotpass._distributed.weights import Place, Weight

Init = Callable[[nn.Module], object]


def describe(model: nn.Module, sites: list[Site]) -> dict[str, str]:
    """What must be the same on every rank."""
    facts = {}
    for site in sites:
        value = _at(site.places[0])
        tied = f", shared by {len(site.places)} modules" if len(site.places) > 1 else ""
        state = "" if value.requires_grad else ", frozen"
        facts[f"the parameter {site.name}"] = f"{value.dtype}{list(value.shape)}{state}{tied}"
    for name, buffer in model.named_buffers():
        facts[f"the buffer {name}"] = f"{buffer.dtype}{list(buffer.shape)}"
    return facts


def build_weights(
    model: nn.Module,
    layers: list[nn.Module],
    sites: list[Site],
    sharding: Sharding,
    experts: Iterable[nn.Module],
    init: Init | None,
) -> list[Weight]:
    """A weight for each site, with the first rank's values. Those of `sharding` are kept.

    Whatever is on the meta device gets its memory and its values first. At any time that is one
    layer and the parameters that are in none.
    """
    names = {module: name for name, module in model.named_modules()}
    inside = {module for layer in layers for module in layer.modules()}
    parts: dict[nn.Module | None, list[Site]] = {None: [], **{layer: [] for layer in layers}}
    for site in sites:
        parts[site.layer].append(site)

    mesh, known = sharding.mesh, sharding.weights_by_shard()
    in_experts = {part for module in experts for part in module.modules()}
    originals = {site.name: weakref.ref(_at(site.places[0])) for site in sites}
    weights: dict[str, Weight] = {}

    def split(part: list[Site]) -> None:
        for site in part:
            value = _at(site.places[0])
            if id(value) in known:
                weights[site.name] = known[id(value)]
                continue
            if isinstance(value, DTensor) and not mesh.tensor_axes:  # a copy of a shard
                value = nn.Parameter(value.full_tensor().detach(), value.requires_grad)
            module, _ = site.places[0]
            weights[site.name] = Weight(
                site.name,
                site.places,
                value,
                mesh,
                sharding.dtype,
                is_expert=module in in_experts,
                original=originals[site.name],
            )
            for place in site.places if isinstance(value, DTensor) else ():
                wrap_at_each_use(place, value)

    outside = [module for module in _children_first(model) if module not in inside]
    made = _allocate(parts[None], outside, mesh.device)
    _initialize(outside, made, init)
    for layer in layers:
        modules = list(_children_first(layer))
        own = _allocate(parts[layer], modules, mesh.device)
        shared = [place for place in made if place[0] in modules]
        _initialize(modules, own + shared, init)
        _expect_values(own, names)
        split(parts[layer])
    _expect_values(made, names)
    split(parts[None])
    _share_buffers(model, mesh)
    for module in {module for site in sites for module, _ in site.places}:
        accept_plain_state(module)
    return [weights[site.name] for site in sites]


def _at(place: Place) -> Any:
    module, name = place
    return module._parameters[name] if name in module._parameters else module._buffers[name]


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    order: dict[nn.Module, None] = {}
    module.apply(lambda part: order.setdefault(part))
    return iter(order)


def _allocate(sites: list[Site], modules: list[nn.Module], device: torch.device) -> list[Place]:
    """Gives memory to what has none, and returns its places. Floats start as NaN."""

    def unset(like: torch.Tensor) -> torch.Tensor:
        return torch.full_like(like, torch.nan if like.is_floating_point() else 0, device=device)

    made: list[Place] = []
    for site in sites:
        if (old := _at(site.places[0])).is_meta:
            new = nn.Parameter(unset(old), old.requires_grad)
            vars(new).update(vars(old))
            for module, name in site.places:
                module._parameters[name] = new
            made += site.places
    for module in modules:
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer.is_meta:
                module._buffers[name] = unset(buffer)
                made.append((module, name))
    return made


def _initialize(modules: list[nn.Module], made: list[Place], init: Init | None) -> None:
    """Initializes the modules that own, or have inside them, something that was just made."""
    owners = {module for module, _ in made}
    touched = [module for module in modules if not owners.isdisjoint(module.modules())]
    with torch.no_grad():
        for module in touched:
            reset = getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))
            if reset is not None and module in owners:
                reset()
        for module in touched if init is not None else ():
            init(module)  # type: ignore[misc]


def _expect_values(made: list[Place], names: dict[nn.Module, str]) -> None:
    for module, name in made:
        value = _at((module, name))
        if (value.to_local() if isinstance(value, DTensor) else value).isnan().any():
            path = f"{names[module]}.{name}".lstrip(".")
            raise ValueError(
                f"{path} is on the meta device and nothing initializes it. Give "
                f"{type(module).__name__} a reset_parameters, or pass init= to hotpass.shard."
            )


def _share_buffers(model: nn.Module, mesh: Mesh) -> None:
    moved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    for module in model.modules():
        for name, buffer in module._buffers.items():
            if buffer is None:
                continue
            if id(buffer) not in moved:
                moved[id(buffer)] = buffer, buffer.to(mesh.device).contiguous()
                mesh.everyone.broadcast(moved[id(buffer)][1].detach())
            module._buffers[name] = moved[id(buffer)][1]
