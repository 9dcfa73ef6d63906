"""Finds the parts of a model whose weights come and go together."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import nn

from hotpass._distributed.weights import Place

_CONTAINERS = (nn.ModuleList, nn.Sequential)


@dataclass
class Site:
    """Where a parameter is. A tied one has several places."""

    name: str
    places: list[Place] = field(default_factory=list)
    layer: nn.Module | None = None  # None if it is in no layer, or not only in one


class Structure:
    """Notices at little cost when a module or a parameter is added to a model, or replaced."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._children = [module._modules for module in model.modules()]
        self._parameters = [module._parameters for module in model.modules()]
        self._summary = self._summarize()

    def has_changed(self) -> bool:
        return self._summarize() != self._summary

    def _summarize(self) -> list[object]:
        children = itertools.chain.from_iterable(c.values() for c in self._children if c)
        return [sum(map(len, self._parameters)), *children]


def find_layers(model: nn.Module) -> list[nn.Module]:
    """The outermost entries of the model's lists that can be called and have parameters."""
    total = _size(model)

    def within(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            inner = list(within(child))
            is_entry = isinstance(module, _CONTAINERS) and _is_callable(child)
            # One that holds most of the model, such as an encoder before a head, is looked into.
            is_large = 2 * _size(child) > total
            if is_entry and not (inner and is_large) and any(True for _ in child.parameters()):
                yield child
            else:
                yield from inner

    return list(dict.fromkeys(within(model)))


def find_sites(model: nn.Module, layers: list[nn.Module]) -> list[Site]:
    """One for each parameter, in the order of `model.parameters()`."""
    sites: dict[int, Site] = {}
    listed = set(layers)

    def visit(module: nn.Module, prefix: str, layer: nn.Module | None) -> None:
        layer = module if layer is None and module in listed else layer
        for name, parameter in module._parameters.items():
            if parameter is not None:
                site = sites.setdefault(id(parameter), Site(prefix + name, layer=layer))
                site.layer = layer if site.layer is layer else None
                site.places.append((module, name))
        for name, child in module._modules.items():
            if child is not None:
                visit(child, f"{prefix}{name}.", layer)

    visit(model, "", None)
    return list(sites.values())


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward
