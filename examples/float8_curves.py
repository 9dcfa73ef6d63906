"""Trains a small Llama from scratch twice, in bfloat16 and in FP8, and draws both loss curves.

The text is the source of Python's standard library, as bytes. Needs transformers, and a GPU of
compute capability 8.9 or later. A CPU emulates FP8, which is only bearable with small sizes.
"""

import argparse
import math
import sys
import sysconfig
import time
from pathlib import Path

import torch
import transformers

import hotpass

LAST_SHARE = 0.1  # of the steps, over which the final loss is averaged


def read_batches(options: argparse.Namespace) -> torch.Tensor:
    """Shuffled windows of the text. None comes twice unless the text runs out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py"))
    text = bytearray().join(f.read_bytes() for f in files if "site-packages" not in f.parts)
    windows = torch.frombuffer(text, dtype=torch.uint8).unfold(0, options.length, options.length)
    order = torch.randperm(max(len(windows), options.steps * options.batch)) % len(windows)
    chosen = order[: options.steps * options.batch].view(options.steps, options.batch)
    return windows[chosen].to(options.device, torch.long)


def train(options: argparse.Namespace, batches: torch.Tensor, *, float8: bool) -> torch.Tensor:
    """The loss of each step. The weights and the optimizer's state are float32 in both runs."""
    torch.manual_seed(options.seed)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=options.width,
        intermediate_size=options.width * 11 // 4,
        num_hidden_layers=options.layers,
        num_attention_heads=max(options.width // 128, 1),
        use_cache=False,
    )
    with torch.device(options.device):
        model = hotpass.compile(transformers.LlamaForCausalLM(config), float8=float8)
    optimizer = torch.optim.AdamW(model.parameters(), options.rate, (0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / options.steps, 1 - step / options.steps)
    )
    losses, start = [], math.nan
    for ids in batches:
        with torch.autocast(ids.device.type, torch.bfloat16):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
        if len(losses) == 1:  # which compiles
            loss.item()
            start = time.perf_counter()
    curve = torch.stack(losses).cpu()
    milliseconds = 1e3 * (time.perf_counter() - start) / (options.steps - 1)
    print(f"float8={float8}: final loss {final(curve):.4f}, {milliseconds:.1f} ms a step")
    return curve


def final(curve: torch.Tensor) -> float:
    return curve[-math.ceil(LAST_SHARE * len(curve)) :].mean().item()


def draw(curves: dict[str, torch.Tensor], path: Path) -> None:
    """Each point is the mean of a hundredth of the steps."""
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7, 3.5), layout="constrained")
    for (name, curve), style in zip(curves.items(), ("-", "--"), strict=True):
        width = max(len(curve) // 100, 1)
        means = curve.unfold(0, width, width).mean(1)
        steps = width * torch.arange(1, len(means) + 1)
        axes.plot(steps, means, style, label=f"{name}: {final(curve):.4f} at the end")
    axes.set(xlabel="Step", ylabel="Loss, in nats for each byte")
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"steps": 1000, "batch": 16, "length": 512, "width": 2048, "layers": 2}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--rate", type=float, default=3e-4, help="the highest learning rate")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tolerance", type=float, default=0.01, help="of the final loss, relative")
    parser.add_argument("--plot", type=Path, help="an SVG file to draw into; needs matplotlib")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if min(options.steps - 1, options.batch, options.length - 1, options.layers) < 1:
        parser.error("--steps and --length must be at least 2, and --batch and --layers at least 1")
    if options.width < 64 or options.width % 64:
        parser.error("--width must be a multiple of 64")
    return options


def main() -> None:
    options = parse_options()
    torch.manual_seed(options.seed)
    batches = read_batches(options)
    plain, float8 = (train(options, batches, float8=choice) for choice in (False, True))
    if options.plot:
        draw({"bfloat16": plain, "FP8": float8}, options.plot)
    gap = final(float8) / final(plain) - 1
    print(f"FP8 ends {gap:+.2%} from bfloat16.")
    if not abs(gap) <= options.tolerance:
        sys.exit(f"That is more than {options.tolerance:.0%}.")


if __name__ == "__main__":
    main()
