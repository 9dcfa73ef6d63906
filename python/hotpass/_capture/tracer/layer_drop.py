"""Decides `if torch.rand([]) < rate` where the rate is zero, which would break the graph.

Models with LayerDrop, such as OPT, BART and Whisper, ask that before each layer.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.variables import ConstantVariable, TensorVariable

from hotpass._compat.nodes import version

_TAKE_A_TRUTH = ("POP_JUMP_", "TO_BOOL")


def compare_less(original: Callable[..., Any], tx: Any, args: Any, kwargs: Any) -> Any:
    draw, rate = args
    if (
        _is_one_draw(draw)
        and tx.next_instruction.opname.startswith(_TAKE_A_TRUTH)
        and rate.is_python_constant()
        and type(rate.as_python_constant()) in (int, float)
        and rate.as_python_constant() == 0
    ):
        return ConstantVariable.create(False)
    return original(tx, args, kwargs)


def _is_one_draw(value: Any) -> bool:
    if type(value) is not TensorVariable:
        return False
    node = value.proxy.node
    return node.target is torch.rand and value.ndim == 0 and version(node) == 0
