"""What the examples share: joining the other ranks, text to learn, and a log."""

import argparse
import contextlib
import os
from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
import torch.distributed as dist

VOCABULARY = 260  # the bytes, and a few special tokens
_TEXT = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--steps", type=int, default=30)
    made.add_argument("--layers", type=int, default=4)
    made.add_argument("--width", type=int, default=128, help="a multiple of 128")
    made.add_argument("--batch", type=int, default=4, help="rows on each rank")
    made.add_argument("--length", type=int, default=64, help="of the longest row")
    return made


@contextlib.contextmanager
def ranks() -> Iterator[torch.device]:
    """Joins the processes that torchrun has started, and gives this one's device."""
    if "RANK" not in os.environ:
        raise SystemExit("Start this script with torchrun --standalone --nproc-per-node 2.")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(dist.get_rank())
    yield device
    dist.destroy_process_group()


def sample(options: argparse.Namespace, device: torch.device) -> torch.Tensor:
    """Rows from Python's reference manual, of a length that differs on each rank and call."""
    length = int(torch.randint(options.length // 2, options.length + 1, ()))
    windows = _TEXT.unfold(0, length, 1)
    return windows[torch.randint(len(windows), (options.batch,))].to(device)


def log(step: int, loss: torch.Tensor) -> None:
    total = loss.detach().float().clone()
    dist.all_reduce(total)
    if dist.get_rank() == 0:
        print(f"step {step:3}  loss {total.item() / dist.get_world_size():.3f}", flush=True)
