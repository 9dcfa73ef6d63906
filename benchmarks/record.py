"""The record of a run of the race: what ran, on which machine, and one row for each entry."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]

Run = dict[str, Any]


def new_run(command: Sequence[str]) -> Run:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = {}
    for package in ("torch", "transformers"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "command": shlex.join(command),
        "commit": current_commit(),
        "gpu": None,  # until a row names one
        "cpu": cpu[1] if cpu else None,
        "cores": len(os.sched_getaffinity(0)),
        "versions": versions,
        "rows": [],
    }


def current_commit() -> str | None:
    """None in a copy of the tree that has no history."""
    if shutil.which("git") is None:
        return None
    command = ["git", "rev-parse", "--short", "HEAD"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip() or None


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
