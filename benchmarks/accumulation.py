#!/usr/bin/env python3
"""Tokens a second for Qwen2.5 in bfloat16 at length 1024, with gradient accumulation.

Each model has its published shape and random weights. Micro-batches add into the gradients that
earlier ones left. The update, which is clipping and fused AdamW, is timed apart. The rate counts
one update for every `--tokens`. `--no-update` leaves it out, and its state with it.

`model` compiles the model, which returns its logits. `loss` compiles a function that returns only
the loss. On a CPU the models keep their structure at a smaller size.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers as hf

import hotpass

LENGTH = 1024


class Size(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    key_value_heads: int
    vocabulary: int
    is_tied: bool
    rows: int  # of a micro-batch


SIZES = {
    "0.5B": Size(24, 896, 4864, 14, 2, 151936, True, 16),
    "1.5B": Size(28, 1536, 8960, 12, 2, 151936, True, 8),
    "7B": Size(28, 3584, 18944, 28, 4, 152064, False, 4),
}


def build(size: Size, device: str) -> torch.nn.Module:
    config = hf.Qwen2Config(
        num_hidden_layers=size.layers,
        hidden_size=size.width,
        intermediate_size=size.hidden,
        num_attention_heads=size.heads,
        num_key_value_heads=size.key_value_heads,
        vocab_size=size.vocabulary,
        tie_word_embeddings=size.is_tied,
        use_cache=False,
    )
    torch.manual_seed(0)
    with torch.device(device):
        return hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def loss_function(model: torch.nn.Module, mode: str) -> Callable[[torch.Tensor], Any]:
    forward = hotpass.compile(model) if mode == "model" else model

    def loss(ids: torch.Tensor) -> Any:
        return forward(input_ids=ids, labels=ids).loss

    return hotpass.compile(loss) if mode == "loss" else loss


def seconds(work: Callable[[], Any], device: str, least: float) -> float:
    """For each call, when calls follow each other for at least so long."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None

    def timed(count: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(count):
            work()
        wait()
        return (time.perf_counter() - start) / count

    return timed(int(least / timed(1)) + 1)


def micro_step(size: Size, mode: str, device: str) -> tuple[torch.nn.Module, Callable[[], None]]:
    """A model, and forward and backward for one micro-batch, compiled and warmed up."""
    model = build(size, device)
    loss = loss_function(model, mode)
    ids = torch.randint(size.vocabulary, (size.rows, LENGTH), device=device)

    def step() -> None:
        (loss(ids) / 32).backward()

    for _ in range(20):  # Hotpass has timed its choices by then.
        step()
    return model, step


def measure(name: str, mode: str, args: argparse.Namespace) -> str:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    size = SIZES[name]
    if device == "cpu":
        size = size._replace(layers=2, width=8 * size.heads, hidden=128, vocabulary=4096, rows=1)
    model, step = micro_step(size, mode, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    updating = 0.0 if args.no_update else (update(), seconds(update, device, 0))[1]
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    stepping = seconds(step, device, args.seconds)
    rate = args.tokens / (args.tokens / (size.rows * LENGTH) * stepping + updating)
    peak = torch.cuda.max_memory_allocated() / 2**30 if device == "cuda" else float("nan")
    return f"{name:5} {mode:6} {1e3 * stepping:9.1f} {1e3 * updating:10.1f} {rate:9.0f} {peak:9.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    modes = ["eager", "model", "loss"]
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes[1:])
    parser.add_argument("--tokens", type=int, default=1 << 19, help="for each update")
    parser.add_argument("--seconds", type=float, default=2.0, help="to time each for")
    parser.add_argument("--no-update", action="store_true")
    args = parser.parse_args()
    print("model mode    micro_ms  update_ms  tokens/s  peak_gib")
    for name in args.sizes:
        for mode in args.modes:
            print(measure(name, mode, args), flush=True)
            torch.compiler.reset()


if __name__ == "__main__":
    main()
