"""A layer that differs from the others in a way that Dynamo does not guard still runs as itself."""

import collections
import copy
import functools
import types

import pytest
import torch
from torch import nn

import hotpass
from hotpass import _startup
from hotpass._capture import tracer

_startup.start()


@tracer.extend_for
def trace_only(graph, inputs):
    """Layers are compared in Dynamo, so these tests spare the rest of a compile."""
    return graph


class Scales:
    scale = 2

    def doubled(self, x):
        return x * 2

    def tripled(self, x):
        return x * 3

    def scaled(self, x):
        return x * self.scale

    @classmethod
    def twice(cls, x):
        return x * 2

    @classmethod
    def thrice(cls, x):
        return x * 3

    @classmethod
    def by_class(cls, x):
        return x * cls.scale


class Larger(Scales):
    scale = 3


def stack(make, use):
    """Four layers that return `use(layer, x)`. Each holds `make(layer, is_last)` as its `part`."""

    class Layer(nn.Module, Scales):
        def __init__(self, is_last):
            super().__init__()
            self.inner = nn.Identity()
            self.part = make(self, is_last)

        def forward(self, x):
            return use(self, x)

    return nn.Sequential(*(Layer(index == 3) for index in range(4)))


def assert_as_eager(make, use):
    x = torch.ones(2, requires_grad=True)
    compiled = torch.compile(stack(make, use), backend=trace_only, fullgraph=True)
    torch.testing.assert_close(compiled(x), stack(make, use)(x))


def own_method(layer, odd):
    return layer.tripled if odd else layer.doubled


def in_closure(method):
    return lambda x: method(x)


def decorated(method):
    return functools.wraps(method)(in_closure(method))


def bound_closure(layer, scale):
    return types.MethodType(lambda self, x: x * scale, layer)


def bound_default(layer, scale):
    return types.MethodType(lambda self, x, scale=scale: x * scale, layer)


def helper(**attributes):
    result = Scales()
    vars(result).update(attributes)
    return result


METHODS = {
    "own": own_method,
    "class": lambda layer, odd: layer.thrice if odd else layer.twice,
    "other class": lambda layer, odd: (Larger if odd else Scales).by_class,
    "helper": lambda layer, odd: own_method(Scales(), odd),
    "helper's class": lambda layer, odd: (Larger if odd else Scales)().scaled,
    "helper's state": lambda layer, odd: helper(scale=2 + odd).scaled,
    "partial": lambda layer, odd: functools.partial(own_method(layer, odd)),
    "closure": lambda layer, odd: in_closure(own_method(layer, odd)),
    "decorator": lambda layer, odd: decorated(own_method(layer, odd)),
    "its closure": lambda layer, odd: bound_closure(layer, 2 + odd),
    "its default": lambda layer, odd: bound_default(layer, 2 + odd),
    "no_grad": lambda layer, odd: torch.no_grad()(own_method(layer, odd)),
}


@pytest.mark.parametrize("kind", METHODS)
def test_stored_method(kind):
    assert_as_eager(METHODS[kind], lambda layer, x: layer.part(x))


def test_stored_method_that_changes_later(traced):
    net, x = stack(lambda layer, odd: layer.doubled, lambda layer, x: layer.part(x)), torch.ones(2)
    compiled = hotpass.compile(lambda x: net(x))
    torch.testing.assert_close(compiled(x), net(x))
    assert traced == ["0", "1"]
    net[3].part = net[3].tripled
    torch.testing.assert_close(compiled(x), net(x))


def extra(owner, odd, value=5):
    if odd:
        owner.extra = value
    return owner


def attempt(owner):
    try:
        return owner.extra
    except AttributeError:
        return 2


class Slotted:
    __slots__ = ("extra",)


def own_extra(layer, odd):
    extra(layer, odd)


def extra_buffer(layer, odd):
    extra(layer, odd, nn.Buffer(torch.full((1,), 5.0)))


def tied(layer, odd):
    layer.weight = nn.Parameter(torch.full((1,), 2.0))
    return layer.weight if odd else nn.Parameter(torch.ones(1))


def same_inner(layer, odd):
    return layer.inner if odd else nn.Identity()


def weight(layer, odd):
    leaf = torch.ones(1, requires_grad=True)
    return leaf * 1 if odd else leaf


SHARED = nn.Identity()

