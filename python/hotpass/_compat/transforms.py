"""Tells whether a trace is inside `torch.func` transforms, and leaves them if it fails."""

import contextlib
from collections.abc import Iterator

import torch
from torch._C import _functorch
from torch.autograd import forward_ad


def is_transforming() -> bool:
    return _functorch.get_dynamic_layer_stack_depth() > 0 or forward_ad._current_level >= 0


@contextlib.contextmanager
def unwound_on_failure() -> Iterator[None]:
    """A graph enters and leaves a transform in separate nodes, with no `finally` between them."""
    depth, level = _functorch.get_dynamic_layer_stack_depth(), forward_ad._current_level
    tangents, in_place = (
        torch._C._is_fwd_grad_enabled(),
        _functorch.get_inplace_requires_grad_allowed(),
    )
    refusal = torch._C._autograd._saved_tensors_hooks_get_disabled_error_message()
    try:
        yield
    except BaseException:
        _functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)
        while forward_ad._current_level > level:
            forward_ad.exit_dual_level()
        with contextlib.suppress(RuntimeError):  # A graph's node enters a level in C++ alone.
            torch._C._exit_dual_level(level=level + 1)
        torch._C._set_fwd_grad_enabled(tangents)
        _functorch.set_inplace_requires_grad_allowed(in_place)
        if refusal is None:
            torch._C._autograd._saved_tensors_hooks_enable()
        raise
