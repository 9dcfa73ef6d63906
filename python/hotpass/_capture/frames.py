"""Runs a function under Dynamo, and decides what happens to each frame that it meets."""

import contextlib
import functools
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo import config, exc
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    PendingUnbackedSymbolNotFound,
)
from torch.utils._pytree import tree_leaves

from hotpass._capture import self_tests, tracer
from hotpass._capture.entry import Entry
from hotpass._capture.graphs import compile_graph
from hotpass._capture.recompiles import RecompileWatch
from hotpass._capture.records import describe_break
from hotpass._capture.settings import compiling, dynamo_settings
from hotpass._capture.sharded_models import remedy_for
from hotpass._capture.tracer import breaks, forks
from hotpass._compat.frames import never_a_frame
from hotpass._lowering.corrections import RankDependsOnData
from hotpass._options import Settings
from hotpass._runtime import speculation
from hotpass._runtime.budget import within_budget
from hotpass._support import history
from hotpass._support.errors import CompileError, fall_back
from hotpass._support.lines import line_of_error
from hotpass._support.location import Line, is_editable, outside_torch

_NEEDS_SIZES = (GuardOnDataDependentSymNode, RankDependsOnData)

# Compiling one of these again starts from what it was made of.
_compiled: weakref.WeakSet[Any] = weakref.WeakSet()


@torch.compiler.disable
def capture(
    target: Callable[..., Any],
    settings: Settings,
    record_in: history.History | None = None,
    codes: set[types.CodeType] | None = None,
) -> Callable[..., Any]:
    """A function that does what `target` does, compiled. Its code object is added to `codes`."""
    if isinstance(target, types.FunctionType) and target in _compiled:
        target = vars(target)["__wrapped__"]
    own_history = record_in or history.History()
    context: Any = torch._dynamo.optimize(
        _backend(settings),
        nopython=settings.fullgraph,
        dynamic=settings.dynamic,
    )
    if not hasattr(context, "callback"):  # Dynamo is turned off
        return lambda *args, **kwargs: target(*args, **kwargs)
    frames = context.callback = _FrameCompiler(context.callback, settings, target)
    entry = Entry(target)
    optimized = context(entry.function)
    if codes is not None and entry.shared_code is not None:
        codes.add(entry.shared_code)
    if settings.budget is not None:
        optimized = never_a_frame(within_budget(optimized, target, settings.budget))
    speculator = speculation.Speculator(entry.function)

    @functools.wraps(target, updated=())
    @never_a_frame
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # as a part of something larger
            return target(*args, **kwargs)
        entry.follow_edits()
        outer = history.active.set(own_history)
        try:
            speculator.begin(args, kwargs, id(sys._getframe()))
            result = optimized(*args, **kwargs)
        except _NoFullGraph as failure:
            error = failure.error
        except BaseException as raised:
            frames.forgive(raised)
            raise
        else:
            frames.report(args, kwargs, result)
            return result
        finally:
            speculation.abandon()
            history.active.reset(outer)
        if not _is_graph_break(error):
            with contextlib.suppress(NotImplementedError):
                target(*args, **kwargs)  # if the call is at fault, eager says best what is wrong
        raise _fullgraph_error(error, target, own_history.remedy)

    _compiled.add(compiled)
    compiled._hotpass_history = own_history  # type: ignore[attr-defined]
    return compiled


