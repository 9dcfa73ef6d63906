"""The two halves of codegen_diff.py that run on one build of Hotpass, in a process of their own.

    codegen.py capture PACKAGES IR_FILE...        traces the job that each file is named after
    codegen.py emit PACKAGES FOLDER IR_FILE...    writes each file's plan and code to FOLDER

PACKAGES is the folder that holds the build's `hotpass`. Both halves use as little of it as they
can, `hotpass.compile` and `hotpass opt`, so that they work on any commit.
"""

from __future__ import annotations

import contextlib
import os
import runpy
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

if TYPE_CHECKING:  # `emit` does not load torch.
    from torch.nn import Module


class Captured(BaseException):
    """Carries the IR out of the compiler, past its fallback to eager, before anything runs."""


def capture(files: Sequence[Path]) -> bool:
    """Writes files such as `gpt2.cuda.ir`, and says whether every job could be traced."""
    complete = True
    for file in files:
        name, target, _ = file.name.split(".")
        try:
            file.write_text(_trace(name, target))
            print(f"captured {file}", file=sys.stderr)
        except Exception as error:
            print(f"could not capture {file}: {error!r:.1000}", file=sys.stderr)
            complete = False
    return complete


def _trace(name: str, target: str) -> str:
    """The IR of a job's forward and backward. A GPU's job is traced on the CPU, and retargeted."""
    import torch
    from field import field
    from workloads import workloads

    import hotpass
    from hotpass import _core

    def stop(text: str, *_: Any, **__: Any) -> None:
        raise Captured(text)

    torch.compiler.reset()
    job = (workloads(target) | field(target))[name]
    model = job.build("cpu") if target == "cpu" else _uninitialized(job.build("meta"))
    inputs = job.batches("cpu", torch.Generator().manual_seed(1))[0]
    try:
        with (
            mock.patch.object(_core, "Compilation", stop),
            _as_on_h100(job.autocast) if target == "cuda" else contextlib.nullcontext(),
        ):
            job.loss(hotpass.compile(model, fullgraph=True), inputs)
    except Captured as captured:
        (text,) = captured.args
    else:
        raise RuntimeError("no graph reached the core")
    if target == "cpu":
        return text
    return text.replace("@cpu", "@cuda:0").replace("device(cpu)", "device(cuda:0)")


def _uninitialized(model: Module) -> Module:
    """Moves a model from the meta device to memory that is never touched. Ties are kept."""
    import torch

    moved: dict[torch.Tensor, torch.Tensor] = {}
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            for name, old in tensors.items():
                if old is not None and old.is_meta:
                    new = torch.empty_like(old, device="cpu")
                    if isinstance(old, torch.nn.Parameter):
                        new = torch.nn.Parameter(new, old.requires_grad)
                    tensors[name] = moved.setdefault(old, new)
    return model


@contextlib.contextmanager
def _as_on_h100(autocast: bool) -> Iterator[None]:
    """Gives the front end an H100's answers when it asks which operators a tensor may go to."""
    import torch
    from torch._subclasses.functional_tensor import FunctionalTensor

    with (
        mock.patch.object(FunctionalTensor, "is_cuda", True),
        mock.patch.object(torch.cuda, "get_device_capability", lambda device=None: (9, 0)),
        torch.autocast("cpu", torch.bfloat16, enabled=autocast),
    ):
        yield


def emit(folder: Path, files: Sequence[Path]) -> bool:
    """Writes `JOB.TARGET.plan` and `JOB.TARGET.code`, and says whether every file compiled."""
    complete = True
    for file in files:
        for kind in ("plan", "code"):
            sys.argv = ["hotpass", "opt", str(file), "--emit", kind]
            with (folder / f"{file.stem}.{kind}").open("w") as out, contextlib.redirect_stdout(out):
                try:
                    runpy.run_module("hotpass", run_name="__main__")
                except SystemExit as ending:
                    complete &= not ending.code
    return complete


def main() -> int:
    action, packages, *paths = sys.argv[1:]
    sys.path.insert(0, packages)
    if any(Path(packages, "hotpass").glob("_core*.so")):  # An editable install would come first.
        sys.meta_path[:] = [f for f in sys.meta_path if "hotpass" not in type(f).__module__]
    files = list(map(Path, paths))
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(HOTPASS_CACHE_DIR=cache, HOTPASS_STRICT="1", CUDA_VISIBLE_DEVICES="")
        complete = capture(files) if action == "capture" else emit(files[0], files[1:])
    return 0 if complete else 1


if __name__ == "__main__":
    sys.exit(main())
