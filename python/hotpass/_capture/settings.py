"""The settings that hold while Hotpass compiles, and only then."""

import contextlib
import logging
import warnings
from collections.abc import Iterator

import torch
from torch._dynamo import config
from torch._dynamo.utils import get_optimize_ddp_mode

from hotpass._compat import patches
from hotpass._compat.table import LOGGING, MEMOS
from hotpass._support.collector import no_collection
from hotpass._support.progress import progress

LOG_LEVELS = ("debug", "info", "warning", "error", "critical", "log")
_LOGGING_FUNCTIONS = (print, warnings.warn, *(getattr(logging, level) for level in LOG_LEVELS))

_EXACT_GUARDS = {
    "skip_guards_on_constant_func_defaults": False,
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later never runs
    "skip_tensor_guards_with_matching_dict_tags": False,  # or an unfrozen weight stays frozen
    "use_numpy_random_stream": True,  # or torch draws instead, and `np.random.seed` has no effect
}
_DYNAMO = {
    "fake_tensor_cache_enabled": False,  # with each layer traced once, it costs more than it saves
    "recompile_limit": 32,  # libraries share one wrapper function among many kinds of layer
    "suppress_errors": False,
}
# Older releases mark an FX trace for all threads, and each then refuses to call compiled code.
_FOR_OTHER_THREADS = {"force_compile_during_fx_trace": True} if torch.__version__ < "2.16" else {}
_NOISY_LOGGERS = (
    "torch._dynamo",
    "torch._guards",
    "torch._subclasses.fake_tensor",
    "torch.fx.experimental.recording",
    "torch.fx.experimental.symbolic_shapes",
)


def exact_guards() -> contextlib.AbstractContextManager[None]:
    """Turns off Dynamo's shortcuts that miss a change. Both entry points compile under this."""
    changes: dict[str, object] = dict(_EXACT_GUARDS)
    if get_optimize_ddp_mode() == "ddp_optimizer":
        changes["optimize_ddp"] = False  # one graph overlaps with DDP as well as one per bucket
    return config.patch(changes)


def dynamo_settings(*, trace_data: bool) -> contextlib.AbstractContextManager[None]:
    """Sets Dynamo up for training. With `trace_data`, sizes and numbers may depend on data."""
    changes = {
        **_DYNAMO,
        "capture_dynamic_output_shape_ops": trace_data,
        "capture_scalar_outputs": trace_data,
        "reorderable_logging_functions": {
            *config.reorderable_logging_functions,
            *(_LOGGING_FUNCTIONS if LOGGING.is_on else ()),
        },
    }
    return config.patch(changes)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Shows progress in place of torch's logs and warnings, and pauses the garbage collector."""
    with quiet_logs(), no_collection(), warnings.catch_warnings(), progress():
        warnings.filterwarnings("ignore", module=r"torch\.(_dynamo|autograd)\.")
        with patches.applied(MEMOS), config.patch(_FOR_OTHER_THREADS):
            yield


@contextlib.contextmanager
def quiet_logs() -> Iterator[None]:
    loggers = map(logging.getLogger, _NOISY_LOGGERS)
    unasked = {log: log.level for log in loggers if log.getEffectiveLevel() == logging.WARNING}
    try:
        for log in unasked:
            log.setLevel(logging.CRITICAL)
        yield
    finally:
        for log, level in unasked.items():
            log.setLevel(level)
