"""`hotpass run`: runs a script with its `torch.compile` calls sent to Hotpass."""

import argparse
import importlib.util
import os
import runpy
import shutil
import sys
import tempfile
from typing import Any

from hotpass._commands import CommandError
from hotpass._commands.job import Job, Member, report_of, say
from hotpass._support import history


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run a script, with torch.compile sent to Hotpass",
        usage="%(prog)s [-h] [--report FILE] [--profile-step N] [-v] [-m] SCRIPT [ARGUMENT ...]",
    )
    parser.add_argument(
        "--report",
        metavar="FILE",
        help="at the end, save a page, or JSON if FILE ends in .json; rank 0 does, or every rank "
        "if FILE has {rank} in it",
    )
    parser.add_argument(
        "--profile-step",
        metavar="N",
        type=int,
        help="profile the optimizer's step N, from the end of the one before, so that the report "
        "shows its collectives against its compute",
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
    if options.profile_step is not None and (options.profile_step < 2 or not options.report):
        raise CommandError("--profile-step takes a step from 2 on, and needs --report")

    report = options.report and os.path.abspath(options.report)
    _check_report(report)
    folder = tempfile.mkdtemp(prefix="hotpass-")
    mark = os.path.join(folder, "compiled")
    job = Job(report, options.profile_step, options.verbose, os.getpid(), mark)
    job.export()
    member = Member(job)
    try:
        _execute(command, options.is_module)
        has_compiled = member.has_compiled or history.everything.graphs or os.path.exists(mark)
        if os.getpid() == job.parent and not has_compiled:
            say(f"{command[0]} did not call torch.compile")
    finally:
        if os.getpid() == job.parent:  # a forked child may leave through here too
            is_launcher = os.path.exists(mark) and not history.everything.graphs
            shutil.rmtree(folder, ignore_errors=True)
            if not is_launcher:
                member.save_report()


def _check_report(report: str | None) -> None:
    """Comes first, so that a long job does not fail at its end."""
    path = report_of(report, os.environ.get("RANK", 0))
    if path and (path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK)):
        raise CommandError(f"cannot write the report to {path}")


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
