"""`hotpass opt`: runs the core on a file of IR."""

import argparse
import codecs
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from hotpass._commands import CommandError

if TYPE_CHECKING:
    from hotpass import _core

_MOST_BYTES = 128 << 20
_LONGEST_MESSAGE = 1000  # it may quote a name of any length
_MOST_GPUS = 128  # as in the parser


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("opt", help="run passes on IR, and print IR or generated code")
    parser.add_argument("file", help="text IR, or - for standard input")
    parser.add_argument(
        "--passes",
        type=lambda names: [name for name in re.split(r"[,\s]+", names) if name],
        metavar="A,B",
        help="the passes to run, in order (default: all)",
    )
    parser.add_argument(
        "--emit",
        choices=("ir", "plan", "code"),
        default="ir",
        help="the IR after the passes, or go on to the plan or to the kernels (default: ir)",
    )
    gpu = parser.add_argument_group("the devices to compile for, which need not be present")
    gpu.add_argument("--capability", type=_positive, default=90, help="90 is sm_90 (default)")
    gpu.add_argument("--multiprocessors", type=_positive, default=132, help="default: 132")
    gpu.add_argument(
        "--vector-bytes",
        type=int,
        choices=(16, 32, 64),
        default=32,
        help="of the CPU (default: 32)",
    )
    parser.add_argument("--deterministic", action="store_true", help="as under torch's setting")
    parser.add_argument("--float8", action="store_true", help="as under float8=True")
    parser.set_defaults(run=_run)


def _positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 10_000:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 9999")
    return int(text)


def _run(options: argparse.Namespace) -> None:
    from hotpass import _core

    gpu = _core.Target(True, options.capability, options.multiprocessors)
    targets = dict.fromkeys(range(_MOST_GPUS), gpu)
    targets[-1] = _core.Target(False, vector_bytes=options.vector_bytes)
    settings = _core.Options(
        targets, deterministic=options.deterministic, verify=True, float8=options.float8
    )
    try:
        text = _read(options.file)
        if options.emit == "ir" or options.passes is not None:
            text = _core.run_passes(text, settings, options.passes)
        if options.emit != "ir":
            text = "\n".join(_sections(_core.Compilation(text, settings), options.emit))
    except RuntimeError as error:
        raise CommandError(f"{options.file}: {str(error)[:_LONGEST_MESSAGE]}") from None
    sys.stdout.write(text)


def _read(name: str) -> str:
    with open(sys.stdin.fileno() if name == "-" else name, "rb", closefd=name != "-") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        line = data.count(b"\n") + 1
        raise RuntimeError(f"line {line}: the text is longer than {_MOST_BYTES >> 20} MiB")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = "utf-16" if is_wide else "utf-8"
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise RuntimeError(f"line {line}: this is not {encoding.upper()} text") from None


def _sections(compilation: "_core.Compilation", emit: str) -> Iterator[str]:
    programs = {"forward": compilation.forward()}
    if (likely := compilation.likely_missing) is not None:
        programs["backward"] = compilation.backward([False] * len(likely))
    for half, program in programs.items():
        if emit == "plan":
            yield f"=== {half}\n{program.listing}"
        else:
            yield from (f"=== {half}: {name}\n{code}" for name, code in program.sources().items())