# For each difference: how to make a layer's part, and a factor that shows it.
DIFFERENCES = {
    "__dict__": (own_extra, lambda layer: layer.__dict__.get("extra", 2)),
    "vars": (own_extra, lambda layer: 2 + ("extra" in vars(layer))),
    "value in __dict__": (lambda layer, odd: 2 + odd, lambda layer: vars(layer).get("part")),
    "attribute": (own_extra, attempt),
    "buffer": (extra_buffer, attempt),
    "helper": (lambda layer, odd: extra(Scales(), odd), lambda layer: attempt(layer.part)),
    "slot": (lambda layer, odd: extra(Slotted(), odd), lambda layer: attempt(layer.part)),
    "over its class": (
        lambda layer, odd: helper(scale=3) if odd else helper(),
        lambda layer: layer.part.scale,
    ),
    "is": (same_inner, lambda layer: 2 + (layer.part is layer.inner)),
    "is a global": (
        lambda layer, odd: SHARED if odd else nn.Identity(),
        lambda layer: 2 + (layer.part is SHARED),
    ),
    "children": (same_inner, lambda layer: 1 + len(list(layer.children()))),
    "parameters": (tied, lambda layer: sum(layer.parameters())),
    "in a tuple": (lambda layer, odd: (odd or 1,), lambda layer: 2 + (layer.part[0] is True)),
    "key": (
        lambda layer, odd: {odd or 1: 0},
        lambda layer: 2 + isinstance(next(iter(layer.part)), bool),
    ),
    "sign": (
        lambda layer, odd: (-0.0 if odd else 0.0,),
        lambda layer: torch.ones(1).copysign(layer.part[0]),
    ),
    "leaf": (weight, lambda layer: 2 + layer.part.is_leaf),
}


@pytest.mark.parametrize("kind", DIFFERENCES)
def test_absence_identity_and_exact_types(kind, traced):
    make, factor = DIFFERENCES[kind]
    assert_as_eager(make, lambda layer, x: x * factor(layer))
    assert traced == ["0", "1", "3"]


def test_argument_that_is_no_leaf():
    net = stack(lambda layer, odd: None, lambda layer, x: x * (2 + x.is_leaf))

    def run(x):
        return net[0](x) + net[1](x) + net[2](x * 1)

    x = torch.ones(2, requires_grad=True)
    torch.testing.assert_close(torch.compile(run, backend=trace_only)(x), run(x))


class Filling(dict):
    def __missing__(self, key):
        return self.setdefault(key, 0)


class Cached(Scales):
    @functools.cached_property
    def extra(self):
        return 0


class Lazy(Scales):
    def __getattr__(self, name):
        if name != "extra":
            raise AttributeError(name)
        return vars(self).setdefault(name, 0)


def counts(**entries):
    return collections.defaultdict(int, entries)


# The part of the layers that use it, that of one which does not, and the use.
UNREAD = {
    "defaultdict": (counts(a=3), counts(), lambda part: part["a"]),
    "in place of a dict": ({"a": 3}, counts(), lambda part: part["a"]),
    "__missing__": (Filling(a=3), Filling(), lambda part: part["a"]),
    "cached_property": (extra(Cached(), True), Cached(), lambda part: part.extra),
    "__getattr__": (extra(Lazy(), True), Lazy(), lambda part: part.extra),
    "hasattr": (extra(Lazy(), True), Lazy(), lambda part: 1 + hasattr(part, "extra")),
    "iterator": ({"a": 3}, iter("abc"), lambda part: 1 + ("b" in part)),
}


@pytest.mark.parametrize("kind", UNREAD)
def test_comparing_leaves_a_layer_as_it_was(kind):
    usual, unread, factor = UNREAD[kind]

    def make(layer, odd):
        layer.skips = odd
        return copy.copy(unread if odd else usual)

    def state(part):
        return [*part] if hasattr(part, "__iter__") else vars(part)

    net, x = (
        stack(make, lambda layer, x: x * (2 if layer.skips else factor(layer.part))),
        torch.ones(2),
    )
    net[3].part, net[3].skips = make(net[3], False), False
    compiled = torch.compile(net, backend=trace_only, fullgraph=True)
    compiled(x)
    net[3].part = make(net[3], True)  # which first the guard meets, and then a new trace
    torch.testing.assert_close(compiled(x), net(x))
    assert state(net[3].part) == state(copy.copy(unread))
