"""The `hotpass` command. Each subcommand is a parser whose `run` default does the work."""

import argparse
import sys
from collections.abc import Sequence

from hotpass._commands import CommandError, doctor, opt, ranks, run
from hotpass._support import disk_cache
from hotpass._version import __version__


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        options.run(options)
    except (CommandError, *options.expected) as error:
        print(f"hotpass: {error}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("hotpass", description="A compiler for PyTorch training.")
    parser.add_argument("--version", action="version", version=f"hotpass {__version__}")
    commands = parser.add_subparsers(title="commands", required=True)
    parser.set_defaults(expected=[OSError])  # the errors that need no traceback
    for command in (doctor, run, ranks, opt):
        command.add_parser(commands)

    cache = commands.add_parser("cache", help="manage the compiled code kept on disk")
    actions = cache.add_subparsers(title="actions", required=True)
    actions.add_parser("info", help="show its folder and size").set_defaults(run=_cache_info)
    actions.add_parser("clear", help="remove all its entries").set_defaults(run=_cache_clear)
    return parser


def _cache_info(options: argparse.Namespace) -> None:
    print(f"folder: {disk_cache.folder()}")
    print(f"limit:  {disk_cache.limit() >> 20} MiB")
    entries = disk_cache.entries()
    print(f"in use: {_summary(entries)}")
    for kind in sorted({entry.kind for entry in entries}):
        print(f"  {kind}: {_summary([entry for entry in entries if entry.kind == kind])}")


def _cache_clear(options: argparse.Namespace) -> None:
    print(f"removed {_summary(disk_cache.clear())}, from {disk_cache.folder()}")


def _summary(entries: list[disk_cache.Entry]) -> str:
    mib = sum(entry.size for entry in entries) / 2**20
    return f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}, {mib:.1f} MiB"
