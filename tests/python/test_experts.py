"""Mixtures of experts: `hotpass.moe`, and the experts of transformers."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from frontend import graphs
from programs import BF16, Maker, assert_as_accurate_as_eager, results_and_gradients

import hotpass
from hotpass import moe


def looped(x, scores, ids, first, first_bias, second, second_bias):
    y, gates = 0 * x, scores.softmax(-1)
    for expert in range(len(first)):
        tokens, choice = torch.where(ids == expert)
        up, gate = F.linear(x[tokens], first[expert], first_bias[expert]).chunk(2, -1)
        rows = F.linear(F.silu(gate) * up, second[expert], second_bias[expert])
        y = y.index_add(0, tokens, rows * gates[tokens, choice, None])
    return y


def layer_and_inputs(device, dtype, experts=5, k=2, width=13, hidden=7):
    layer = moe.GLUMLP(width, hidden, experts, k, bias=True).to(device, dtype)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=width**-0.5)
    new = Maker(device)
    return layer, [
        new(150, width, dtype=dtype),
        new(150, k, dtype=dtype),
        new.integers(experts, 150, k),
    ]


def assert_matches_loop(layer, inputs, run):
    def ours(x, scores, ids, *weights):
        return run(x, scores.softmax(-1), ids)

    assert_as_accurate_as_eager(looped, [*inputs, *layer.parameters()], ours)


@pytest.mark.parametrize(
    "compile", [lambda layer: layer, hotpass.compile], ids=["eager", "compiled"]
)
@pytest.mark.parametrize(
    "shape",
    [{"dtype": torch.float32}, {"dtype": BF16, "experts": 256, "k": 9, "width": 32, "hidden": 16}],
    ids=["odd", "many"],
)
def test_layer_matches_a_loop_for_any_routing(shape, compile, device):
    layer, (x, scores, ids) = layer_and_inputs(device, **shape)
    run = compile(layer)
    none = torch.where(ids % 3 == 0, layer.num_experts + ids, ids)
    for routing in (ids, torch.full_like(ids, 1), none):
        assert_matches_loop(layer, [x, scores, routing], run)
    assert graphs() <= 1


def test_routing_as_cuda(emulated_cuda):
    ids = torch.randint(0, 9, (101, 3))
    ordered, order, ends = hotpass.compile(moe.flatten_sort_count)(ids, 7)
    assert torch.equal(order, ids.flatten().clamp(max=7).argsort(stable=True))
    assert torch.equal(ordered, ids.flatten()[order])
    assert torch.equal(ends, ids.flatten().bincount()[:7].cumsum(0))


@pytest.mark.parametrize("compile", [lambda f: f, hotpass.compile], ids=["eager", "compiled"])
def test_id_below_zero_is_an_error(compile):
    with pytest.raises(RuntimeError, match="below zero"):
        compile(moe.flatten_sort_count)(torch.tensor([[0, 1], [-1, 2]]), 3)


def assert_chooses_as_a_stable_sort(device):
    special = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 0.5, 0.5, -0.5, -0.5])
    x = torch.cat([special.expand(37, -1), torch.randn(37, 25)], 1)
    x = x.gather(1, torch.rand(37, 33).argsort())
    choose = hotpass.compile(lambda x: (x.topk(8), x.mT.bfloat16().topk(3, 0, largest=False)))
    wanted = x.sort(descending=True, stable=True), x.mT.bfloat16().sort(dim=0, stable=True)
    wanted = [t[:, :8] for t in wanted[0]], [t[:3] for t in wanted[1]]
    torch.testing.assert_close(
        choose(x.to(device)), wanted, rtol=0, atol=0, equal_nan=True, check_device=False
    )


def test_top_k_as_cuda(emulated_cuda, dumped):
    assert_chooses_as_a_stable_sort("cpu")
    assert "aten.topk" not in dumped("forward-plan")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_top_k_on_a_gpu():
    assert_chooses_as_a_stable_sort("cuda")


@pytest.mark.parametrize("kind", [moe.MLP, moe.GLUMLP])
@pytest.mark.parametrize(
    "bias", [torch.nn.ReLU(), F.relu, "yes"], ids=["module", "function", "text"]
)
def test_bias_that_is_not_a_bool_is_an_error(kind, bias):
    with pytest.raises(TypeError, match="bias must be True or False"):
        kind(4, 8, 3, 2, bias)


def test_rows_come_back_in_their_own_order():
    x, weights = torch.randn(6, 4), torch.randn(3, 4, 5)
    ids = torch.randint(0, 3, (6, 2))
    y = moe.parallel_linear(x, weights, 2, *moe.flatten_sort_count(ids, 3))
    torch.testing.assert_close(y, torch.einsum("ti,tkio->tko", x, weights[ids]).flatten(0, 1))
    with pytest.raises(ValueError, match=r"inputs must be \(6, 4\)"):
        moe.parallel_linear(x[1:], weights, 2, *moe.flatten_sort_count(ids, 3))


def test_no_copy_of_the_tokens_and_no_output_is_saved():
    layer = hotpass.compile(moe.MLP(64, 8, 4, 3))
    new, saved = Maker("cpu"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(new(50, 64), new(50, 3), new.integers(4, 50, 3))
    assert max(t.numel() for t in saved) < 50 * 3 * 64
    assert list(layer.state_dict()) == ["experts.weight", "output_experts.weight"]


MODELS = [
    ("Mixtral", "eager"),
    ("Qwen3Moe", "grouped_mm"),
    ("Olmoe", "hotpass"),
    ("GraniteMoe", "batched_mm"),
    ("GptOss", "eager"),
]


def stock_model(name, implementation, device):
    config = getattr(hf, f"{name}Config")(
        **dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 2),
        **dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size"], 32),
        **dict.fromkeys(["num_experts", "num_local_experts"], 4),
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
        head_dim=16,
        num_experts_per_tok=2,
        vocab_size=64,
        use_cache=False,
        output_router_logits=name != "GraniteMoe",  # whose auxiliary loss fails in eager
        experts_implementation=implementation,
    )
    return getattr(hf, f"{name}ForCausalLM")(config).to(device)


@pytest.mark.parametrize(("name", "implementation"), MODELS)
def test_stock_model_is_one_graph(name, implementation, device):
    model = stock_model(name, implementation, device)
    eager = copy.deepcopy(model)
    eager.set_experts_implementation("eager")
    hotpass.compile(model, fullgraph=True)
    for length in (9, 14):
        ids = torch.randint(1, 64, (3, length), device=device)
        got, want = (
            results_and_gradients(
                lambda *_, net=net, ids=ids: net(ids, labels=ids).loss, [*net.parameters()]
            )
            for net in (model, eager)
        )
        torch.testing.assert_close(got, want)
    assert graphs() == 1


def test_float32_weights_under_autocast(device, dumped):
    model = stock_model("Mixtral", "eager", device)
    eager = copy.deepcopy(model)
    hotpass.compile(model, fullgraph=True)
    is_hopper = device == "cuda" and torch.cuda.get_device_capability() == (9, 0)

    def loss_of(net, ids):
        with torch.autocast(device, BF16):
            loss = net(ids, labels=ids).loss
        loss.backward()
        return loss

    for step, ids in enumerate(torch.randint(1, 64, (3, 4, 32), device=device)):
        with no_waiting() if is_hopper and step > 0 else contextlib.nullcontext():
            got = loss_of(model, ids)
        torch.testing.assert_close(got, loss_of(eager, ids), rtol=torch.finfo(BF16).eps, atol=0)
    assert graphs() == 1
    assert "bincount" not in dumped("forward-plan")  # of the auxiliary loss
    assert all(parameter.grad.dtype == torch.float32 for parameter in model.parameters())


@contextlib.contextmanager
def no_waiting():
    """Makes it an error for the host to wait for the GPU."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
