"""One graph, compiled by the core and ready to run."""

import contextlib
import functools
import itertools
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hotpass import _core
from hotpass._runtime import capturing, kernels
from hotpass._runtime.host import Host
from hotpass._runtime.rollback import Forward
from hotpass._runtime.skipping import apply_skip_variable
from hotpass._support import reproducer
from hotpass._support.dtypes import float8_overflows
from hotpass._support.errors import CompileError, is_strict, summarize
from hotpass._support.progress import progress

_numbers = itertools.count()
# How many sets of existing gradients get a backward. Others are added by autograd.
_MOST_ACCUMULATING = 4

Gradients = Mapping[int, torch.Tensor]  # by the position of their input


class Randomness(NamedTuple):
    """The random numbers of a graph's forward."""

    devices: tuple[int, ...]  # whose generators it may draw from
    streams: int  # how many dropout masks it makes


class Executable:
    """Takes a module in the text form of docs/ir.md, and the Python objects that it names."""

    accumulates = True  # its `backward` takes `existing`

    def __init__(
        self,
        text: str,
        objects: Sequence[object],
        skipped: Iterable[_core.Optimization] = (),
        float8: bool = False,
    ) -> None:
        self.seconds = {"passes": 0.0, "kernels": 0.0}  # spent compiling
        self._text = text
        self.float8 = float8
        self._host = Host(objects)
        self._number = next(_numbers)
        self._dump_folder = os.environ.get("HOTPASS_DUMP")
        self.deterministic = torch.are_deterministic_algorithms_enabled()
        devices = {-1, *map(int, re.findall(r"@cuda:(\d+)", text))}
        self._targets = {device: kernels.target(device) for device in devices}
        if max(devices) >= 0:
            capturing.prepare()
        options = _core.Options(
            self._targets,
            deterministic=self.deterministic,
            verify=bool(self._dump_folder or os.environ.get("HOTPASS_VERIFY")),
            float8=float8,
            float8_overflows="f8e4m3" in text and float8_overflows(),
            expects_tf32=torch.backends.cuda.matmul.fp32_precision == "tf32",
            skipped=set(skipped),
        )
        apply_skip_variable(options)
        self._dump("input", text)
        with self._phase("passes"):
            self._compilation = _core.Compilation(
                text, options, self._dump if self._dump_folder else None
            )
        self.trains = self._compilation.likely_missing is not None
        self._tangents = len(self._compilation.likely_missing or ())
        self.randomness = (
            Randomness(tuple(sorted(devices)), self._compilation.streams)
            if self._compilation.draws
            else None
        )
        self.draws_in_attention = self._compilation.draws_in_attention
        self._count_saved()
        self._forward: _core.Runner | None = None
        self._kept: tuple[int, list[int]] | None = None
        self._backwards: dict[tuple[bool, ...], _core.Runner] = {}
        self._accumulating: dict[tuple[tuple[bool, ...], tuple[int, ...]], _core.Runner | None] = {}

    def memory(self) -> _core.MemoryPlan:
        """What the likeliest step holds."""
        return self._compilation.memory()

    def fit(self, device: int, budget: int, sizes: Mapping[str, int]) -> int:
        """Recomputes until the step fits, and gives its planned peak. Comes before `prepare`."""
        with self._phase("passes"):
            peak = self._compilation.fit(device, budget, sizes)
        self._count_saved()
        return peak

    def fit_schedule(self, request: _core.Request, usage: _core.Usage, budget: int) -> None:
        """Recomputes until a sharded model's step fits. Comes before `prepare`."""
        with self._phase("passes"):
            request.fit(self._compilation, usage, budget)
        self._count_saved()

    def recompute_from_weights(self, positions: Sequence[int]) -> None:
        """Saves nothing that comes from these inputs alone. Comes before `prepare`."""
        with self._phase("passes"):
            self._compilation.recompute_from_weights(positions)
        self._count_saved()

    def likely_backward(self) -> _core.Runner | None:
        """The backward that `prepare` has compiled."""
        likely = self._compilation.likely_missing
        return None if likely is None else self._backwards[tuple(likely)]

    def prepare(self) -> _core.Runner:
        """Compiles forward, and beside it the likeliest backward, unless that is done."""
        if self._forward is None:
            with self._phase("kernels"):
                self._forward = self._load_likely_programs()
        return self._forward

    def describe(self) -> dict[str, Any]:
        """The actions, code and buffers of forward and of the backward that has run most."""
        runners = [*self._backwards.values(), *filter(None, list(self._accumulating.values()))]
        backward = max(runners, key=lambda runner: runner.runs, default=None)
        step = _core.describe(self._compilation, self.prepare(), backward)
        for action in step["actions"]:
            if action["name"].startswith("python."):
                callee = self._host.objects[int(action["name"].removeprefix("python."))]
                action["callee"] = callee
                action["executor"] = getattr(callee, "executor", None)
                function = getattr(callee, "function", callee)
                given = action["executor"] or getattr(callee, "operator_name", None)
                action["name"] = given or getattr(function, "__name__", "python")
        return step

    def forward(self, args: list[Any], keeps: bool = False) -> list[Any]:
        """Gives the outputs, the saved tensors and the saved sizes. Empties `args`.

        With `keeps`, what the core can hold of those is one `_core.Kept`, the last result.
        """
        return self._running.run(args, keeps)

    @functools.cached_property
    def _running(self) -> Forward:
        return Forward(self.prepare())

    def backward(self, args: list[Any], existing: Gradients | None = None) -> list[Any]:
        """Takes the saved sizes, the saved tensors and the tangents. Empties `args`.

        It may add a gradient to its entry of `existing`, and then gives None for it.
        """
        return self.choose_backward(args, existing).run(args)

    def choose_backward(self, args: list[Any], existing: Gradients | None = None) -> _core.Runner:
        """The program for these arguments of `backward`. Leaves in `args` what that takes.

        A tangent may be None. Each pattern of those gets a program that skips the work on them.
        """
        first = len(args) - self._tangents
        missing = tuple(tangent is None for tangent in args[first:])
        args[first:] = [_in_memory(tangent) for tangent in args[first:] if tangent is not None]
        if existing and (runner := self._accumulating_backward(missing, tuple(existing))):
            torch.autograd.graph.increment_version(list(existing.values()))
            args += existing.values()
            return runner
        runner = self._backwards.get(missing)
        if runner is None:
            try:
                with progress(), self._phase("kernels"):
                    runner = self._backward(missing)
            except Exception as error:  # forward has run, so it is too late for eager
                problem = f"Hotpass could not compile a backward pass ({summarize(error)})"
                raise CompileError(f"{problem}. {reproducer.save(error)}") from error
        return runner

    def with_native_saves(self) -> "NativeSaves":
        """The same graph, with what it saves held by the core wherever that is safe."""
        if self._kept is None:
            forward = self.prepare()
            self._kept = forward.kept_count, forward.kept_inputs
        return NativeSaves(self, *self._kept)

    def _count_saved(self) -> None:
        self.saved_tensors = self._compilation.saved_tensors
        self.saved_sizes = self._compilation.saved_sizes

    @contextlib.contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        with reproducer.about_module(self._text, self._targets, self.deterministic, self.float8):
            yield
        self.seconds[name] += time.perf_counter() - start

    def _load_likely_programs(self) -> _core.Runner:
        likely = self._compilation.likely_missing
        pool = ThreadPoolExecutor(1, thread_name_prefix="hotpass")
        try:
            backward = None if likely is None else pool.submit(self._backward, tuple(likely))
            forward = self._load("forward", self._compilation.forward())
            if backward is not None:
                backward.result()
        finally:
            pool.shutdown(wait=False)
        return forward

    def _backward(self, missing: tuple[bool, ...]) -> _core.Runner:
        self._backwards[missing] = self._load("backward", self._compilation.backward(missing))
        return self._backwards[missing]

    def _accumulating_backward(
        self, missing: tuple[bool, ...], positions: tuple[int, ...]
    ) -> _core.Runner | None:
        key = missing, positions
        if key not in self._accumulating and len(self._accumulating) < _MOST_ACCUMULATING:
            self._accumulating[key] = None
            try:
                with progress(), self._phase("kernels"):
                    program = self._compilation.accumulating_backward(missing, positions)
                    self._accumulating[key] = self._load("accumulating-backward", program)
            except Exception:
                if is_strict():  # Else the plain backward gives the same.
                    raise
        return self._accumulating.get(key)

    def _load(self, name: str, program: _core.Program) -> _core.Runner:
        if self._dump_folder:
            self._dump(f"{name}-plan", program.listing)
            for kernel, source in program.sources().items():
                self._dump(kernel, source)
        return _core.Runner(program, self._host)

    def _dump(self, name: str, text: str) -> None:
        if self._dump_folder:
            folder = Path(self._dump_folder, f"graph-{os.getpid()}-{self._number}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{name}.txt").write_text(text, encoding="utf-8")


