"""`nn.MultiheadAttention` reaches the core as our attention operator."""

import re

import pytest
import torch
from frontend import assert_same_step, twins
from torch import nn


class SelfAttention(nn.Module):
    def __init__(self, dropout=0.0, **settings):
        super().__init__()
        self.attention = nn.MultiheadAttention(32, 2, dropout, **settings)

    def forward(self, x, padding=None, mask=None):
        return self.attention(x, x, x, padding, need_weights=False, attn_mask=mask)[0]


@pytest.mark.parametrize("batch_first", [False, True])
def test_padded_and_masked_rows_use_our_operator(batch_first, texts):
    eager, compiled = twins(SelfAttention(batch_first=batch_first))
    for rows, length in ((3, 7), (4, 9)):
        x = torch.randn(rows, length, 32) if batch_first else torch.randn(length, rows, 32)
        padding = torch.arange(length) >= torch.randint(1, length, (rows, 1))
        causal = torch.ones(length, length, dtype=torch.bool).triu(1)
        assert_same_step(compiled, eager, x, padding, causal if batch_first else None)
    assert len(texts) == 1
    assert "hotpass.attention_backward" in texts[0]


def test_weights_that_are_asked_for_and_dropped_are_not_computed(dumped):
    class ByDefault(SelfAttention):
        def forward(self, x):
            return self.attention(x, x, x)[0]

    eager, compiled = twins(ByDefault())
    assert_same_step(compiled, eager, torch.randn(40, 3, 32))
    assert "= attention(" in dumped("forward")
    assert "aten.bmm" not in "".join(re.findall(r"= matmul\(.*", dumped("forward")))


def test_dropout_that_may_be_recomputed_draws_eagers_numbers(device):
    dtype = torch.float16 if device == "cuda" else torch.float32
    x, results = torch.randn(16, 2, 32, device=device, dtype=dtype), []
    for model in twins(SelfAttention(0.5).to(device, dtype)):
        torch.manual_seed(1)
        with torch.no_grad():
            results.append(model(x))
    torch.testing.assert_close(*results)
