"""Fine-tunes a pretrained language model eagerly and with Hotpass, and compares the loss curves.

The text is Python's own reference manual. Needs transformers, which downloads the model once.
"""

import argparse
import copy
from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
import transformers
from curves import compare_curves

import hotpass


def train(model: torch.nn.Module, batches: torch.Tensor) -> Iterator[float]:
    """Takes one step for each batch, and yields its loss."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    for ids in batches:
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=48)
    parser.add_argument("--tolerance", type=float, default=0.01, help="the largest gap allowed")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if min(options.steps, options.batch, options.length - 1) < 1:
        parser.error("--steps and --batch must be at least 1, and --length at least 2")

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    text = " ".join(" ".join(topics.values()).split())
    windows = torch.tensor(tokenizer.encode(text, verbose=False)).unfold(0, options.length, 1)
    batches = windows[torch.randint(len(windows), (options.steps, options.batch))]
    batches = batches.to(options.device)

    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.config.use_cache = False
    model.to(options.device).eval()  # Turns dropout off: Hotpass draws other random numbers.
    eager = train(copy.deepcopy(model), batches)
    compiled = train(hotpass.compile(model), batches)
    compare_curves(eager, compiled, options.tolerance)


if __name__ == "__main__":
    main()