@functools.cache
def _backend(settings: Settings) -> Callable[..., Any]:
    """One backend for equal settings, so that they share what is compiled for common code."""

    def hotpass(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        can_retry = config.capture_scalar_outputs and not settings.fullgraph
        retry_on = _NEEDS_SIZES if can_retry else ()
        return compile_graph(
            graph,
            inputs,
            check=settings.check,
            budget=settings.budget,
            executors=settings.executors,
            float8=settings.float8,
            retry_on=retry_on,
        )

    return tracer.extend_for(hotpass, shortcuts=not settings.check)


class _NoFullGraph(Exception):
    def __init__(self, error: Exception) -> None:
        self.error = error


class _Skipped(threading.local):
    """What the current call has not been able to compile."""

    def __init__(self) -> None:
        self.codes: list[types.CodeType] = []
        self.graph_calls: int | None = None  # in the process, when it met its first new frame
        self.failures: list[tuple[Line, Exception]] = []
        self.calls: set[Any] = set()  # those with a graph break in them


class _FrameCompiler:
    """Dynamo's callback for a frame that has no compiled code, with Hotpass's policy around it.

    Tracing also fails when the program itself is wrong. So a failure is only reported once the
    frame has run in eager; if that raises, the user sees eager's error and nothing is remembered.
    """

    def __init__(self, callback: Any, settings: Settings, target: Any) -> None:
        self._torchdynamo_orig_backend = callback  # Dynamo follows this name to the backend
        self._settings = settings
        self._target = target
        self._watch = RecompileWatch()
        self._skipped = _Skipped()

    def __call__(self, frame: Any, *args: Any) -> ConvertFrameReturn:
        start = Line(frame.f_code.co_filename, frame.f_code.co_firstlineno)
        speculation.abandon()
        self_tests.run_pending()
        if self._skipped.graph_calls is None:
            self._skipped.graph_calls = _graph_calls()
        history.current().remedy = history.current().remedy or remedy_for(frame, self._target)
        try:
            with compile_lock, compiling(), breaks.noted_in(self._skipped.calls):
                with forks.hiding_lost_gpus():
                    result = self._convert(frame, *args)
                self._watch.frame_compiled(start)
        except Exception as error:
            cause = getattr(error, "inner_exception", error)
            if isinstance(cause, (CompileError, Warning)):  # strict mode, or warnings as errors
                raise cause from cause.__cause__
            if self._settings.fullgraph:
                raise _NoFullGraph(error) from None
            self._skipped.failures.append((line_of_error(error) or start, error))
            result = ConvertFrameReturn()
        action = result.frame_exec_strategy.cur_action
        if action == FrameAction.RUN_ONLY:
            cause = RuntimeError("it has been compiled too many times")
            self._skipped.failures.append((self._watch.last_line or start, cause))
        elif action == FrameAction.SKIP:
            self._skipped.codes.append(frame.f_code)
        return result

    def _convert(self, *args: Any) -> ConvertFrameReturn:
        convert: Callable[..., ConvertFrameReturn] = self._torchdynamo_orig_backend
        try:
            with dynamo_settings(trace_data=True):
                return convert(*args)
        except exc.BackendCompilerFailed as error:
            if not isinstance(error.inner_exception, _NEEDS_SIZES):
                raise
        except exc.InternalTorchDynamoError as error:
            has_lost_size = isinstance(error.__context__, PendingUnbackedSymbolNotFound)
            if self._settings.fullgraph or not has_lost_size:
                raise
        # Tracing has tripped over a size that depends on data. After a graph break, it is known.
        with dynamo_settings(trace_data=False):
            return convert(*args)

    @never_a_frame
    def report(self, args: Any, kwargs: Any, result: Any) -> None:
        """Ends a call that succeeded."""
        if self._skipped.codes or self._skipped.failures or self._skipped.calls:
            self._expect_compiled_code((args, kwargs), result)
            self._end_call(succeeded=True)

    @never_a_frame
    def forgive(self, raised: BaseException) -> None:
        """Ends a call that raised. Eager cannot run all that we can, such as flex on a CPU."""
        failures = self._skipped.failures if isinstance(raised, NotImplementedError) else []
        self._end_call(succeeded=False)
        for line, error in failures:
            fall_back(line, error)

    @torch.compiler.disable
    def _expect_compiled_code(self, inputs: Any, result: Any) -> None:
        """Adds a failure if a module has computed a tensor, and has never run a graph."""
        skipped, module = self._skipped, getattr(self._target, "__self__", None)
        if not skipped.codes or skipped.failures or not isinstance(module, torch.nn.Module):
            return
        own, given = history.current(), set(map(id, tree_leaves(inputs)))
        computes = any(torch.is_tensor(x) and id(x) not in given for x in tree_leaves(result))
        has_run = own.graphs or _graph_calls() != skipped.graph_calls
        if computes and not has_run and not any(n.kind == "fallback" for n in own.notes):
            why = next((f": {note.reason}" for note in own.notes if note.kind == "break"), "")
            cause = RuntimeError(f"no part of {type(module).__name__} runs compiled{why}")
            code = skipped.codes[0]
            skipped.failures.append((Line(code.co_filename, code.co_firstlineno), cause))

    @torch.compiler.disable
    def _end_call(self, succeeded: bool) -> None:
        codes, failures = self._skipped.codes, self._skipped.failures
        self._skipped.codes, self._skipped.failures = [], []
        self._skipped.calls, self._skipped.graph_calls = set(), None
        if succeeded:
            for line, error in failures:
                fall_back(line, error)
        else:
            for code in codes:
                default = FrameExecStrategy(FrameAction.DEFAULT, FrameAction.DEFAULT)
                set_code_exec_strategy(code, default)


def _graph_calls() -> int:
    return sum(graph.calls for graph in list(history.everything.graphs))


def _is_graph_break(error: Exception) -> bool:
    """As opposed to a crash of the tracer, or an exception that the program raises."""
    is_raised = isinstance(error.__cause__ or error.__context__, exc.ObservedException)
    return isinstance(error, exc.Unsupported) and not is_raised


def _fullgraph_error(error: Exception, target: Callable[..., Any], remedy: str) -> CompileError:
    line = line_of_error(error)
    where = outside_torch(line) if line else getattr(target, "__qualname__", target)
    if remedy:
        return CompileError(f"The code at {where} does not fit in one graph. {remedy}")
    remedy = "Drop fullgraph=True to let that part run eagerly"
    if line is None or is_editable(line.file):
        remedy = (
            "Move it out of the compiled function, write it with tensor operations (torch.where, "
            "torch.cond), or drop fullgraph=True to let that part run eagerly"
        )
    return CompileError(
        f"The code at {where} does not fit in one graph: {describe_break(error)}\n{remedy}."
    )
