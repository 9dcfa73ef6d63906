"""Keeps a size symbolic when it is written into a message, as in f"got {x.shape[0]} rows".

Dynamo would fix the size to make the text, and so compile again for each one.
"""

from typing import Any

from torch._dynamo.variables.lazy import LazySymNodeFormatString
from torch._dynamo.variables.misc import StringFormatVariable


def build_string(tx: Any, instruction: Any) -> None:
    """Is told of an f-string whose parts are on the stack.

    One without a space may be a key or a name, such as f"layer{i}", which has to be a constant.
    """
    places = range(len(tx.stack) - instruction.arg, len(tx.stack))
    numbers = {i: number for i in places if (number := _number_in(tx.stack[i]))}
    if numbers and any(_is_prose(tx.stack[i]) for i in places if i not in numbers):
        for i, number in numbers.items():
            template = number.fmt_var.as_python_constant()
            tx.stack[i] = StringFormatVariable(template, [number.sym_node_var], {})


def _number_in(part: Any) -> Any:
    value = None if part.is_realized() else part.peek_value()
    return value if isinstance(value, LazySymNodeFormatString) else None


def _is_prose(part: Any) -> bool:
    return not part.is_python_constant() or " " in part.as_python_constant()
