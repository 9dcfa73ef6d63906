"""What flex attention and `varlen_attn` have beyond the kinds in attention_variants.py."""

import itertools
import math

import pytest
import torch
from attention_variants import VARIANTS, check
from emulation import Emulator
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)
from torch.nn.attention.varlen import varlen_attn

import hotpass
from hotpass._runtime import kernels


def heads(device, length=300, count=3):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    return [
        torch.randn(2, 2, length, 32, device=device, dtype=dtype, requires_grad=True)
        for _ in range(count)
    ]


def dense(q, k, v, seen):
    scores = (q.double() @ k.double().mT / math.sqrt(q.size(-1))).masked_fill(~seen, -math.inf)
    is_empty = ~seen.any(-1, keepdim=True)
    return scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0) @ v.double()


def assert_same_training(got, want, inputs):
    tangent = torch.randn_like(got)
    ours = [got, *torch.autograd.grad(got, inputs, tangent)]
    exact = [want, *torch.autograd.grad(want, inputs, tangent.to(want.dtype))]
    for a, b in zip(ours, exact, strict=True):
        assert (a - b).norm() <= 4 * torch.finfo(got.dtype).eps * b.norm() + 1e-5 * b.norm()


def test_only_listed_blocks_count(device):
    """As in torch's kernels. Its eager version reads `mask_mod` alone."""
    counts = torch.tensor([[[1, 0, 2]]], dtype=torch.int32, device=device)
    indices = torch.tensor([[[[2, 0, 0], [1, 1, 1], [2, 0, 1]]]], dtype=torch.int32, device=device)
    mask = BlockMask.from_kv_blocks(counts, indices, seq_lengths=(300, 300))
    seen = torch.tensor([[0, 0, 1], [0, 0, 0], [1, 0, 1]], device=device).bool()
    seen = seen.repeat_interleave(128, 0).repeat_interleave(128, 1)[:300, :300]
    inputs = heads(device)
    got = hotpass.compile(flex_attention)(*inputs, block_mask=mask)
    assert_same_training(got, dense(*inputs, seen), inputs)


def test_score_mod_hides_scores_in_full_blocks(device):
    kept = torch.rand(300, 300, device=device) > 0.5
    mask = create_block_mask(lambda b, h, query, key: query >= key, None, None, 300, 300, device)

    def hide(score, b, h, query, key):
        return torch.where(kept[query, key], score, -math.inf)

    inputs = heads(device)
    got = hotpass.compile(flex_attention)(*inputs, hide, mask)
    assert_same_training(got, dense(*inputs, kept.tril()), inputs)


def test_block_mask_made_in_the_graph(device, dumped):
    def f(q, k, v, labels):
        def sees(b, h, query, key):
            return labels[query] == labels[key]

        mask = create_block_mask(sees, None, None, q.size(2), k.size(2), q.device)
        return flex_attention(q, k, v, block_mask=mask)

    inputs, labels = heads(device), torch.arange(300, device=device) // 110
    got = hotpass.compile(f, fullgraph=True)(*inputs, labels)
    assert_same_training(got, dense(*inputs, labels[:, None] == labels), inputs)
    assert "matmul(" not in dumped("forward")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch refuses this on a CPU")
def test_largest_scores():
    def f(q, k, v):
        return flex_attention(q, k, v, return_aux=AuxRequest(max_scores=True))[1].max_scores

    q, k, v = (x.detach() for x in heads("cuda"))
    want = (q.float() @ k.float().mT / math.sqrt(32)).amax(-1)
    torch.testing.assert_close(hotpass.compile(f)(q, k, v), want)


def test_index_out_of_range_fails_only_where_it_is_seen():
    def f(q, table, reach):
        mask = create_block_mask(lambda b, h, i, j: (i - j).abs() < reach, 1, 1, 300, 300, "cpu")
        attend = hotpass.compile(flex_attention)
        return attend(q, q, q, lambda s, b, h, i, j: s + table[(i - j).abs()], mask)

    (q,), table = heads("cpu", count=1), torch.randn(20)
    assert f(q, table, 20).isfinite().all()
    with pytest.raises(IndexError, match="index out of range"):
        f(q, table, 21)


@pytest.mark.parametrize(
    "name", ["causal, grouped", "flex table", "flex documents", "written bias"]
)
def test_new_length_compiles_nothing(name, device):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    counts = []
    check(
        VARIANTS[name],
        dtype,
        device,
        [300, 417, 257],
        lambda: counts.append(kernels.compiled_count()),
    )
    assert counts[1] == counts[2]  # the second length makes that axis symbolic


@pytest.mark.parametrize("name", ["causal, grouped", "flex vectors", "flex by head"])
@pytest.mark.parametrize("capability", [80, 90])
def test_deterministic_backward_adds_nothing_atomically(
    name, capability, deterministic, monkeypatch
):
    emulator = Emulator(capability)
    monkeypatch.setattr(kernels, "toolchain", lambda device: emulator)
    check(VARIANTS[name], torch.float16, "cpu", [140])
    passes = {source.name for source in emulator.sources if "backward" in source.name}
    assert passes >= {"hotpass_flash_backward_kv", "hotpass_flash_backward_q"}
    assert "hotpass_flash_backward" not in passes


@pytest.mark.parametrize("name", ["flex cap", "flex table", "flex by head", "learned bias"])
def test_card_without_a_kernel_gets_matmuls(name, monkeypatch):
    emulator = Emulator(75)
    monkeypatch.setattr(kernels, "toolchain", lambda device: emulator)
    check(VARIANTS[name], torch.float32, "cpu", [140])
    assert not any(source.is_template for source in emulator.sources)


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (30, 5)])
@pytest.mark.parametrize("key_ends", [None, [0, 60, 64, 64, 330]])
def test_varlen(window, key_ends, device, dumped):
    ends = [0, 70, 70, 200, 300]
    starts = torch.tensor(ends, dtype=torch.int32, device=device)
    key_starts = starts if key_ends is None else starts.new_tensor(key_ends)
    key_ends = key_ends or ends
    seen = torch.zeros(ends[-1], key_ends[-1], dtype=torch.bool, device=device)
    for (top, bottom), (left, right) in zip(
        *map(itertools.pairwise, (ends, key_ends)), strict=True
    ):
        distance = torch.arange(top - bottom, 0)[:, None] - torch.arange(left - right, 0)
        back, ahead = (math.inf if reach < 0 else reach for reach in window)
        seen[top:bottom, left:right] = (distance <= back) & (-distance <= ahead)

    def f(q, k, v, starts, key_starts):
        return varlen_attn(q, k, v, starts, key_starts, 130, 266, window_size=window)

    inputs = heads(device, ends[-1], 1) + heads(device, key_ends[-1], 2)
    got = hotpass.compile(f)(*(x[0].transpose(0, 1) for x in inputs), starts, key_starts)
    assert_same_training(got, dense(*inputs, seen)[0].transpose(0, 1), inputs)
    assert "= attention(" in dumped("forward")
    assert ("region" in dumped("forward")) == (key_ends is not ends)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_failed_trace_is_not_hidden_by_eagers_refusal(fullgraph, monkeypatch):
    def fail(*args, **kwargs):
        raise KeyError("the tracer has failed")

    monkeypatch.setattr("torch._dynamo.output_graph.OutputGraph.compile_and_call_fx_graph", fail)
    q = torch.randn(1, 2, 16, 16, requires_grad=True)
    with pytest.raises(hotpass.CompileError, match="the tracer has failed"):
        hotpass.compile(lambda q: flex_attention(q, q, q), fullgraph=fullgraph)(q)
