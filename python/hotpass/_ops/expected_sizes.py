"""What a size that depends on data is likely to be. It serves tuning and memory plans only."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch

# For each frame's `ShapeEnv`, from such a symbol to an expression over the sizes of the inputs.
_expected: "weakref.WeakKeyDictionary[Any, dict[Any, Any]]" = weakref.WeakKeyDictionary()


def expect_size(size: int | torch.SymInt, like: int | torch.SymInt) -> None:
    """For the fake implementation of an operator."""
    if isinstance(size, torch.SymInt) and size.node.hint is None and size.node.expr.is_Symbol:
        expected = like.node.expr if isinstance(like, torch.SymInt) else like
        _expected.setdefault(size.node.shape_env, {})[size.node.expr] = expected


def expected_sizes(shape_env: Any, given: Mapping[str, int]) -> dict[str, int]:
    """By the symbol's name. The inputs have the `given` sizes, or else those that were traced."""
    known = {s: given.get(s.name, value) for s, value in shape_env.backed_var_to_val.items()}
    found = {}
    for symbol, like in _expected.get(shape_env, {}).items():
        value = like if isinstance(like, int) else like.subs(known)
        if isinstance(value, int) or value.is_Integer:
            found[symbol.name] = int(value)
    return found