class NativeSaves:
    """Runs an executable whose saved values stay in the core, as one `_core.Kept`.

    That object passes as the only saved size. Autograd still saves the tensors that the core cannot
    hold, and the inputs that backward reads, so that it checks their versions.
    """

    saved_sizes = 1

    def __init__(self, executable: Executable, count: int, inputs: list[int]) -> None:
        self._executable = executable
        self._inputs = inputs
        self._others = executable.saved_tensors - count
        self.saved_tensors = self._others + len(inputs)

    def forward(self, args: list[Any]) -> list[Any]:
        watched = [args[i] for i in self._inputs]
        *results, kept = self._executable.forward(args, keeps=True)
        return [*results, *watched, kept]

    def backward(self, args: list[Any], existing: Gradients | None = None) -> list[Any]:
        kept = args.pop(0)
        del args[self._others : self.saved_tensors]
        again = torch._C._autograd._get_current_graph_task_keep_graph()
        return self._executable.choose_backward(args, existing).run_with(kept, args, again)


def _in_memory(tangent: Any) -> Any:
    """A derivative may give zeros that have no memory, or a tensor whose sign is only a flag."""
    if not isinstance(tangent, torch.Tensor):
        return tangent
    return tangent.clone() if tangent._is_zerotensor() else tangent.resolve_neg()
