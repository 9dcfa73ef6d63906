"""`hotpass run`: runs a script with its `torch.compile` calls sent to Hotpass."""

import argparse
import functools
import importlib.util
import logging
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hotpass import _history
from hotpass._commands import CommandError


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run a script, with torch.compile sent to Hotpass",
        usage="%(prog)s [-h] [--report FILE] [-v] [-m] SCRIPT [ARGUMENT ...]",
    )
    parser.add_argument(
        "--report",
        metavar="FILE",
        help="at the end, save a page, or JSON if FILE ends in .json; rank 0 does, or every rank "
        "if FILE has {rank} in it",
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="log each compile and break")
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT names a module")
    # One list, because argparse would drop a `--` that follows a positional argument of its own.
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(run=_run, expected=[])  # the script's errors are its own


def _run(options: argparse.Namespace) -> None:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise CommandError("name a script, as in `hotpass run train.py --epochs 3`")
    if not options.is_module and not os.path.exists(command[0]):
        raise CommandError(f"there is no script {command[0]}")
    report = _report_path(options.report)
    if options.verbose:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("hotpass: %(message)s"))
        _history.log.addHandler(handler)
        _history.log.setLevel(logging.INFO)
        _history.log.propagate = False
    if report is not None:
        _history.everything.keep_graphs()

    import torch

    torch.compile = _redirected(torch.compile)
    process = os.getpid()
    try:
        _execute(command, options.is_module)
        if not _history.everything.graphs and "hotpass._backend" not in sys.modules:
            print(f"hotpass: {command[0]} did not call torch.compile", file=sys.stderr)
    finally:
        if report is not None and os.getpid() == process:
            _save(report)


def _report_path(pattern: str | None) -> Path | None:
    """Where this process is to write, checked now so that a long job does not fail at its end."""
    rank = os.environ.get("RANK", "0")
    if pattern is None or (rank != "0" and "{rank}" not in pattern):
        return None
    path = Path(pattern.replace("{rank}", rank)).absolute()
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise CommandError(f"cannot write the report to {path}")
    return path


def _redirected(original: Callable[..., Any]) -> Any:
    import torch

    @functools.wraps(original)
    def compile(*args: Any, **kwargs: Any) -> Any:
        # Torch compiles `cond` and the like for itself, with backends that only trace.
        if torch.compiler.is_compiling() or (
            kwargs.get("backend") not in (None, "inductor")
            and sys._getframe(1).f_globals.get("__name__", "").startswith("torch.")
        ):
            return original(*args, **kwargs)
        from hotpass._backend import backend

        return original(*args, **{**kwargs, "backend": backend})

    return compile


def _execute(command: list[str], is_module: bool) -> None:
    """Does what `python SCRIPT` or `python -m SCRIPT` would."""
    sys.argv = list(command)
    if not getattr(sys.flags, "safe_path", False):  # else Python has put no folder there
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(command[0]))
    if is_module:
        if importlib.util.find_spec(command[0].partition(".")[0]) is None:
            raise CommandError(f"there is no module {command[0]}")
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(command[0]), run_name="__main__")


def _save(path: Path) -> None:
    from hotpass._report import explain

    try:
        report = explain()
        if path.suffix == ".json":
            path.write_text(report.to_json(), encoding="utf-8")
        else:
            report.save_html(path)
    except (OSError, RuntimeError) as error:  # it must not hide how the script ended
        print(f"hotpass: could not save the report: {error}", file=sys.stderr)
    else:
        print(f"hotpass: the report is in {path}", file=sys.stderr)
