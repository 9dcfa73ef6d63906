"""Python state that the tracer may read wrongly, or miss a change in."""

import collections
import functools
import types

import numpy as np
import torch
from torch import nn

_X = torch.arange(4.0)
_SETTINGS = {}


def attribute_that_is_set_on_a_class_shows_in_its_instance(compile, device):
    class Counting(nn.Module):
        calls = 1

        def forward(self, x):
            type(self).calls += 1
            return x * self.calls

    model = compile(Counting())
    return [model(_X) for _ in range(3)]


def two_arguments_may_become_one_object(compile, device):
    def both(x, first, second, trained, other):
        first.append(1)
        trained.eval()
        return other(x) * len(second) + other.training

    both, shared, layer = compile(both), [], nn.Linear(4, 4)
    return [
        both(_X, [], [], nn.Linear(4, 4), layer),
        both(_X, shared, shared, nn.Linear(4, 4), layer),
        both(_X, [], [], layer, layer),
    ]


def argument_may_become_a_global(compile, device):
    def scaled(x, settings):
        settings["scale"] = 4
        return x * _SETTINGS["scale"]

    _SETTINGS["scale"] = 1
    scaled = compile(scaled)
    return scaled(_X, {"scale": 1}), scaled(_X, _SETTINGS)


def cached_function_runs_once(compile, device):
    scales = [2]

    @functools.lru_cache
    def projection(width):
        return torch.randn(width)

    @functools.lru_cache
    def scale():
        return scales[0]

    function = compile(lambda x: x * scale() + projection(4))
    first = function(_X)
    scales[0] = 5
    return torch.equal(first, function(_X))


def input_may_cease_to_be_a_leaf(compile, device):
    by_flag = compile(lambda x: x * 2 if x.is_leaf else x * 3)
    by_node = compile(lambda x: x * 2 if x.grad_fn is None else x * 3)
    leaf = torch.ones(4, requires_grad=True)
    return [function(x) for function in (by_flag, by_node) for x in (leaf, leaf * 1)]


def version_shows_a_write(compile, device):
    weight = torch.ones(4)

    def version():
        return weight._version

    function = compile(lambda x: x * weight + version())
    first = function(_X)
    weight.add_(1)
    return first, function(_X)


def _trained(compile, kind, then=lambda weight: None):
    weight = nn.Parameter(torch.ones(4))
    optimizer = kind([weight], {"lr": 0.1})

    @compile
    def step():
        (weight * _X).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        then(weight)

    for _ in range(3):
        step()
    return weight.detach()


def optimizer_may_count_on_its_class_and_on_a_function(compile, device):
    def rate():
        rate.calls += 1
        return 0.1 / rate.calls

    class Counting(torch.optim.Optimizer):
        steps = 0

        @torch.no_grad()
        def step(self):
            type(self).steps += 1
            for weight in self.param_groups[0]["params"]:
                weight.sub_(weight.grad * rate() / self.steps)

    rate.calls = 0
    return _trained(compile, Counting), Counting.steps, rate.calls


def bare_except_in_an_optimizer_catches_nothing_of_the_tracers(compile, device):
    class Careful(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                try:
                    rate = 0.01 if weight.grad.norm() > 1 else 0.02
                except:  # noqa: E722
                    rate = 0.0
                weight.sub_(weight.grad * rate)

    return _trained(compile, Careful)


def step_may_assign_to_data(compile, device):
    def halve(weight):
        weight.data = weight.data / 2

    return _trained(compile, lambda weights, settings: torch.optim.SGD(weights, **settings), halve)


def handler_sees_a_factorization_fail(compile, device):
    def factor(matrix):
        try:
            return torch.linalg.cholesky(matrix)
        except torch.linalg.LinAlgError:
            return torch.linalg.cholesky(matrix + 2 * torch.eye(3))

    function = compile(lambda scale: factor(scale * torch.eye(3)).sum())
    return function(torch.tensor(4.0)), function(torch.tensor(-1.0))


def generator_advances(compile, device):
    numbers = (k for k in range(1, 9))
    function = compile(lambda x: x.sin() * next(numbers))
    return [function(_X) for _ in range(3)], next(numbers)


def ordered_dict_may_be_reordered(compile, device):
    scales = collections.OrderedDict(a=1, b=2)
    function = compile(lambda x: x * next(iter(scales.values())))
    first = function(_X)
    scales.move_to_end("a")
    return first, function(_X)


def deque_keeps_its_limit(compile, device):
    latest = collections.deque(maxlen=2)

    def doubled(x):
        return 2 * x

    def function(x):
        latest.append(doubled(x))
        return sum(latest)

    function = compile(function)
    return [function(_X + k) for k in range(4)]


def what_was_absent_may_appear(compile, device):
    module, table = types.ModuleType("settings"), {}

    def function(x):
        try:
            x = x * table["scale"]
        except KeyError:
            x = x + 1
        return x * getattr(module, "scale", 1)

    function = compile(function)
    results = [function(_X)]
    for store in (vars(module), table):
        store["scale"] = 3
        results.append(function(_X))
    return results


def attributes_and_methods_may_be_hidden_or_replaced(compile, device):
    class Base:
        scale = 2

        def shift(self):
            return 1

        def __getattr__(self, name):
            if name != "power":
                raise AttributeError(name)
            return 1

    class Derived(Base):
        pass

    own = Derived()
    function = compile(lambda x: x**own.power * own.scale + own.shift())
    results = [function(_X)]
    for edit in [
        (Derived, "scale", 3),
        (own, "scale", 4),
        (own, "power", 2),
        (Base, "shift", lambda self: 5),
        (own, "shift", lambda: 7),
    ]:
        setattr(*edit)
        results.append(function(_X))
    return results


def module_may_change_its_class(compile, device):
    class Doubles(nn.Module):
        def forward(self, x):
            return 2 * x

    class Triples(Doubles):
        def forward(self, x):
            return 3 * x

    model = nn.Sequential(Doubles())
    function = compile(model)
    first = function(_X)
    model[0].__class__ = Triples
    return first, function(_X)


def zero_keeps_its_sign(compile, device):
    function = compile(lambda x, zero: x.copysign(torch.full_like(x, zero)))
    return [function(_X, zero) for zero in (0.0, -0.0, 0.0)]


def numpy_scalar_promotes_as_a_python_number(compile, device):
    def function(x, number):
        whole, total = x.int(), x.sum()
        mixed = whole * number, number * total, whole.sum(dtype=torch.int32) + number
        return *mixed, x.half() * number, whole / np.sqrt(4.0), torch.add(total, number)

    function = compile(function)
    return [function(_X, k) for k in (np.float64(2.5), np.float64(0.5), np.int64(2))]
