"""Kinds of attention, each in every spelling that can state it, and a reference for all."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import hotpass

BATCH, HEADS = 2, 2


@dataclass(frozen=True)
class Variant:
    """`score` and `mask` take the captured tensors after their usual arguments. They are written
    so that they work both on single positions and on positions that broadcast."""

    spelling: str  # flex, sdpa or written
    mask: Callable | None = None
    score: Callable | None = None
    captures: Callable = lambda queries, keys: []
    widths: tuple[int, int] = (64, 64)
    key_heads: int = HEADS
    more_keys: int = 0
    has_sinks: bool = False
    gives_lse: bool = False
    block: int = 128

    def inputs(self, length, dtype, device):
        keys = length + self.more_keys
        sizes = [(length, HEADS, 0), (keys, self.key_heads, 0), (keys, self.key_heads, 1)]
        heads = [torch.randn(BATCH, rows, count, self.widths[k]) for rows, count, k in sizes]
        tensors = [x.to(dtype) for x in heads] + self.captures(length, keys)
        tensors += [torch.randn(HEADS)] * self.has_sinks
        return [x.to(device).requires_grad_(x.is_floating_point()) for x in tensors]

    def reference(self, q, k, v, *captured):
        """Every score in memory. A query that sees nothing gives zero."""
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        logits = self._logits(q, k, captured)
        is_empty = (logits == -math.inf).all(-1, keepdim=True)
        logits = logits.masked_fill(is_empty, 0)
        weights = logits.softmax(-1).masked_fill(is_empty, 0)[..., : k.size(2)]
        out = weights.to(v.dtype) @ _repeated(v)
        return (out, logits.logsumexp(-1)) if self.gives_lse else (out,)

    def function(self):
        """The attention as a user would spell it, for compiling."""

        def f(q, k, v, *captured, block_mask=None):
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            return getattr(self, f"_{self.spelling}")(q, k, v, captured, block_mask)

        return f

    def block_mask(self, q, k, v, *captured):
        if self.spelling != "flex" or self.mask is None:
            return None
        sizes = BATCH, HEADS, q.size(1), k.size(1)
        return create_block_mask(
            lambda b, h, q, k: self.mask(b, h, q, k, *captured), *sizes, q.device, self.block
        )

    def _flex(self, q, k, v, captured, block_mask):
        score = self.score and (lambda *given: self.score(*given, *captured))
        request = AuxRequest(lse=self.gives_lse)
        out, more = flex_attention(q, k, v, score, block_mask, enable_gqa=True, return_aux=request)
        return (out, more.lse) if self.gives_lse else (out,)

    def _sdpa(self, q, k, v, captured, _):
        at = _positions(q, k)
        mask = self.mask and self.mask(*at, *captured)
        if self.score:
            bias = self.score(0, *at, *captured).to(q.dtype)
            mask = bias if mask is None else bias.where(mask, -math.inf)
        return (F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True),)

    def _written(self, q, k, v, captured, _):
        logits = self._logits(q, k, captured)
        if self.has_sinks:
            weights = (logits - logits.max(-1, keepdim=True).values).softmax(-1)[..., :-1]
        else:
            weights = logits.softmax(-1)
        return (weights.to(v.dtype) @ _repeated(v),)

    def _logits(self, q, k, captured):
        at = _positions(q, k)
        scores = q @ _repeated(k).mT / math.sqrt(q.size(-1))
        scores = scores.to(torch.promote_types(q.dtype, torch.float32))
        if self.score:
            scores = self.score(scores, *at, *captured)
        if self.mask:
            scores = scores.masked_fill(~self.mask(*at, *captured), -math.inf)
        if not self.has_sinks:
            return scores
        return torch.cat([scores, captured[-1].view(-1, 1, 1).expand(*scores.shape[:3], 1)], -1)


def _repeated(x):
    return x[:, :, None].expand(-1, -1, HEADS // x.size(1), -1, -1).flatten(1, 2)


def _positions(q, k):
    sizes = *q.shape[:3], k.size(2)
    return [
        torch.arange(size, device=q.device).view([-1 if other == axis else 1 for other in range(4)])
        for axis, size in enumerate(sizes)
    ]


def causal(b, h, q, k, *_):
    return k <= q


def window(b, h, q, k, *_):
    return (k <= q + 3) & (q - k < 70)


def strictly_past(b, h, q, k, *_):
    return k < q - 130


def prefix(b, h, q, k, lengths, *_):
    return (k <= q) | (k < lengths[b])


def same_label(b, h, q, k, labels, *_):
    return (labels[b, q] == labels[b, k]) & (k <= q)


def by_head(b, h, q, k, *_):
    return (q // 128 + k // 128 + h) % 2 == 0


def padding(b, h, q, k, lengths, *_):
    return k < lengths[b]


def from_memory(b, h, q, k, seen):
    return seen[q, k]


def soft_cap(s, b, h, q, k, *_):
    return 2 * torch.tanh(s / 2)


def alibi(s, b, h, q, k, powers):
    return s - (q - k).abs() / (1 << powers[h])


def learned_bias(s, b, h, q, k, *captured):
    return s + captured[-1][h, q, k]


def relative_bias(s, b, h, q, k, table):
    return s + table[h, (q - k).clamp(-20, 20) + 20]


def by_key_and_by_query(s, b, h, q, k, of_keys, of_queries):
    return (s + of_keys[b, k]) * of_queries[q]


def scaled_by_buffer(s, b, h, q, k, scale):
    return s * scale


def lowest_where_padded(s, b, h, q, k, lengths):
    return s + torch.where((k < lengths[b]) & (k <= q), 0, torch.finfo(torch.float32).min)


def lengths(queries, keys):
    return [torch.tensor([keys - 9, 20])]


def one_is_empty(queries, keys):
    return [torch.tensor([keys - 9, 0])]


def labels(queries, keys):
    return [(torch.rand(BATCH, queries) < 0.02).cumsum(1) % 3]


def matrix(queries, keys):
    return [torch.randn(HEADS, queries, keys)]


VARIANTS = {
    "plain": Variant("sdpa"),
    "causal, grouped": Variant("sdpa", causal, widths=(128, 128), key_heads=1),
    "window, narrow": Variant("sdpa", window, widths=(40, 40)),
    "empty rows, odd width": Variant("sdpa", strictly_past, widths=(72, 72)),
    "padding, more keys": Variant("sdpa", padding, captures=one_is_empty, more_keys=77),
    "few keys": Variant("sdpa", widths=(80, 80), more_keys=-100),
    "latent": Variant("sdpa", causal, widths=(192, 128)),
    "wide values": Variant("sdpa", causal, widths=(24, 96)),
    "wide": Variant("sdpa", window, widths=(256, 256), key_heads=1),
    "widest": Variant("sdpa", causal, widths=(512, 512), key_heads=1),
    "mask in memory": Variant("sdpa", from_memory, captures=lambda *n: [torch.rand(n) < 0.5]),
    "learned bias": Variant("sdpa", padding, learned_bias, lambda *n: lengths(*n) + matrix(*n)),
    "flex": Variant("flex", gives_lse=True),
    "flex documents": Variant("flex", same_label, captures=labels, widths=(128, 128)),
    "flex prefix, small blocks": Variant("flex", prefix, captures=lengths, block=64),
    "flex by head": Variant("flex", by_head, key_heads=1, gives_lse=True),
    "flex cap": Variant("flex", causal, soft_cap, widths=(160, 160), block=256),
    "flex alibi": Variant("flex", strictly_past, alibi, lambda *n: [torch.tensor([3, 5])]),
    "flex table": Variant("flex", None, relative_bias, lambda *n: [torch.randn(HEADS, 41)]),
    "flex wide bias": Variant(
        "flex", prefix, learned_bias, lambda *n: lengths(*n) + matrix(*n), widths=(200, 56)
    ),
    "flex vectors": Variant(
        "flex", window, by_key_and_by_query, lambda q, k: [torch.randn(BATCH, k), torch.rand(q)]
    ),
    "written cap": Variant("written", causal, soft_cap, widths=(128, 128), key_heads=1),
    "written bias": Variant("written", None, learned_bias, matrix, widths=(32, 32)),
    "written scale": Variant("written", None, scaled_by_buffer, lambda *n: [torch.tensor(0.7)]),
    "written lowest": Variant("written", None, lowest_where_padded, one_is_empty),
    "written sinks": Variant("written", strictly_past, has_sinks=True),
    "written sinks and cap": Variant("written", window, soft_cap, has_sinks=True),
}


def _results(f, inputs, tangents=None, **named):
    outputs = f(*inputs, **named)
    tangents = tangents or [torch.randn(y.shape, device=y.device).bfloat16() for y in outputs]
    learned = [x for x in inputs if x.requires_grad]
    like = [t.to(y.dtype) for t, y in zip(tangents, outputs, strict=True)]
    return [*outputs, *torch.autograd.grad(outputs, learned, like)], tangents


def check(variant, dtype, device, lengths, after_each=lambda: None):
    """Each result and gradient must be about as close to float64 as the reference is in `dtype`."""
    compiled = hotpass.compile(variant.function(), fullgraph=True)
    for length in lengths:
        inputs = variant.inputs(length, dtype, device)
        wide = [x.detach().double().requires_grad_() if x.requires_grad else x for x in inputs]
        exact, tangents = _results(variant.reference, wide)
        eager, _ = _results(variant.reference, inputs, tangents)
        ours, _ = _results(compiled, inputs, tangents, block_mask=variant.block_mask(*inputs))
        for number, (got, plain, want) in enumerate(zip(ours, eager, exact, strict=True)):
            # A gradient of few elements is a sum that cancels, so its error is left to chance.
            slack = torch.finfo(dtype).eps * (
                want.norm() if want.numel() > 100 else 4 * length**0.5
            )
            error, allowed = (got - want).norm(), 2 * (plain - want).norm() + 2 * slack
            assert error <= allowed, f"result {number}: {error:.3g} of {want.norm():.3g}"
        after_each()
