"""Python's own semantics in compiled code, and the tracer's faults on some releases of torch."""

import contextlib
import copy
import io
import logging
import random

import numpy as np
import torch
from torch import nn


def _outcome(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return type(error).__name__


def every_kind_of_python_draw_is_fresh(compile, device):
    own = random.Random(5)

    def shuffled(rng):
        order = [0, 1, 2, 3, 4]
        rng.shuffle(order)
        return order[0] * 10 + order[1]

    draws = [
        lambda x: x * shuffled(random),
        lambda x: x * shuffled(own),
        lambda x: x * own.random() + own.randint(0, 9),
        lambda x: x * random.choice([1, 2, 3, 4, 5]) + random.uniform(0, 1),
        lambda x: x * max(random.random(), 0.5) + int(random.random() * 7),
        lambda x: x * random.Random(7).random(),
        lambda x: x * float(np.random.permutation(5)[0]),
    ]
    random.seed(1)
    np.random.seed(1)
    x = torch.ones(2, device=device)
    unseeded = compile(lambda x: x * random.Random().random())
    results = [[f(x) for _ in range(3)] for f in map(compile, draws)]
    return results, random.random(), own.random(), len({unseeded(x)[0].item() for _ in range(3)})


def generator_of_64_bits_in_python_keeps_every_bit(compile, device):
    def advance(x, state):
        state = (state * 6364136223846793005 + 1442695040888963407) % 2**64
        return x * (state % 5), state

    f, state, results = compile(advance), 1, []
    for _ in range(12):
        y, state = f(torch.ones(2, device=device), state)
        results.append((y, state))
    return results


def integer_that_outgrows_64_bits_after_it_was_traced(compile, device):
    square, shift = compile(lambda x, n: x + n * n % 11), compile(lambda x, n: x + (1 << n) % 7)
    x = torch.ones(2, device=device)
    return [square(x, n) for n in (2, 3, 2**40 + 1, 2**70, 4)], [shift(x, n) for n in (2, 3, 80)]


def size_that_becomes_a_zero_divisor_raises(compile, device):
    whole, true = compile(lambda x: x * (9 // (len(x) - 3))), compile(lambda x, n: x * (1 / n))
    results = [_outcome(whole, torch.ones(n, device=device)) for n in (5, 6, 3, 7)]
    return results, [_outcome(true, torch.ones(2, device=device), n) for n in (2, 4, 0)]


def hook_added_after_compiling_runs(compile, device):
    net = nn.Sequential(nn.Linear(2, 2), nn.Tanh()).to(device)
    f, x = compile(lambda x: net(x)), torch.ones(2, device=device)
    before = f(x)
    handle = net[0].register_forward_hook(lambda module, args, output: output + 1)
    during = f(x)
    handle.remove()
    return before, during, f(x)


def logs_stop_where_the_failure_is_and_name_their_line(compile, device):
    records, text, logger = [], io.StringIO(), logging.Logger("case")
    logger.addHandler(handler := logging.Handler())
    handler.emit = lambda record: records.append((record.getMessage(), record.lineno))

    def lookup(table, ids):  # on the CPU, where a bad index raises
        print(f"ids {ids} of {len(table)}", end="!")
        logger.warning("largest %s", ids.max())
        rows = table[ids]
        print("found")
        return rows

    f = compile(lookup)
    with contextlib.redirect_stdout(text):
        for last in (2, 99):
            _outcome(f, torch.ones(5, 2), torch.tensor([1, last]))
    return text.getvalue(), records


def compiled_adam_leaves_its_settings_as_they_were(compile, device):
    net = nn.Linear(2, 2).to(device)
    optimizer = torch.optim.Adam(net.parameters(), lr=0.1)

    def step():
        optimizer.step()
        optimizer.param_groups[0]["steps"] = 1

    f = compile(step)
    for run in (f, f, step):
        net(torch.ones(2, device=device)).square().sum().backward()
        run()
    return copy.deepcopy(optimizer.state_dict()["param_groups"]), net.weight.detach()


def constant_on_a_class_may_change(compile, device):
    class Config:
        scale = 2

    f, x = compile(lambda x: x * Config.scale), torch.ones(2, device=device)
    first = f(x)
    Config.scale = 3
    return first, f(x)


def bound_method_on_a_module_may_be_replaced(compile, device):
    class Net(nn.Module):
        def double_it(self, x):
            return x * 2

        def triple_it(self, x):
            return x * 3

        def forward(self, x):
            return self.act(x)

    net, x = Net(), torch.ones(2, device=device)
    net.act, f = net.double_it, compile(lambda x: net(x))
    first = f(x)
    net.act = net.triple_it
    return first, f(x)


def custom_function_may_write_its_input_or_take_it_twice(compile, device):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(2)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 7

    class Sum(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            return a + b

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2, gradient * 3

    def fn(x):
        y = x.sin()
        Double.apply(y)
        return Sum.apply(y, y).cos()

    x = torch.randn(3, device=device, requires_grad=True)
    return torch.autograd.grad(compile(fn)(x).sum(), x)


def hook_on_a_second_name_of_a_tensor_sees_all_its_uses(compile, device):
    def fn(x):
        y = x.sin()
        same = y.contiguous()
        same.register_hook(lambda gradient: gradient * 3)
        return y.cos() + same

    x = torch.randn(3, device=device, requires_grad=True)
    return torch.autograd.grad(compile(fn)(x).sum(), x)


_TABLE, _LOG = torch.ones(3), []


def argument_that_was_a_global_once_is_read_anew(compile, device):
    def both(x, log):
        log.append(len(_LOG))
        return 2 * _TABLE + x, x - _TABLE

    _LOG.clear()
    compiled, own = compile(both), []
    calls = [(_TABLE, _LOG), (torch.zeros(3), _LOG), (_TABLE, own)]
    return [compiled(*args) for args in calls], list(_LOG), own
