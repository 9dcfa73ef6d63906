"""Everyday training habits that Dynamo and AOTAutograd get wrong by default, whatever the
backend."""

import copy

import torch
import torch.nn as nn
from torch.autograd import forward_ad


def _net(device):
    return nn.Sequential(
        nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 1)
    ).to(device)


def _grads(module):
    return [None if p.grad is None else p.grad.clone() for p in module.parameters()]


def gradient_penalty_differentiates_twice(compile, device):
    net = _net(device)
    x = torch.randn(5, 6, device=device, requires_grad=True)
    (slope,) = torch.autograd.grad(compile(net)(x).sum(), x, create_graph=True)
    (slope.norm(dim=1) - 1).square().mean().backward()
    return _grads(net)[:4]


def graph_can_be_retained_after_an_ordinary_step(compile, device):
    net = _net(device)
    f, x = compile(net), torch.randn(5, 6, device=device)
    f(x).sum().backward()
    loss = f(x).square().sum()
    loss.backward(retain_graph=True)
    loss.backward()
    return _grads(net)


def hook_added_and_removed_later_takes_effect(compile, device):
    net = _net(device)
    f, x = compile(net), torch.randn(5, 6, device=device)
    before = f(x)
    handle = net[2].register_forward_hook(lambda module, inputs, output: output * 3)
    during = f(x)
    handle.remove()
    return before, during, f(x)


def layer_unfrozen_later_gets_its_gradient(compile, device):
    net = _net(device)
    net[0].requires_grad_(False)
    f, x = compile(net), torch.randn(5, 6, device=device)
    f(x).sum().backward()
    frozen = _grads(net)
    net[0].requires_grad_(True)
    f(x).sum().backward()
    return frozen, _grads(net)


def unused_metric_does_not_poison_gradients(compile, device):
    weight = torch.zeros(4, device=device, requires_grad=True)
    loss, _ = compile(lambda w: ((w - 1).square().sum(), w.square().sum().sqrt()))(weight)
    loss.backward()
    return weight.grad


def unused_head_keeps_no_gradient(compile, device):
    heads = nn.ModuleList(nn.Linear(6, 2) for _ in range(2)).to(device)
    used, _ = compile(lambda x: (heads[0](x), heads[1](x)))(torch.randn(5, 6, device=device))
    used.sum().backward()
    return _grads(heads)


def float32_island_stays_exact_under_autocast(compile, device):
    def fn(x, weight):
        with torch.autocast(device, enabled=False):
            return (x @ weight).sin()

    x, weight = (torch.randn(16, 16, device=device, requires_grad=True) for _ in range(2))
    with torch.autocast(device, torch.bfloat16):
        out = compile(fn)(x, weight)
    out.sum().backward()
    return x.grad, weight.grad


def swapped_and_copied_weights_are_the_ones_used(compile, device):
    f, x = compile(_net(device)), torch.randn(5, 6, device=device)
    first = f(x)
    average = copy.deepcopy(f)
    for parameter in average.parameters():
        parameter.data = parameter.data * 0.5
    return first, average(x), f(x), list(f.state_dict())


def hook_on_all_modules_added_later_takes_effect(compile, device):
    f, x = compile(_net(device)), torch.randn(5, 6, device=device)
    before = f(x)
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, output: output * 2):
        during = f(x)
    return before, during, f(x)


def gradient_penalty_through_spectral_norm(compile, device):
    net = _net(device)
    nn.utils.parametrizations.spectral_norm(net[2])
    f, x = compile(net), torch.randn(5, 6, device=device, requires_grad=True)
    real, fake = f(x), f(x.detach() * 2)
    (slope,) = torch.autograd.grad(real.sum(), x, create_graph=True)
    (slope.square().sum() + fake.sum()).backward()
    return _grads(net), list(net.buffers())


def columns_of_one_result_differentiate_twice(compile, device):
    net = _net(device)[:3]
    x = torch.randn(2, 5, 6, device=device, requires_grad=True)
    u, v = compile(lambda x: ((y := net(x))[..., 0], y[..., 1]))(x)
    (slope,) = torch.autograd.grad((u * v).sum(), x, create_graph=True)
    slope.square().sum().backward()
    return _grads(net)


def graph_that_writes_into_an_activation_can_be_retained(compile, device):
    x = torch.randn(4, device=device, requires_grad=True)
    loss = compile(lambda hidden: hidden.mul_(2).sin().sum())(x + 1)
    loss.backward(retain_graph=True)
    loss.backward()
    return x.grad


def jacobians_come_in_either_mode(compile, device):
    f, x = compile(lambda x: x.sin() * x.sum()), torch.randn(3, device=device)
    jacobian = torch.autograd.functional.jacobian(f, x, vectorize=True)
    f(x)
    with forward_ad.dual_level():
        return jacobian, forward_ad.unpack_dual(f(forward_ad.make_dual(x, x + 1))).tangent
