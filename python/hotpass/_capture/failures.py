"""Leaves the state that eager would leave, when a graph raises.

Dynamo runs a frame's graph first, and then makes the changes to Python objects that it has traced.
The runtime takes back what a failed graph has written. So the frame has had no effect, and its own
code can run in eager, which makes the changes that come before the failure and raises there.
"""

import ctypes
import inspect
import itertools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._dynamo.utils import orig_code_map
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch.fx import GraphModule

from hotpass._capture.failure_logs import UNREPEATABLE
from hotpass._compat.nodes import example, may_be_written
from hotpass._runtime.rollback import may_run_again
from hotpass._support.ranks import has_process_group

Run = Callable[..., Any]

_EXISTING = (AttributeMutationExisting, ValueMutationExisting)


def has_effects(graph: GraphModule, tx: Any) -> bool:
    """Whether the traced code changes an input or an object that outlasts the call."""
    inputs = (x for x in graph.graph.find_nodes(op="placeholder") if torch.is_tensor(example(x)))
    changed = tx.output.side_effects._get_modified_vars()
    return (
        any(map(may_be_written, inputs))
        or any(UNREPEATABLE in node.meta for node in graph.graph.nodes)
        or any(isinstance(x.mutation_type, _EXISTING) for x in changed)
    )


def recovering(run: Run, code: types.CodeType | None, log: Run | None) -> Run:
    """If `run` raises, runs `code` in eager. If it cannot, calls `log` with the graph's inputs."""
    if code is None and log is None:
        return run

    def recovered(*args: Any) -> Any:
        try:
            return run(*args)
        except Exception as error:
            failure = error
        try:
            if call := code and _may_run_again(failure) and _EagerCall.find(code):
                call.run()
            elif log is not None:
                log(*args)
            raise failure
        finally:
            del failure  # whose traceback holds this frame

    return recovered


def _may_run_again(error: Exception) -> bool:
    """One rank cannot repeat a collective."""
    is_one_of_several = has_process_group() and dist.get_world_size() > 1
    return may_run_again(error) and not is_one_of_several


class _EagerCall:
    """The call that has led to a graph, with the original code in place of Dynamo's."""

    def __init__(self, code: types.CodeType, frame: types.FrameType) -> None:
        self._code, self._frame = code, frame
        values = frame.f_locals
        self._cells = {
            name: types.CellType(values[name]) if name in values else types.CellType()
            for name in code.co_freevars
        }
        positional, keywords = code.co_argcount, code.co_kwonlyargcount
        names = iter(code.co_varnames)
        self._args = [values[name] for name in itertools.islice(names, positional)]
        self._kwargs = {name: values[name] for name in itertools.islice(names, keywords)}
        if code.co_flags & inspect.CO_VARARGS:
            self._args += values[next(names)]
        if code.co_flags & inspect.CO_VARKEYWORDS:
            self._kwargs |= values[next(names)]

    @staticmethod
    def find(code: types.CodeType) -> "_EagerCall | None":
        frame: types.FrameType | None = sys._getframe()
        while frame is not None and frame.f_code not in orig_code_map:
            frame = frame.f_back
        if frame is None or orig_code_map[frame.f_code] is not code:
            return None
        try:
            return _EagerCall(code, frame)
        except KeyError:  # Dynamo's code has let go of an argument
            return None

    def run(self) -> None:
        closure = tuple(self._cells.values())
        function = types.FunctionType(self._code, self._frame.f_globals, closure=closure)
        try:
            function(*self._args, **self._kwargs)
        finally:
            self._store_nonlocals()

    def _store_nonlocals(self) -> None:
        """A frame shows the values of its cells, but not the cells."""
        values = self._frame.f_locals
        for name, cell in self._cells.items():
            if name in values:
                values[name] = cell.cell_contents
        if self._cells and sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self._frame), ctypes.c_int(0))
