"""What the core keeps from forward to backward behaves as what autograd saves."""

import copy
import gc
import time
import weakref

import pytest
import torch
from programs import Maker

import hotpass


def layers(x, a, b):
    return ((x @ a).tanh() @ b).exp()


def make_inputs(device, rows=24):
    return [
        (Maker(device)(*size) / 8).requires_grad_() for size in ((rows, 32), (32, 48), (48, 16))
    ]


def gradients(y, inputs, **options):
    return torch.autograd.grad(y.square().sum(), inputs, **options)


def test_autograd_is_shown_only_inputs_and_outputs(device):
    inputs = make_inputs(device)
    y = hotpass.compile(layers)(*inputs)
    known = {tensor.data_ptr() for tensor in (*inputs, y)}
    assert {tensor.data_ptr() for tensor in y.grad_fn.saved_tensors} <= known
    torch.testing.assert_close(gradients(y, inputs), gradients(layers(*inputs), inputs))


def test_hooks_see_the_activations_whenever_they_are_there(device):
    compiled, inputs, shapes = hotpass.compile(layers), make_inputs(device), set()
    expected = gradients(layers(*inputs), inputs)
    plain = compiled(*inputs)

    def pack(tensor):
        shapes.add(tensor.shape)
        return tensor.clone()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        hooked = compiled(*inputs)
    assert (24, 48) in shapes
    for y in (plain, hooked, compiled(*inputs)):
        torch.testing.assert_close(gradients(y, inputs), expected)


def test_several_forwards_wait_for_repeated_backwards(device):
    compiled = hotpass.compile(layers)
    batches = [make_inputs(device, rows) for rows in (24, 7, 300)]
    results = [compiled(*inputs) for inputs in batches]
    for again in (True, True, False):
        for y, inputs in zip(results, batches, strict=True):
            expected = gradients(layers(*inputs), inputs)
            torch.testing.assert_close(gradients(y, inputs, retain_graph=again), expected)
    with pytest.raises(RuntimeError, match="a second time"):
        gradients(y, inputs)


@pytest.mark.parametrize("position", range(4))
def test_write_into_what_backward_reads_is_noticed(position):
    inputs = make_inputs("cpu")
    y = hotpass.compile(lambda x, a, b: ((x @ a).tanh() @ b).softmax(1) @ b.T)(*inputs)
    hidden = hotpass.compile(lambda x, a: ((h := x @ a), h @ h.T))(*inputs[:2])
    with torch.no_grad():
        [*inputs, hidden[0]][position].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        (y.sum() + hidden[1].sum()).backward()


@pytest.mark.parametrize("runs_backward", [False, True])
def test_nothing_outlives_its_use(runs_backward, device):
    compiled, inputs = hotpass.compile(layers), make_inputs(device)
    gradients(compiled(*inputs), inputs)
    gc.collect()
    gc.disable()
    try:
        before = torch.cuda.memory_allocated() if device == "cuda" else 0
        x = inputs[0].detach().clone()
        watcher, y = weakref.ref(x.untyped_storage()), compiled(x, *inputs[1:])
        del x
        assert watcher() is not None
        if runs_backward:
            gradients(y, inputs[1:])
        else:
            del y
        assert watcher() is None
        y = None
        # Autograd's thread for a GPU lets go of a pass's results just after it has returned them.
        deadline = time.monotonic() + 10
        while device == "cuda" and torch.cuda.memory_allocated() != before:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    finally:
        gc.enable()


def test_backward_that_hands_an_activation_to_torch(device):
    """Only without the second tangent is the gradient the activation itself."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            hidden = x @ weight
            ctx.save_for_backward(hidden)
            return hidden.sin(), hidden.cos()

        @staticmethod
        def backward(ctx, first, second):
            (hidden,) = ctx.saved_tensors
            return torch.linalg.cross(hidden + second, first), None

    def f(x, weight):
        return Product.apply(x, weight)

    x, weight = Maker(device)(5, 3).requires_grad_(), Maker(device)(3, 3)
    twin = copy.deepcopy(x)
    hotpass.compile(f)(x, weight)[0].square().sum().backward()
    f(twin, weight)[0].square().sum().backward()
    torch.testing.assert_close(x.grad, twin.grad)
