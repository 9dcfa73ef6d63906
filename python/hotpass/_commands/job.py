"""What `hotpass run` does in the script's process, and in each Python process that this starts."""

import dataclasses
import functools
import json
import logging
import multiprocessing.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hotpass._support import history
from hotpass._support.import_hooks import after_import

_VARIABLE = "_HOTPASS_RUN"
_STARTUP = str(Path(__file__).with_name("startup"))


@dataclasses.dataclass(frozen=True)
class Job:
    report: str | None  # an absolute path, which may have {rank} in it
    profiled_step: int | None
    verbose: bool
    parent: int  # the process that runs the script
    mark: str  # a file that exists once another process has called `torch.compile`

    def export(self) -> None:
        """Has the Python processes that start from now on join this job."""
        os.environ[_VARIABLE] = json.dumps(dataclasses.asdict(self))
        folders = filter(None, [_STARTUP, os.environ.get("PYTHONPATH")])
        os.environ["PYTHONPATH"] = os.pathsep.join(folders)


def report_of(pattern: str | None, rank: object) -> Path | None:
    """Where this rank saves its report, if it does."""
    if pattern is None or (str(rank) != "0" and "{rank}" not in pattern):
        return None
    return Path(pattern.replace("{rank}", str(rank)))


def join_parent() -> None:
    if description := os.environ.get(_VARIABLE):
        Member(Job(**json.loads(description)))


class Member:
    """One process of a job. From now on its `torch.compile` calls go to Hotpass."""

    def __init__(self, job: Job) -> None:
        self._job, self._process = job, 0  # that which has called `torch.compile`; it may fork
        self._profiler: Any = None
        if job.verbose:
            handler = logging.StreamHandler()
            handler.setFormatter(logging.Formatter("hotpass: %(message)s"))
            history.log.addHandler(handler)
            history.log.setLevel(logging.INFO)
            history.log.propagate = False
        if job.report is not None:
            history.everything.keep_graphs()
        after_import("torch", self._redirect)

    @property
    def has_compiled(self) -> bool:
        return self._process == os.getpid()

    def _redirect(self, torch: Any) -> None:
        original: Callable[..., Any] = torch.compile

        @functools.wraps(original)
        def compile(*args: Any, **kwargs: Any) -> Any:
            # Torch compiles `cond` and the like for itself, with backends that only trace.
            if torch.compiler.is_compiling() or (
                kwargs.get("backend") not in (None, "inductor")
                and sys._getframe(1).f_globals.get("__name__", "").startswith("torch.")
            ):
                return original(*args, **kwargs)
            from hotpass._backend import backend

            self._notice_compile()
            return original(*args, **{**kwargs, "backend": backend})

        torch.compile = compile

    def _notice_compile(self) -> None:
        if self.has_compiled:
            return
        self._process = os.getpid()
        if self._job.profiled_step is not None:
            from hotpass._report.profiles import StepProfiler

            self._profiler = StepProfiler(self._job.profiled_step)
        if self._process != self._job.parent:
            if os.path.isdir(os.path.dirname(self._job.mark)):  # else the script has ended
                Path(self._job.mark).touch()
            # Unlike `atexit`, this also runs in a process that `multiprocessing` has forked.
            multiprocessing.util.Finalize(None, self._save_any_report, exitpriority=0)

    def _save_any_report(self) -> None:
        """A worker imports the script, with its calls of `torch.compile`, and may run none."""
        if history.everything.graphs:
            self.save_report()

    def save_report(self) -> None:
        ranks = [graph.rank for graph in history.everything.graphs if graph.rank is not None]
        path = report_of(self._job.report, ranks[0] if ranks else os.environ.get("RANK", 0))
        if path is None:
            return
        from hotpass._report import explain

        profile = self._profiler and self._profiler.finish()
        if self._profiler and profile is None:
            say(f"the script did not finish step {self._job.profiled_step}, so there is no profile")
        try:
            report = explain(profile=profile)
            if path.suffix == ".json":
                path.write_text(report.to_json(), encoding="utf-8")
            else:
                report.save_html(path)
        except (
            OSError,
            RuntimeError,
            ValueError,
        ) as error:  # it must not hide how the script ended
            say(f"could not save the report: {error}")
        else:
            say(f"the report is in {path}")


def say(message: str) -> None:
    print(f"hotpass: {message}", file=sys.stderr)
