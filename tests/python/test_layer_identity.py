"""Code that asks which layer it is in gets the right answer, however it asks."""

import functools
import types
import weakref

import pytest
import torch
from test_layer_guards import trace_only
from torch import nn

import hotpass

DEPTH = 5


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.act = nn.Linear(2, 2), nn.Tanh()

    def forward(self, x, is_chosen=None):
        y = self.act(self.linear(x))
        return y + 1 if is_chosen is not None and is_chosen(self) else y


def stack():
    return nn.ModuleList(Layer() for _ in range(DEPTH))


CHOSEN = None


def through_global(net, chosen):
    global CHOSEN
    CHOSEN = chosen[-1]
    return lambda layer: layer is CHOSEN


def through_class(net, chosen):
    class Holder:
        layer = chosen[-1]

    return lambda layer: layer is Holder.layer


def among(collection, part=lambda layer: layer):
    def make(net, chosen):
        parts = collection(map(part, chosen))
        return lambda layer: part(layer) in parts

    return make


def identical(part):
    def make(net, chosen):
        first, last = part(chosen[0]), part(chosen[-1])
        return lambda layer: part(layer) is first or part(layer) is last

    return make


def by_index(net, chosen):
    first, last = (list(net).index(layer) for layer in (chosen[0], chosen[-1]))
    return lambda layer: layer is net[first] or layer is net[last]


def by_position(net, chosen):
    layers, positions = list(net), [list(net).index(layer) for layer in chosen]
    return lambda layer: layers.index(layer) in positions


def by_name(net, chosen):
    names = [name for name, layer in net.named_children() if layer in chosen]
    return lambda layer: any(m is layer and name in names for name, m in net.named_children())


def by_text(net, chosen):
    for layer in net:
        layer.spare = nn.Dropout(0.25 if layer in chosen else 0.5)
    return lambda layer: "0.25" in str(layer.spare)


def weakly(net, chosen):
    first, last = weakref.ref(chosen[0]), weakref.ref(chosen[-1])
    return lambda layer: first() is layer or last() is layer


def on_object(net, chosen):
    holder = types.SimpleNamespace(first=chosen[0], last=chosen[-1])
    return lambda layer: layer == holder.first or layer == holder.last


def in_own_set(net, chosen):
    for layer in net:
        layer.peers = set(chosen)
    return lambda layer: layer in layer.peers


QUESTIONS = {
    "is": identical(lambda layer: layer),
    "part": identical(lambda layer: layer.act),
    "weight": identical(lambda layer: layer.linear.weight),
    "index": by_index,
    "position": by_position,
    "name": by_name,
    "text": by_text,
    "global": through_global,
    "class": through_class,
    "object": on_object,
    "list": among(list),
    "set": among(set),
    "own set": in_own_set,
    "dict": among(dict.fromkeys),
    "set of weights": among(set, lambda layer: layer.linear.weight),
    "id": among(set, id),
    "id of a weight": among(set, lambda layer: id(layer.linear.weight)),
    "hash": among(set, hash),
    "weakref": weakly,
    "weak dict": among(lambda layers: weakref.WeakKeyDictionary(dict.fromkeys(layers, 1))),
    "partial": lambda net, chosen: functools.partial(lambda a, b: b in a, tuple(chosen)),
}


def run(net, x, *arguments):
    for layer in net:
        x = layer(x, *arguments)
    return x


# The first two are the layers that are traced; if both are chosen, their graphs agree.
@pytest.mark.parametrize("chosen", [(3,), (0, 1)], ids=["later", "first two"])
@pytest.mark.parametrize("kind", QUESTIONS)
def test_hook_that_acts_on_some_layers(kind, chosen):
    net, x = stack(), torch.randn(2)
    is_chosen = QUESTIONS[kind](net, [net[i] for i in chosen])
    for layer in net:
        layer.register_forward_hook(lambda module, args, y: y + 1 if is_chosen(module) else y)
    compiled = torch.compile(lambda x: run(net, x), backend=trace_only)
    torch.testing.assert_close(compiled(x), run(net, x))


@pytest.mark.parametrize("chosen", [(3, 3), (0, 1)], ids=["later", "first two"])
@pytest.mark.parametrize("collection", [list, set, lambda layers: dict.fromkeys(layers, 1)])
def test_layers_that_the_loop_has_picked(collection, chosen):
    net, x = stack(), torch.randn(2)

    def function(x):
        picked = collection((net[chosen[0]], net[chosen[1]]))
        return run(net, x, lambda layer: layer in picked)

    torch.testing.assert_close(torch.compile(function, backend=trace_only)(x), function(x))


def test_part_of_an_untraced_inner_layer():
    net, x = nn.Sequential(*(nn.Sequential(*stack()) for _ in range(4))), torch.randn(2)
    chosen = net[3][4].act
    for module in net.modules():
        if isinstance(module, nn.Tanh):
            module.register_forward_hook(lambda act, args, y: y + 1 if act is chosen else y)
    torch.testing.assert_close(torch.compile(lambda x: net(x), backend=trace_only)(x), net(x))


def test_other_layers_are_reused_and_a_new_choice_is_seen(traced):
    net, x = stack(), torch.randn(2, requires_grad=True) * 1
    is_chosen = through_global(net, [net[3]])
    compiled = hotpass.compile(lambda x: run(net, x, is_chosen))
    torch.testing.assert_close(compiled(x), run(net, x, is_chosen))
    assert traced == ["0", "1"]
    through_global(net, [net[4]])
    torch.testing.assert_close(compiled(x), run(net, x, is_chosen))


def test_list_that_a_layer_hands_back_stays_the_same_list():
    class Passing(Layer):
        def forward(self, x, notes):
            return super().forward(x), notes

    net = nn.ModuleList(Passing() for _ in range(4))

    def function(x):
        first = notes = []
        for layer in net:
            x, notes = layer(x, notes)
        notes.append(x)
        return x * len(first)

    x = torch.randn(2)
    torch.testing.assert_close(torch.compile(function, backend=trace_only)(x), function(x))
