"""Pretrains a small BERT in the manner of cramming (Geiping and Goldstein, 2022).

The model is pre-norm, with a gated MLP, no biases and attention written out by hand. The loss is
taken on the masked rows only, so its size depends on the data. All of it compiles as one graph,
with the options that such a job would give Inductor, and trains in float16 with a gradient scaler.

    python examples/cramming_bert.py --steps 200
"""

import argparse
import math
import os
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import hotpass

VOCABULARY = 257  # the bytes, and the mask
MASK = 256
IGNORED = -100
INDUCTOR_OPTIONS = {
    "max_autotune_gemm": True,
    "permute_fusion": True,
    "shape_padding": True,
    "triton.cudagraphs": True,
}


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Linear(width, 3 * width, bias=False)
        self.merge = nn.Linear(width, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        batch, length, width = x.shape
        q, k, v = self.project(x).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        weights = (q @ k.transpose(-2, -1) / math.sqrt(width // self.heads)).softmax(-1)
        return self.merge((weights @ v).transpose(1, 2).reshape(batch, length, width))


class Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = Attention(width, heads)
        self.mlp_norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, 4 * width, bias=False)
        self.contract = nn.Linear(2 * width, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.attention_norm(x))
        value, gate = self.expand(self.mlp_norm(x)).chunk(2, -1)
        return x + self.contract(value * F.gelu(gate))


class Bert(nn.Module):
    def __init__(self, depth: int, width: int, length: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding(length, width)
        self.layers = nn.ModuleList(Layer(width, max(1, width // 64)) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        for layer in self.layers:
            x = layer(x)
        masked = labels != IGNORED
        logits = F.linear(self.norm(x[masked]), self.tokens.weight)
        return F.cross_entropy(logits, labels[masked])


def masked_batch(text: torch.Tensor, batch: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    starts = torch.randint(len(text) - length, (batch, 1), device=text.device)
    ids = text[starts + torch.arange(length, device=text.device)]
    hidden = torch.rand(ids.shape, device=text.device) < 0.15
    return ids.masked_fill(hidden, MASK), ids.masked_fill(~hidden, IGNORED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--text", type=Path, default=os.__file__, help="any file; it learns bytes")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--depth", type=int, default=4)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--eager", action="store_true", help="do not compile")
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = torch.tensor(list(args.text.read_bytes()), device=device)
    model = Bert(args.depth, args.width, args.length).to(device)
    if not args.eager:
        hotpass.compile(model, fullgraph=True, options=INDUCTOR_OPTIONS)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.98))
    scaler = torch.amp.GradScaler(device)

    for step in range(1, args.steps + 1):
        with torch.autocast(device, torch.float16):
            loss = model(*masked_batch(text, args.batch, args.length))
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if step == 1 or step % 10 == 0:
            print(f"step {step:4d}  loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
