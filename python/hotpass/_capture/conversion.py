"""What happens around each frame that Dynamo compiles for Hotpass, by either entry point."""

from collections.abc import Callable
from typing import Any

from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.types import ConvertFrameReturn

from hotpass._capture import self_tests, tracer
from hotpass._capture.settings import exact_guards
from hotpass._compat import patches
from hotpass._compat.table import COMPILER
from hotpass._compat.threads import register_fake_device


def convert_frame(original: Callable[..., Any], converter: Any, *args: Any) -> Any:
    scopes = tracer.scopes_for(converter)
    if scopes is patches.OTHER_FRAME:
        with patches.compiling_frame(scopes):
            return original(converter, *args)
    self_tests.run_pending()
    if not COMPILER.is_on:
        return ConvertFrameReturn()
    with compile_lock, patches.compiling_frame(scopes), exact_guards():
        register_fake_device()
        patches.verify(essential=COMPILER)
        return original(converter, *args)
