"""`hotpass ranks`: checks each kind of distributed training against one process."""

import argparse
from typing import Any

MODES = (
    *("ddp", "fsdp1", "fsdp2", "tensor", "zero-1", "zero-2", "zero-3", "bfloat16", "offload"),
    *("replicas", "zero-tensor", "experts"),
)


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "ranks", help="under torchrun, check each kind of distributed training against one process"
    )
    parser.add_argument("--only", nargs="+", choices=MODES, default=MODES, metavar="MODE")
    parser.add_argument("--backend", choices=("nccl", "gloo"), help="default: nccl on GPUs")
    parser.add_argument(
        "--fake",
        type=_at_least(2),
        metavar="N",
        help="be one of N ranks in torch's fake process group, and check the planned peak instead",
    )
    parser.add_argument("--steps", type=_at_least(3), default=10)
    parser.add_argument("--layers", type=_at_least(1), default=4)
    parser.add_argument("--width", type=_at_least(16), help="1024; --fake: 2048; CPU: 64")
    parser.add_argument("--length", type=_at_least(8), help="512; --fake: 2048; CPU: 16")
    parser.add_argument("--timeout", type=_at_least(1), default=300, help="of a collective, in s")
    parser.set_defaults(run=_run)


def _at_least(least: int) -> Any:
    def number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return number


def _run(options: argparse.Namespace) -> None:
    from hotpass._commands.ranks_check import check_modes  # which imports torch

    check_modes(options)
