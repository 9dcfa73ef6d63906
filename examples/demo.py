"""Trains a small GPT on Python's own reference manual, eagerly and then with Hotpass."""

import argparse
import copy
import statistics
import sys
import time
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

import hotpass

VOCABULARY = 256  # Tokens are bytes.


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    heads: int
    length: int
    batch: int


SIZES = {
    "cpu": Size(layers=4, width=128, heads=4, length=128, batch=12),
    "cuda": Size(layers=6, width=384, heads=6, length=256, batch=64),
}


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(approximate="tanh"),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (
            part.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for part in self.qkv(self.norm(x)).chunk(3, dim=2)
        )
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, size.width)
        self.positions = nn.Embedding(size.length, size.width)
        self.blocks = nn.ModuleList(Block(size.width, size.heads) for _ in range(size.layers))
        self.head = nn.Sequential(nn.LayerNorm(size.width), nn.Linear(size.width, VOCABULARY))

    def forward(self, ids: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())


@dataclass(frozen=True)
class Run:
    loss: float
    first_step_s: float
    step_s: float


def show_progress(name: str, step: int, steps: int, loss: float) -> None:
    """Redraws the bar on a terminal. A log file gets only the finished one."""
    terminal = sys.stdout.isatty()
    if terminal or step == steps:
        bar = "#" * (30 * step // steps)
        line = f"{name:8}[{bar:30}] {step}/{steps}  loss {loss:.3f} "
        print("\r" * terminal + line, end="\n" * (step == steps), flush=True)


def train(name: str, model: nn.Module, batches: torch.Tensor) -> Run:
    device = batches.device.type
    bfloat16 = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    losses, seconds = [], []
    for batch in batches:
        ids, targets = batch[:, :-1].contiguous(), batch[:, 1:].contiguous()
        began = time.perf_counter()
        with torch.autocast(device, torch.bfloat16, enabled=bfloat16):
            loss = model(ids, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # Waits for the device.
        seconds.append(time.perf_counter() - began)
        show_progress(name, len(losses), len(batches), losses[-1])
    return Run(statistics.fmean(losses[-10:]), seconds[0], statistics.median(seconds[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--device", choices=SIZES, help="default: the GPU, if there is one")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2, because the first step compiles")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no GPU")
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    size = SIZES[device]

    torch.manual_seed(0)
    text = torch.tensor(list("\n".join(topics.values()).encode()))
    windows = text.unfold(0, size.length + 1, 1)
    batches = windows[torch.randint(len(windows), (options.steps, size.batch))].to(device)
    model = GPT(size).to(device)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    where = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    print(f"Training a GPT of {parameters:,} parameters on {len(text):,} bytes, on {where}.\n")

    eager = train("eager", copy.deepcopy(model), batches)
    compiled = train("hotpass", hotpass.compile(model), batches)

    print(f"\n{'':8}{'final loss':>12}{'first step':>13}{'later steps':>14}")
    for name, run in [("eager", eager), ("hotpass", compiled)]:
        print(f"{name:8}{run.loss:12.4f}{run.first_step_s:11.1f} s{run.step_s * 1e3:11.1f} ms")
    print(f"\nHotpass trains at {eager.step_s / compiled.step_s:.2f} times eager's speed.")
    if not abs(compiled.loss - eager.loss) <= 0.05 * eager.loss:
        sys.exit("The losses differ by more than rounding explains.")


if __name__ == "__main__":
    main()
