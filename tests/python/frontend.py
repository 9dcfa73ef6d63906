"""What the tests of the front end share."""

import copy

import torch
import torch._dynamo

import hotpass


def graphs():
    """How many graphs Dynamo has compiled in this test."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def through_backend(target, **settings):
    return torch.compile(target, backend="hotpass", **settings)


def twins(model, compile=hotpass.compile, **settings):
    """An eager copy of `model`, and the model compiled."""
    return copy.deepcopy(model), compile(model, **settings)


def step(model, *inputs):
    """The output of one forward and backward, and each parameter's gradient."""
    model.zero_grad()
    output = model(*inputs)
    output.square().mean().backward()
    return output.detach(), [parameter.grad for parameter in model.parameters()]


def assert_same_step(compiled, eager, *inputs):
    torch.testing.assert_close(step(compiled, *inputs), step(eager, *inputs))


def assert_same_function(function, *inputs, **settings):
    """Compares the outputs of `function`, its writes into its inputs, and its gradients."""

    def run(callee):
        args = copy.deepcopy(inputs)
        output = callee(*args)
        if output.requires_grad:
            output.square().sum().backward()
        return output, args, [getattr(arg, "grad", None) for arg in args]

    torch.testing.assert_close(run(hotpass.compile(function, **settings)), run(function))
