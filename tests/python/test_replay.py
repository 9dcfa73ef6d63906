"""Steps that are replayed as CUDA graphs behave as those that are launched one kernel at a time."""

import copy
import threading

import pytest
import torch
from test_gpu import small_llama

import hotpass

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def replayed(compiled):
    graphs = getattr(compiled, "forward", compiled)._hotpass_history.graphs
    runners = [r for g in graphs for r in (g.executable.prepare(), g.executable.likely_backward())]
    return sum(runner.replayed for runner in runners if runner)


def chain(x, weights, scale):
    for weight in weights:
        x = (x @ weight * scale).sign()
    return x


def signs(*sizes):
    return torch.randn(*sizes, device="cuda").sign().bfloat16()


def test_outputs_stay_valid_as_data_sizes_and_numbers_change():
    compiled = hotpass.compile(chain)
    weights = [signs(64, 64) for _ in range(8)]
    memory = signs(50, 64)
    kept = []
    for step in range(60):
        x, scale = memory.copy_(signs(50, 64))[: 50 - step % 3], torch.tensor(step % 5 - 2.5)
        weights[3].neg_()
        if step == 40:
            weights[5] = signs(64, 64)
        kept.append((compiled(x, weights, scale), chain(x, weights, scale)))
    assert replayed(compiled) > 0
    assert all(torch.equal(*pair) for pair in kept)


def test_follows_the_current_stream():
    compiled = hotpass.compile(chain)
    x, weights, scale = signs(50, 64), [signs(64, 64) for _ in range(8)], torch.tensor(1.0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(12):
            torch.cuda._sleep(20_000_000)  # work on any other stream would come before the change
            assert torch.equal(compiled(x.neg_(), weights, scale), chain(x, weights, scale))
    assert replayed(compiled) > 0


def test_may_itself_be_captured():
    compiled = hotpass.compile(chain)
    x, weights, scale = signs(50, 64), [signs(64, 64) for _ in range(8)], torch.tensor(1.0)
    for _ in range(12):
        compiled(x, weights, scale)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = compiled(x, weights, scale)
    x.neg_()
    graph.replay()
    assert torch.equal(result, chain(x, weights, scale))


@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_accumulated_gradients_have_the_same_bits(dropout, deterministic, monkeypatch):
    def train(model):
        torch.manual_seed(1)
        torch._dynamo.reset()
        optimizer = torch.optim.SGD(hotpass.compile(model).parameters(), lr=0.1)
        for step in range(24):
            batches = [torch.randint(20, (2, n), device="cuda") for n in (100 + step % 2, 64)]
            losses = [model(input_ids=ids, labels=ids).loss for ids in batches]
            for loss in losses:
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return replayed(model)

    first = small_llama(torch.bfloat16)
    for layer in first.model.layers:
        layer.self_attn.attention_dropout = dropout
    second = copy.deepcopy(first)
    assert train(first) > 0
    monkeypatch.setenv("HOTPASS_SKIP", "replay")
    assert train(second) == 0
    assert all(map(torch.equal, first.parameters(), second.parameters()))


def test_attention_follows_a_mask_and_a_seed_that_move():
    def layers(x, mask):
        for _ in range(6):
            x = torch.nn.functional.scaled_dot_product_attention(x, x, x, mask[:, None, None], 0.2)
            x = x * 0.5 + 0.125
        return x.float().sum((1, 3))

    def run(compiled, mask):
        x.grad = None
        torch.manual_seed(int(mask.sum()))
        result = compiled(x, mask)
        result.square().sum().backward()
        return result.detach().cpu(), x.grad.cpu()

    x = torch.randn(2, 64, 100, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    lengths = torch.arange(60, device="cuda").view(30, 2, 1) + 20
    masks = [torch.arange(100, device="cuda") < length for length in lengths]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOTPASS_SKIP", "replay")
        launched = hotpass.compile(layers)
        expected = [run(launched, mask) for mask in masks]
    torch._dynamo.reset()
    compiled, clutter = hotpass.compile(layers), []
    for mask, wanted in zip(masks, expected, strict=True):
        clutter.append(torch.zeros(1, device="cuda"))
        assert all(map(torch.equal, run(compiled, mask), wanted))
    assert replayed(launched) == 0
    assert replayed(compiled) > 0 or torch.cuda.get_device_capability() != (9, 0)


def test_grouped_gemms_join_cuda_graphs():
    layer = hotpass.moe.GLUMLP(64, 32, 4, 2).to("cuda", torch.bfloat16)
    x, gates = (torch.randn(50, width, device="cuda", dtype=torch.bfloat16) for width in (64, 2))
    routings = [torch.randint(4, (50, 2), device="cuda") for _ in range(12)]
    with torch.no_grad():
        expected = [layer(x, gates, ids).cpu() for ids in routings]
        compiled = hotpass.compile(layer)
        for ids, wanted in zip(routings, expected, strict=True):
            torch.testing.assert_close(compiled(x, gates, ids).cpu(), wanted, atol=2e-2, rtol=2e-2)
    assert replayed(compiled) > 0


def test_aten_calls_join_cuda_graphs():
    def layers(x, weights):
        for weight in weights:
            x, order = (x @ weight).sign().sort(stable=True)
            x = x + order % 2 + torch.logcumsumexp(x.float(), 0).sign().to(x.dtype)
        return x

    compiled, weights = hotpass.compile(layers), [signs(64, 64) for _ in range(6)]
    for step in range(20):
        x, before = signs(50, 64), replayed(compiled) if step else 0
        assert torch.equal(compiled(x, weights), layers(x, weights))
        torch.cuda.empty_cache() if step == 10 else None
    assert replayed(compiled) - before >= 24


def test_float32_gemms_follow_the_precision_setting(monkeypatch):
    def layers(x, weight):
        for _ in range(6):
            x = (x @ weight).tanh()
        return x

    compiled = hotpass.compile(layers)
    x, weight = torch.randn(256, 256, device="cuda"), torch.randn(256, 256, device="cuda") / 16
    exact = layers(x.double(), weight.double())
    for allowed in (False, True, False):
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", allowed)
        for _ in range(10):
            error = (compiled(x, weight) - exact).abs().max().item()
            assert 2e-5 < error < 1e-2 if allowed else error < 2e-5
    assert replayed(compiled) > 0


@pytest.mark.parametrize("habit", ["synchronize", "item", "pin_memory"])
def test_another_thread_neither_breaks_captures_nor_turns_them_off(habit):
    def work():
        while not done.is_set():
            try:
                if habit == "synchronize":
                    torch.cuda.synchronize()
                elif habit == "item":
                    assert torch.ones(9, device="cuda").sum().item() == 9
                else:
                    torch.ones(1 << 16).pin_memory().cuda(non_blocking=True)
            except Exception as error:
                errors.append(error)

    compiled = hotpass.compile(chain)
    x, weights, scale = signs(50, 64), [signs(64, 64) for _ in range(8)], torch.tensor(1.0)
    compiled(x, weights, scale)
    done, errors, thread = threading.Event(), [], threading.Thread(target=work)
    thread.start()
    try:
        for _ in range(60):
            assert torch.equal(compiled(x.neg_(), weights, scale), chain(x, weights, scale))
    finally:
        done.set()
        thread.join()
    assert errors == []
    assert replayed(compiled) > 0
