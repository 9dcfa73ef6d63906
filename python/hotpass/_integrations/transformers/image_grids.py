"""Leaves to Python the code that walks a batch's images one by one, as Qwen-VL's does.

It loops over the rows of a `grid_thw` tensor to lay out positions. Compiled, it would make a dozen
tiny graphs, and make them again for each number of images. The vision tower and the language model
that it calls are compiled, as one graph each.
"""

import types
from collections.abc import Callable, Iterable
from typing import Any

from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

from hotpass._capture.tracer.breaks import break_graph
from hotpass._integrations import stock

_HELPERS = "transformers.vision_utils"


def call_function(
    original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    code, given = function.get_code(), (*function.self_args(), *args)
    if _takes_grids(code) and tx.output.is_root_tracer() and not tx.output.root_tx.one_graph:
        named = dict(zip(code.co_varnames[: code.co_argcount], given, strict=False)) | kwargs
        owner = given[0].python_type() if "self" in named else None
        grids = (named[name] for name in filter(_is_grid, named))
        has_images = not all(grid.is_python_constant() for grid in grids)
        if has_images and _walks_images(code, function.get_globals(), owner):
            break_graph("A loop over the images of a batch", "Python runs it, for any number.")
    return original(function, tx, args, kwargs)


def convert_frame(
    original: Callable[..., Any], converter: Any, frame: Any, *args: Any, **kwargs: Any
) -> Any:
    code = frame.f_code
    if _takes_grids(code):
        has_images = any(frame.f_locals[name] is not None for name in _grids(code))
        if has_images and _walks_images(code, frame.f_globals, type(frame.f_locals.get("self"))):
            calls_layers = code.co_name == "forward" or code.co_name.endswith("_features")
            callees = FrameAction.DEFAULT if calls_layers else FrameAction.SKIP
            strategy = FrameExecStrategy(FrameAction.SKIP, callees)
            return ConvertFrameReturn(frame_exec_strategy=strategy)
    return original(converter, frame, *args, **kwargs)


def _is_grid(name: str) -> bool:
    return name.endswith("grid_thw")


def _grids(code: types.CodeType) -> Iterable[str]:
    return filter(_is_grid, code.co_varnames[: code.co_argcount])


def _takes_grids(code: types.CodeType) -> bool:
    return any(_grids(code))


def _walks_images(code: types.CodeType, namespace: dict[str, Any], owner: type | None) -> bool:
    is_known = namespace.get("__name__") == _HELPERS or hasattr(owner, "get_rope_index")
    return is_known and stock.is_in(code, "transformers")
