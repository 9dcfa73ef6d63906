"""Saves what it takes to reproduce a failure of the compiler: shapes and operators, no numbers."""

import contextlib
import hashlib
import importlib.metadata
import os
import platform
import tempfile
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from hotpass import _core
from hotpass._support import disk_cache
from hotpass._version import __version__

_MOST_KEPT = 20


class _Module(NamedTuple):
    text: str
    flags: Sequence[str]  # for `hotpass opt`


@contextlib.contextmanager
def about_module(
    text: str, targets: Mapping[int, _core.Target], deterministic: bool, float8: bool
) -> Iterator[None]:
    """Notes on an exception which IR was being compiled, and for what."""
    try:
        yield
    except Exception as error:
        flags = [f"--vector-bytes {targets[-1].vector_bytes}", *["--deterministic"] * deterministic]
        flags += ["--float8"] * float8
        if (gpu := targets[max(targets)]).cuda:
            flags.append(f"--capability {gpu.capability} --multiprocessors {gpu.processors}")
        error.hotpass_module = _Module(text, flags)  # type: ignore[attr-defined]
        raise


def save(error: BaseException, graph: str = "") -> str:
    """Writes a reproducer, and gives a sentence that says where. `graph` is Dynamo's, as text."""
    content = _content(error, graph).encode(errors="backslashreplace")
    folder = disk_cache.folder() / "reproducers"
    path = folder / f"{hashlib.sha256(content).hexdigest()[:12]}.ir"
    try:
        for needed in (folder.parent, folder):
            os.makedirs(needed, mode=0o700, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(".ir", dir=folder)
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(draft, path)  # several ranks may fail alike
    except OSError as trouble:
        return f"A reproducer could not be saved in {folder}: {trouble.strerror}"
    _remove_oldest(folder)
    return f"A reproducer with no weights or data is in {path}"


def _content(error: BaseException, graph: str) -> str:
    module: _Module | None = getattr(error, "hotpass_module", None)
    torch = importlib.metadata.version("torch")
    parts = [
        f"Hotpass {__version__}, torch {torch}, Python {platform.python_version()}, "
        f"{platform.machine()}",
        "".join(traceback.format_exception(error)),
    ]
    if module is not None:
        parts.append(f"To reproduce: hotpass opt FILE --emit code {' '.join(module.flags)}")
    elif graph:
        parts.append(f"The graph that did not reach the core:\n{graph}")
    lines = "\n\n".join(part.strip() for part in parts).splitlines()
    return "".join(f"# {line}\n" for line in lines) + (module.text if module else "")


def _remove_oldest(folder: Path) -> None:
    with contextlib.suppress(OSError):  # another rank is at it too
        for path in sorted(folder.glob("*.ir"), key=os.path.getmtime)[:-_MOST_KEPT]:
            path.unlink()
