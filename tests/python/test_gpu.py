"""What only a real GPU can show."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers.activations
from programs import Maker, assert_as_accurate_as_eager

import hotpass

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def small_llama(dtype):
    config = transformers.LlamaConfig(
        vocab_size=1001,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        attention_dropout=0.0,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config).to("cuda", dtype)


def losses_of(model, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    generator = torch.Generator().manual_seed(1)
    losses = []
    for step in range(steps):
        ids = torch.randint(20, (4, 300 - step), generator=generator).cuda()
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def assert_trains_like_eager():
    model = small_llama(torch.float32)
    compiled = hotpass.compile(copy.deepcopy(model))
    torch.testing.assert_close(losses_of(compiled, 10), losses_of(model, 10), rtol=1e-4, atol=0)


def run_alone(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parent,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )


def test_ptx_for_an_old_card_trains():
    nvrtc = os.environ.get("HOTPASS_TEST_NVRTC12") or pytest.skip("needs NVRTC 12")
    code = "import test_gpu; test_gpu.assert_trains_like_eager()"
    result = run_alone(code, HOTPASS_CUDA_TARGET="compute_61", HOTPASS_NVRTC=nvrtc)
    assert result.returncode == 0, result.stderr


def test_runs_on_the_current_stream():
    compiled = hotpass.compile(lambda x: (x @ x).relu().sum(1))
    x = torch.zeros(64, 64, device="cuda", dtype=torch.bfloat16)
    compiled(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # work on any other stream would come before the fill
        assert compiled(x.fill_(1)).tolist() == [64 * 64] * 64


def test_backward_runs_on_the_stream_of_its_forward():
    compiled = hotpass.compile(lambda x, scale: (x * scale).square().sum())
    x, scale = torch.ones(64, device="cuda", requires_grad=True), torch.full((64,), 2.0).cuda()
    torch.autograd.grad(compiled(x, scale), x)
    tangent = torch.zeros((), device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        x = x.detach().requires_grad_()
        loss = compiled(x, scale)
        torch.cuda._sleep(200_000_000)
        assert torch.autograd.grad(loss, x, tangent.fill_(1))[0].tolist() == [8] * 64


def test_runs_on_a_device_that_is_not_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = torch.randn(64, 64, device="cuda:1")
    torch.testing.assert_close(hotpass.compile(lambda t: t.softmax(1))(x), x.softmax(1))
    assert torch.cuda.current_device() == 0


def test_more_elements_than_32_bits_count():
    compiled = hotpass.compile(lambda x: (x + 1, x.amax(1), x.sum(0, dtype=torch.int32)))
    for rows in (5, 2**21 + 3):
        x = torch.ones(rows, 1024, device="cuda", dtype=torch.int8)
        x[-1] = 7
        plus, peaks, sums = compiled(x)
        assert torch.equal(plus, x + 1)
        assert torch.equal(peaks, x[:, 0])
        assert sums.tolist() == [rows + 6] * 1024


def test_indices_past_what_32_bits_count():
    def move(table, rows):
        table[rows.flip(0)] = table[rows] + 1

    table = torch.zeros(2**21 + 3, 1024, device="cuda", dtype=torch.int8)
    table[-1] = 5
    hotpass.compile(move)(table, torch.tensor([1, -1], device="cuda"))
    assert table[[0, 1, 2, -2, -1]].tolist() == [[n] * 1024 for n in (0, 6, 0, 0, 1)]


def test_a_smaller_step_works_after_running_out_of_memory():
    compiled = hotpass.compile(lambda x: (x @ x.T).relu().sum())
    small = torch.ones(8, 8, device="cuda")
    compiled(small)
    before = torch.cuda.memory_allocated()
    with pytest.raises(torch.OutOfMemoryError):
        compiled(torch.ones(1 << 20, 8, device="cuda"))
    assert compiled(small).item() == 8**3
    assert torch.cuda.memory_allocated() == before


def test_bad_index_names_the_operator_and_the_line(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("""
import torch, hotpass
def look_up(table, ids):
    return torch.nn.functional.embedding(ids, table) + 1
hotpass.compile(look_up)(torch.ones(4, 8, device="cuda"), torch.tensor([1, 4], device="cuda")).cpu()
""")
    result = run_alone(f"import runpy; runpy.run_path({str(script)!r})")
    assert result.returncode != 0
    assert f"index out of range in aten.embedding.default at {script}:4" in result.stderr


def test_deterministic_runs_have_the_same_bits(deterministic):
    model = small_llama(torch.bfloat16)
    runs = [hotpass.compile(copy.deepcopy(model)) for _ in range(2)]
    assert torch.equal(losses_of(runs[0], 5), losses_of(runs[1], 5))
    assert all(map(torch.equal, runs[0].parameters(), runs[1].parameters()))


def test_second_derivative_of_dropout_inside_an_attention_kernel_is_refused():
    def attend(q):
        return F.dropout((q @ q.mT / 8).softmax(-1), 0.5) @ q

    q = Maker("cuda")(2, 2, 64, 64, dtype=torch.bfloat16)
    (slope,) = torch.autograd.grad(hotpass.compile(attend)(q).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="force_eager"):
        slope.sum().backward()


def test_number_on_the_cpu_reaches_a_kernel():
    compiled = hotpass.compile(lambda x, scale: x * scale)
    x = torch.randn(33, device="cuda")
    for scale in (torch.tensor(2.5), torch.tensor(-1.0)):
        assert torch.equal(compiled(x, scale), x * scale)


def exact_gelu(x):
    return x * torch.special.erfc(-x / 2**0.5) / 2


def tanh_gelu(x):
    return x * torch.sigmoid((8 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))


def capped(x):
    return (30 * torch.tanh(x.to(torch.promote_types(x.dtype, torch.float32)) / 30)).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("activation", "reference", "largest"),
    [
        (F.gelu, exact_gelu, torch.inf),
        (lambda x: F.gelu(x, approximate="tanh"), tanh_gelu, 1e12),  # Eager overflows beyond.
        (transformers.activations.NewGELUActivation(), tanh_gelu, 1e12),
        (transformers.activations.FastGELUActivation(), tanh_gelu, 1e12),
        (capped, capped, torch.inf),
    ],
)
def test_activation_of_every_16_bit_value(activation, reference, largest, dtype):
    x = torch.arange(-(2**15), 2**15, device="cuda").short().view(dtype)
    x = x[x.float().abs() < largest].requires_grad_()
    got, exact = hotpass.compile(lambda t: activation(t))(x), reference(x.double())
    for ours, truth in (
        (got, exact),
        [torch.autograd.grad(y, x, torch.ones_like(y))[0] for y in (got, exact)],
    ):
        torch.testing.assert_close(ours, truth.to(dtype), rtol=torch.finfo(dtype).eps, atol=1e-6)


def test_a_written_gelu_has_the_dtype_that_autocast_gives_it(dumped):
    activation, x = transformers.activations.NewGELUActivation(), torch.randn(99, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        got = hotpass.compile(lambda t: activation(t))(x.bfloat16())
        expected = activation(x.bfloat16())
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-6)
    assert "aten.gelu" in dumped("input")


def test_products_with_odd_sizes():
    new = Maker("cuda")
    inputs = [new(*sizes, dtype=torch.bfloat16) for sizes in ((3, 171, 203), (1031, 203), (1031,))]
    assert_as_accurate_as_eager(lambda x, w, b: F.linear(x, w, b).log_softmax(-1), inputs)
