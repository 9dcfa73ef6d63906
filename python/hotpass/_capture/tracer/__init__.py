"""What Hotpass adds to Dynamo's tracer.

Dynamo has no hooks for these, so a few of its functions are wrapped. Each wrapper acts only in a
frame that is being traced for one of Hotpass's backends.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch._dynamo import config, pgo
from torch._dynamo.convert_frame import CatchErrorsWrapper
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslatorBase, compare_op_handlers, tls
from torch._dynamo.utils import get_optimize_ddp_mode
from torch._dynamo.variables import builder, functions, misc, nn_module, optimizer
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable
from torch._dynamo.variables.tensor import TensorVariable
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable
from torch._subclasses import fake_impls

from hotpass._capture import records
from hotpass._capture.layers import effects, layer_guards, replayed_effects, stacks, tensor_hooks
from hotpass._capture.tracer import (
    breaks,
    chances,
    checks,
    forks,
    hooks,
    lists,
    logs,
    optimizers,
    sizes,
    unique,
)
from hotpass._capture.tracer.logs import LOGGING_FUNCTIONS
from hotpass._integrations.transformers import experts, recorders
from hotpass._lowering import precompile

__all__ = ["LOGGING_FUNCTIONS", "extend_for"]

Backend = TypeVar("Backend", bound=Callable[..., Any])

_backends: list[object] = []


def extend_for(backend: Backend) -> Backend:
    """Turns the extensions on for the frames that `backend` compiles."""
    if not _backends:
        _wrap(builder, "_automatic_dynamic", sizes.choose_dynamic_sizes)
        _wrap(builder, "_automatic_dynamic", sizes.fix_gradient_buffer)
        _wrap(pgo.CodeId, "make", sizes.identify_code, _current_output)
        _wrap(misc.DebuggingVariable, "call_function", logs.call_function)
        _wrap(misc.LoggingLoggerVariable, "call_method", logs.call_method)
        _wrap(nn_module.UnspecializedNNModuleVariable, "call_function", stacks.call_module)
        _wrap(nn_module.UnspecializedNNModuleVariable, "call_function", hooks.call_module)
        _wrap(CheckpointHigherOrderVariable, "call_function", stacks.call_checkpoint)
        _wrap(TensorVariable, "_method_register_hook", tensor_hooks.register)
        for extension in (breaks, replayed_effects, experts, optimizers, recorders):
            _wrap(functions.BaseUserFunctionVariable, "call_function", extension.call_function)
        for extension in (checks, experts, forks, lists):
            _wrap(TorchInGraphFunctionVariable, "call_function", extension.call_torch)
        _wrap(functions.SkipFunctionVariable, "call_function", optimizers.call_skipped)
        _wrap(optimizer, "_is_static_for_cudagraphs", optimizers.is_static, _current_output)
        _wrap(
            optimizer.OptimizerVariable,
            "map_sources_and_install_guards",
            optimizers.guard_shared_gradients,
        )
        _wrap(builder, "make_dupe_guard", optimizers.guard_duplicate, _current_output)
        _precede(
            builder.VariableBuilder,
            "wrap_symfloat",
            lambda b: b.tx.output,
            optimizers.expect_change,
        )
        _precede(
            builder.VariableBuilder, "__call__", lambda b: b.tx.output, layer_guards.guard_alias
        )
        _precede(SideEffects, "check_allowed_side_effect", effects.output_of, effects.note_write)
        _precede(SideEffects, "store_attr", effects.output_of, effects.note_store)
        _precede(OutputGraph, "mark_bytecode_tracing_start", lambda o: o, precompile.begin)
        _wrap(fake_impls, "_unique", unique.predict, _current_output)
        compare_op_handlers["<"] = _extended(
            compare_op_handlers["<"], chances.compare_less, _current_output
        )
        _keep_graphs_whole()
        _note_breaks()
    _backends.append(backend)
    return backend


def _wrap(
    owner: object,
    name: str,
    extension: Callable[..., Any],
    output_of: Callable[..., Any] = lambda subject, tx, *_: tx.output,
) -> None:
    setattr(owner, name, _extended(getattr(owner, name), extension, output_of))


def _extended(
    original: Callable[..., Any], extension: Callable[..., Any], output_of: Callable[..., Any]
) -> Callable[..., Any]:
    """Routes a function through `extension`. `output_of` finds the graph from its arguments."""

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _is_ours(getattr(output_of(*args), "compiler_fn", None)):
            return extension(original, *args, **kwargs)
        return original(*args, **kwargs)

    return wrapper


def _precede(
    owner: type, name: str, output_of: Callable[..., Any], hook: Callable[..., None]
) -> None:
    """Calls `hook` before a method. `output_of` finds the frame's graph from its `self`."""

    def extension(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        hook(*args)
        return original(*args, **kwargs)

    _wrap(owner, name, extension, lambda self, *_: output_of(self))


def _current_output(*_: Any) -> Any:
    """For a function that is not given the tracer."""
    return getattr(getattr(tls, "current_tx", None), "output", None)


def _keep_graphs_whole() -> None:
    """Under DDP, Dynamo would cut a graph at each bucket. Our bucket nodes overlap without that."""
    original = CatchErrorsWrapper.__call__

    @functools.wraps(original)
    def convert(self: Any, *args: Any) -> Any:
        if get_optimize_ddp_mode() != "ddp_optimizer" or not _is_ours(self):
            return original(self, *args)
        with config.patch(optimize_ddp=False):
            return original(self, *args)

    CatchErrorsWrapper.__call__ = convert  # type: ignore[method-assign,assignment]


def _note_breaks() -> None:
    original: Callable[..., None] = InstructionTranslatorBase.log_graph_break

    @functools.wraps(original)
    def log(tx: Any, code_options: Any, reason: str, exc: Any) -> None:
        if _is_ours(tx.output.compiler_fn):
            records.note_break(exc)
        original(tx, code_options, reason, exc)

    InstructionTranslatorBase.log_graph_break = log  # type: ignore[method-assign,assignment]


def _is_ours(backend: Any) -> bool:
    while backend is not None:
        if any(backend is ours for ours in _backends):
            return True
        backend = (
            getattr(backend, "_torchdynamo_orig_backend", None)
            or getattr(backend, "compiler_fn", None)  # from torch.compile
        )
    return False
