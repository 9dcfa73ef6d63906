"""`hotpass doctor`: checks all that Hotpass relies on, and gives the remedy for what is wrong."""

import argparse
import contextlib
import ctypes
import functools
import os
import platform
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

from hotpass import _startup
from hotpass._commands import CommandError
from hotpass._compat.features import CompatibilityWarning
from hotpass._compat.table import COMPILER, FEATURES, TESTED_RELEASES, is_tested
from hotpass._support import disk_cache
from hotpass._support.errors import CompileError, summarize
from hotpass._version import __version__

_OLDEST_TORCH = "2.11"
_REINSTALL = "Reinstall it: pip install --force-reinstall --no-deps"
_KERNEL = """
func @main(%x: f32[4, 1000]{1000, 1}@DEVICE) {
  %square: f32[4, 1000]{1000, 1}@DEVICE = aten.mul.Tensor(%x, %x)
  %sum: f32[4]{1}@DEVICE = aten.sum.dim_IntList(%square, [1], false, none)
  return (%sum)
}"""


class _Problem(Exception):
    """Takes what is wrong, and the remedy."""


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("doctor", help="check the installation, and run a kernel")
    parser.set_defaults(run=_run)


class _Checks:
    def __init__(self) -> None:
        self.problems = 0

    def passes(self, subject: str, check: Callable[[], str], remedy: str) -> bool:
        """Prints what `check` finds. `remedy` is for failures that it does not foresee."""
        try:
            print(f"ok       {subject:<8} {check()}", flush=True)
            return True
        except _Problem as problem:
            finding, remedy = problem.args
        except Exception as error:
            finding = summarize(error)
        print(f"PROBLEM  {subject:<8} {finding}\n{'':<18}{remedy}", flush=True)
        self.problems += 1
        return False


def _run(options: argparse.Namespace) -> None:
    checks = _Checks()
    essentials = [
        checks.passes("hotpass", _hotpass, f"{_REINSTALL} hotpass"),
        checks.passes("torch", _torch, f"Install it: pip install 'torch>={_OLDEST_TORCH}'"),
        checks.passes("LLVM", _llvm, f"{_REINSTALL} llvmlite"),
    ]
    checks.passes("cache", _check_cache, "Set HOTPASS_CACHE_DIR to a folder that you can write to.")
    if all(essentials):
        checks.passes("backend", _backend, f"{_REINSTALL} hotpass")
        bug = "Try again after `hotpass cache clear`. If that does not help, report this output."
        checks.passes("cpu", functools.partial(_run_kernel, "cpu"), bug)
        _check_gpus(checks, bug)
        _check_features(checks)
    if checks.problems:
        raise CommandError(f"found {checks.problems} problem{'s' * (checks.problems > 1)}")


def _check_gpus(checks: _Checks, bug: str) -> None:
    import torch

    checks.passes("driver", _driver, "Check the driver with nvidia-smi, and restart if it is new.")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    remedy = "Reinstall torch, which brings NVRTC, or set HOTPASS_NVRTC to a libnvrtc.so."
    if torch.version.cuda and checks.passes("NVRTC", _nvrtc, remedy):
        for index in range(count):
            checks.passes(f"cuda:{index}", functools.partial(_gpu, index), bug)


def _check_features(checks: _Checks) -> None:
    """Shows what this torch allows. A feature that is off is a problem only if it is essential."""
    with warnings.catch_warnings(), contextlib.suppress(CompileError):
        warnings.simplefilter("ignore", CompatibilityWarning)
        if _startup.start():
            from hotpass._capture import self_tests

            self_tests.run_pending()
            for feature in FEATURES:
                feature.check()
    tested = " or ".join(TESTED_RELEASES)
    if checks.passes("feature", _compiler, f"Install torch {tested}, or upgrade Hotpass."):
        for feature in FEATURES[1:]:
            if feature.is_on:
                print(f"ok       feature  {feature.name}")
            else:
                print(f"off      feature  {feature.name}: {feature.problem}")
                print(f"{'':<18}{feature.when_off}. Torch {tested} has it.")


