"""Hands a graph that Dynamo has captured to lowering, and runs it eagerly if that fails."""

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.exc import RestartAnalysis, TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import GraphModule

from hotpass._budget import Budget
from hotpass._capture import failure_logs, failures
from hotpass._capture.records import recording
from hotpass._capture.settings import compiling
from hotpass._check import compile_checked
from hotpass._compat.table import FEATURES, WHOLE_STEP
from hotpass._compat.transforms import unwound_on_failure
from hotpass._executors import BUILT_IN, BuiltIn, Executor, claims_of
from hotpass._lowering import corrections, eager_rng, pipeline
from hotpass._lowering.claims import ExecutorError
from hotpass._runtime.budget import GraphBudget
from hotpass._runtime.float8 import require_float8
from hotpass._runtime.speculation import confirming
from hotpass._support.errors import BudgetError, fall_back
from hotpass._support.history import GraphRecord
from hotpass._support.lines import line_of_graph


def compile_graph(
    graph: GraphModule,
    inputs: Sequence[Any],
    *,
    check: bool = False,
    budget: Budget | None = None,
    executors: tuple[Executor | BuiltIn, ...] = BUILT_IN,
    float8: bool = False,
    retry_on: tuple[type[Exception], ...] = (),
) -> Callable[..., Any]:
    """Compiles `graph`. If that fails, returns it as it is, to run eagerly.

    The exceptions in `retry_on` pass instead, for the caller to trace the frame again.
    """
    passed_on: tuple[type[Exception], ...] = (
        RestartAnalysis,
        BudgetError,
        ExecutorError,
        *retry_on,
    )
    if float8:
        require_float8(inputs)
    order = None if executors == BUILT_IN else claims_of(executors)
    compiler = pipeline.Compiler(order, float8)
    log, tx = failure_logs.take_points(graph), _translator()
    code = tx and tx.f_code
    has_effects = tx and failures.has_effects(graph, tx)
    parts = pipeline.parts_of(graph)
    try:
        if _needs_feature_that_is_off(parts):
            return failures.recovering(graph.forward, None, log)
        with compiling(), unwound_on_failure(), recording(graph) as record:
            pipeline.rewrite(
                graph, inputs, order, check_ranks=corrections.RankDependsOnData in retry_on
            )
            record.has_budget = budget is not None
            if check:
                run = compile_checked(graph, inputs, order, record)
            elif (step := _lower_step(graph, inputs, compiler, record)) is not None:
                run = step
            else:
                graph_budget = GraphBudget(budget, graph, inputs) if budget else None
                run = pipeline.lower(graph, inputs, graph_budget, order, record, float8=float8)
            if record.executable is not None and record.executable.randomness is not None:
                run = eager_rng.guard_variant(run, graph, inputs)
            run = record.counting(run)
    except passed_on:
        raise
    except Exception as error:
        if corrections.takes_gradients(graph):
            _retry_with_fixed_sizes()
        fall_back(line_of_graph(graph), error, graph.print_readable(print_output=False))
        run = graph
    for part in parts:
        corrections.drop_checkpoints(part)
    if run is graph or check:  # nothing takes back its writes
        return failures.recovering(graph.forward if run is graph else run, None, log)
    return confirming(failures.recovering(run, code if has_effects else None, log), code)


def _translator() -> Any:
    """None if the graph does not come from Dynamo."""
    with contextlib.suppress(AttributeError):
        return InstructionTranslator.current_tx()
    return None


def _lower_step(
    graph: GraphModule, inputs: Sequence[Any], compiler: pipeline.Compiler, record: GraphRecord
) -> Callable[..., Any] | None:
    """Gives None unless the graph holds a backward or an update."""
    if not WHOLE_STEP.is_on:
        return None
    from hotpass._capture.tracer import steps

    return steps.lower(graph, inputs, compiler, record)


def _retry_with_fixed_sizes() -> None:
    """Some of torch's formulas for second derivatives cannot take symbolic sizes."""
    log: Any = InstructionTranslator.current_tx().speculation_log
    if not hasattr(log, "hotpass_fixed_sizes"):
        log.hotpass_fixed_sizes = True  # for `tracer/derivatives.py`
        log.clear()
        raise TensorifyScalarRestartAnalysis  # the one restart that Dynamo takes from a backend


def _needs_feature_that_is_off(parts: Sequence[GraphModule]) -> bool:
    """The warning was given when the feature was turned off."""
    return any(
        re.fullmatch(feature.eager_calls, str(getattr(node.target, "__name__", node.target)))
        for feature in FEATURES
        if feature.eager_calls and not feature.is_on
        for part in parts
        for node in part.graph.nodes
        if node.op in ("call_function", "call_method")
    )
