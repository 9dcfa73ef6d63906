"""What happens around each frame that Dynamo compiles for Hotpass, by either entry point."""

import types
from collections.abc import Callable
from typing import Any

from torch._dynamo import exc
from torch._dynamo.convert_frame import ConvertFrame, compile_lock
from torch._dynamo.types import ConvertFrameReturn

from hotpass._capture import self_tests, tracer
from hotpass._capture.settings import exact_guards
from hotpass._compat import patches
from hotpass._compat.table import COMPILER
from hotpass._compat.threads import register_fake_device
from hotpass._compat.transforms import unwound_on_failure
from hotpass._support import history
from hotpass._support.errors import fall_back, is_strict
from hotpass._support.lines import line_of_error
from hotpass._support.location import Line

_failed: set[Line] = set()


def convert_frame(original: Callable[..., Any], converter: Any, frame: Any, *args: Any) -> Any:
    scopes = tracer.scopes_for(converter)
    if scopes is patches.OTHER_FRAME:
        with patches.compiling_frame(scopes):
            return original(converter, frame, *args)
    self_tests.run_pending()
    if not COMPILER.is_on:
        return ConvertFrameReturn()
    with compile_lock, patches.compiling_frame(scopes), exact_guards():
        register_fake_device()
        patches.verify(essential=COMPILER)
        try:
            with unwound_on_failure():
                return original(converter, frame, *args)
        except (AssertionError, exc.InternalTorchDynamoError, exc.TorchRuntimeError) as error:
            if history.active.get() is not None or is_strict() or _wants_one_graph(converter):
                raise  # `hotpass.compile` has a policy of its own
            return _leave_to_eager(frame.f_code, error)


def _wants_one_graph(converter: Any) -> bool:
    return not isinstance(converter._torchdynamo_orig_backend, ConvertFrame)


def _leave_to_eager(code: types.CodeType, error: Exception) -> ConvertFrameReturn:
    """The fault may be in the call and not in the tracer, so the code gets a second chance."""
    start = Line(code.co_filename, code.co_firstlineno)
    fall_back(line_of_error(error) or start, error)
    has_failed_before = start in _failed
    _failed.add(start)
    return ConvertFrameReturn(apply_to_code=has_failed_before)