def _compiler() -> str:
    if not COMPILER.is_on:
        raise RuntimeError(f"compiling is off, because {COMPILER.problem}")
    return COMPILER.name


def _hotpass() -> str:
    from hotpass import _core

    return (
        f"{__version__} on Python {platform.python_version()}, in {os.path.dirname(_core.__file__)}"
    )


def _torch() -> str:
    import torch

    if torch.__version__ < _OLDEST_TORCH:  # a TorchVersion, which compares as one
        raise _Problem(
            f"{torch.__version__} is too old", f"Upgrade it: pip install 'torch>={_OLDEST_TORCH}'"
        )
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU"
    tested = "a tested release" if is_tested(torch.__version__) else "untested, so self-tests run"
    return f"{torch.__version__}, built for {build}; {tested}"


def _llvm() -> str:
    import llvmlite.binding as llvm

    return f"{'.'.join(map(str, llvm.llvm_version_info))}, for {llvm.get_host_cpu_name()}"


def _check_cache() -> str:
    folder = disk_cache.folder()
    entries = disk_cache.entries()
    with tempfile.TemporaryFile(dir=next(f for f in (folder, *folder.parents) if f.exists())) as f:
        os.write(f.fileno(), b"room")
    mib = sum(entry.size for entry in entries) / 2**20
    return f"{folder}, {mib:.1f} of {disk_cache.limit() >> 20} MiB in use"


def _backend() -> str:
    import torch

    if "hotpass" not in torch.compiler.list_backends():
        raise _Problem('torch.compile does not know backend="hotpass"', f"{_REINSTALL} hotpass")
    for switch in ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"):
        if os.environ.get(switch) == "1":
            raise _Problem(f"{switch}=1 turns all compiling off", f"Run `unset {switch}`.")
    return 'torch.compile(backend="hotpass") is registered'


def _driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver serves, or None if there is no driver."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def _driver() -> str:
    import torch

    version, needed = _driver_version(), torch.version.cuda
    if version is None:
        return "none, so only the CPU is used; for a GPU, install NVIDIA's driver"
    found = f"serves CUDA {version[0]}.{version[1]}"
    if needed is None:
        raise _Problem(f"{found}, but this torch has no CUDA", "Install a CUDA build of torch.")
    if torch.cuda.is_available():
        return found
    if version[0] < int(needed.partition(".")[0]):
        raise _Problem(
            f"{found}, but this torch needs {needed}",
            f"Upgrade the driver, or install a build of torch for CUDA {version[0]}.",
        )
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        raise _Problem(f"{found}, but CUDA_VISIBLE_DEVICES={visible} shows no GPU", "Unset it.")
    raise _Problem(
        f"{found}, but torch finds no GPU",
        "See whether nvidia-smi lists one. A container has to be started with --gpus.",
    )


def _nvrtc() -> str:
    from hotpass._runtime.nvrtc import library

    known = library().architectures()
    return f"{library().version()}, for sm_{min(known)} to sm_{max(known)}"


def _gpu(index: int) -> str:
    import torch

    from hotpass._runtime.nvrtc import toolchain

    card = torch.cuda.get_device_properties(index)
    found = f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"
    try:
        toolchain(index)
    except ValueError as error:
        raise _Problem(f"{found}: {error}", "Correct HOTPASS_CUDA_TARGET, or unset it.") from None
    except RuntimeError as error:
        raise _Problem(f"{found}: {error}", "Install a build of torch for this GPU.") from None
    return f"{found}; {_run_kernel(f'cuda:{index}')}"


def _run_kernel(device: str) -> str:
    import torch

    from hotpass._runtime.executable import Executable

    x = torch.arange(4000.0).remainder(7).view(4, 1000)
    (result,) = Executable(_KERNEL.replace("DEVICE", device), []).forward([x.to(device)])
    if not torch.equal(result.cpu(), (x * x).sum(1)):
        raise RuntimeError("a generated kernel gave a wrong result")
    return "a generated kernel gave the right result"
