"""The grouped product for Hopper: what the core hands to it and, on such a GPU, what it gives."""

import re

import pytest
import torch
import torch.nn.functional as F
from programs import BF16, Maker, assert_as_accurate_as_eager

import hotpass
from hotpass import _core, moe
from hotpass._ops.routing import Routing
from hotpass._runtime import nvrtc

on_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0),
    reason="needs a Hopper GPU",
)


def swiglu(h):
    gate, up = h.chunk(2, -1)
    return F.silu(gate) * up


def interleaved(h):
    return h[:, ::2] * torch.tanh(h[:, 1::2])


# Each with the number of columns that it takes for one.
ACTIVATIONS = {
    "swiglu": (swiglu, 2),
    "gelu": (F.gelu, 1),
    "quotient": (lambda h: h / (1 + h.abs()), 1),
    "interleaved": (interleaved, 2),
    "softmax": (lambda h: h.softmax(-1), 1),
}


def routed(activation):
    def layer(x, gates, ids, first, second, *biases):
        first_bias, second_bias = biases or (None, None)
        routing = Routing(*torch.ops.hotpass.route(ids, len(first)))
        rows = routing.spread(x, ids.size(1))
        rows = activation(routing.linear(rows, first.mT, first_bias))
        return routing.gather(routing.linear(rows, second.mT, second_bias, gates), ids.size(1))

    return layer


def looped(activation):
    def layer(x, gates, ids, first, second, *biases):
        y = 0 * x
        for expert in {0, *ids[ids < len(first)].tolist()}:
            first_bias, second_bias = [bias[expert] for bias in biases] or (None, None)
            tokens, choice = torch.where(ids == expert)
            rows = activation(F.linear(x[tokens], first[expert], first_bias))
            rows = F.linear(rows, second[expert], second_bias)
            y = y.index_add(0, tokens, rows * gates[tokens, choice, None])
        return y

    return layer


def inputs_for(device, parts, dtype=BF16, sizes=(333, 3, 7, 200, 328), bias=False):
    tokens, k, experts, width, hidden = sizes
    new = Maker(device)
    shapes = [(experts, parts * hidden, width), (experts, width, hidden)]
    shapes += [shape[:2] for shape in shapes if bias]
    weights = [torch.randn(shape, device=device) * shape[-1] ** -0.5 for shape in shapes]
    return [
        new(tokens, width, dtype=dtype),
        new(tokens, k, dtype=dtype),
        new.integers(experts, tokens, k),
        *(torch.nn.Parameter(weight.to(dtype)) for weight in weights),
    ]


def programs_for(capability, text):
    """Forward and backward of a graph that was traced on the CPU, as a GPU would get them."""
    gpu = _core.Target(True, capability, 132)
    options = _core.Options({-1: _core.Target(False), 0: gpu}, verify=True)
    compilation = _core.Compilation(re.sub(r"(?<=[@(])cpu\b", "cuda:0", text), options)
    return compilation.forward(), compilation.backward([False])


def products_of(program):
    """For each grouped product, whether it gathers, and what its epilogue stores."""
    found = re.findall(
        r"grouped_matmul\((.*)\)\nwith the epilogue.*\n((?:  .*\n)*)", program.listing
    )
    return [(operands.count("#") == 4, code.count("= store")) for operands, code in found]


def test_gathers_and_activation_move_into_the_products(dumped):
    hotpass.compile(routed(swiglu))(*inputs_for("cpu", 2))
    forward, backward = programs_for(90, dumped("input"))
    # Both halves of the first product, and the activation. Then the second product.
    assert products_of(forward) == [(True, 3), (False, 1)]
    # The gradients of both halves and of the gates come from one product, which is not stored.
    assert sorted(products_of(backward)) == [(False, 1), (True, 1), (True, 1), (True, 3)]
    assert forward.calls == backward.calls == []
    for name, source in backward.sources().items():
        if "grouped" in name:
            assert nvrtc.library().compile(source, "sm_90a", []).startswith(b"\x7fELF")

    forward, backward = programs_for(80, dumped("input"))
    assert forward.calls + backward.calls == 6 * ["aten._grouped_mm.default"]


@pytest.mark.parametrize("name", ["interleaved", "softmax"])
def test_other_activations_get_kernels_of_their_own(name, dumped):
    activation, parts = ACTIVATIONS[name]
    hotpass.compile(routed(activation))(*inputs_for("cpu", parts))
    forward, _ = programs_for(90, dumped("input"))
    assert products_of(forward) == [(True, 1), (False, 1)]


def test_float32_weights_under_autocast_need_nothing_from_the_host(dumped):
    layer = hotpass.compile(moe.GLUMLP(64, 32, 4, 2, bias=True), fullgraph=True)
    new = Maker("cpu")
    with torch.autocast("cpu", torch.float16):
        layer(new(50, 64), new(50, 2), new.integers(4, 50, 2))
    for program in programs_for(90, dumped("input")):
        assert program.calls == []
        assert len(products_of(program)) == program.listing.count("grouped_matmul") > 0


def test_on_emulated_tensor_cores(emulated_cuda):
    inputs = inputs_for("cpu", 2, sizes=(90, 2, 3, 72, 136))
    assert_as_accurate_as_eager(looped(swiglu), inputs, hotpass.compile(routed(swiglu)))
    assert sum("grouped_gemm" in source.name for source in emulated_cuda.sources) >= 5


def assert_matches_loop_for_any_routing(activation, inputs):
    compiled = hotpass.compile(routed(activation), fullgraph=True)
    x, gates, ids, *weights = inputs
    none = torch.where(ids % 3 == 0, len(weights[0]) + ids, ids)
    for routing in (ids, torch.full_like(ids, 1), none):
        assert_as_accurate_as_eager(looped(activation), [x, gates, routing, *weights], compiled)
    assert "hotpass_grouped_gemm" in hotpass.explain(compiled).to_json()


@on_hopper
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_any_activation(name):
    activation, parts = ACTIVATIONS[name]
    assert_matches_loop_for_any_routing(activation, inputs_for("cuda", parts))


@on_hopper
@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": torch.float16},
        {"bias": True},
        {"sizes": (40, 2, 256, 8, 8)},
        {"sizes": (3001, 4, 33, 1096, 520)},
    ],
    ids=["half", "bias", "tiny", "large"],
)
def test_any_layer(settings):
    assert_matches_loop_for_any_routing(swiglu, inputs_for("cuda", 2, **settings))


@on_hopper
def test_weights_in_either_order_at_any_address():
    x, gates, ids, *weights = inputs_for("cuda", 2)

    def shifted(tensor):
        return F.pad(tensor.detach().flatten(), (1, 0))[1:].view(tensor.shape)

    weights = [torch.nn.Parameter(shifted(weight.mT).mT) for weight in weights]
    assert_matches_loop_for_any_routing(swiglu, [shifted(x).requires_grad_(), gates, ids, *weights])


@on_hopper
def test_one_expert_cannot_spoil_another():
    x, gates, ids, *weights = inputs_for("cuda", 2, sizes=(333, 1, 7, 200, 328))
    with torch.no_grad():
        x[ids[:, 0] == 3] = torch.nan
    y = hotpass.compile(routed(swiglu))(x, gates, ids, *weights)
    assert torch.equal(y.isnan().any(1), ids[:, 0] == 3)
    for gradient in torch.autograd.grad(y, weights, y.detach()):
        assert gradient.isnan().flatten(1).any(1).tolist() == [k == 3 for k in range(7)]


@on_hopper
def test_all_gradients_are_the_same_in_every_run():
    inputs = inputs_for("cuda", 2, sizes=(3001, 4, 33, 264, 520), bias=True)
    compiled = hotpass.compile(routed(swiglu))
    trained = [x for x in inputs if x.requires_grad]
    runs = [torch.autograd.grad(compiled(*inputs), trained, inputs[0].detach()) for _ in range(5)]
    for run in runs[1:]:
        torch.testing.assert_close(run, runs[0], rtol=0, atol=0)


@on_hopper
def test_recorded_step_follows_a_new_routing():
    inputs = inputs_for("cuda", 2)
    compiled = hotpass.compile(routed(swiglu))

    def step():
        trained = [x for x in inputs if x.requires_grad]
        return torch.autograd.grad(compiled(*inputs), trained, inputs[0].detach())

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
        with torch.cuda.graph(graph, stream=stream):
            recorded = step()
        inputs[2].random_(3)
        graph.replay()
        torch.testing.assert_close(recorded, step(), rtol=0, atol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_torch_takes_any_number_of_rows(monkeypatch):
    monkeypatch.setenv("HOTPASS_SKIP", "hopper-groups")
    inputs = inputs_for("cuda", 2, sizes=(333, 1, 4, 64, 32))
    assert_as_accurate_as_eager(looped(swiglu), inputs, hotpass.compile(routed(swiglu)))
