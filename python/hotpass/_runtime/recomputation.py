"""Makes a call and its later recomputation agree, when the recomputing is not ours.

A library's checkpoint function or a reversible layer runs its forward, restores the generators in
backward and runs it again. The second run may be eager, or another graph with other boundaries, so
both runs must take from the generators exactly what eager takes. Fused dropout does not. A graph
that draws random numbers therefore has two variants, and a guard picks one for each call.
"""

import collections
import ctypes
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch._C import _autograd
from torch._C._dynamo import eval_frame
from torch.fx import GraphModule

from hotpass._compat.contexts import running_context
from hotpass._support import history
from hotpass._support.lines import line_of_graph

_MAX_REMEMBERED_CALLS = 8192

# For the generator states that recent calls began with, whether they drew eager's numbers.
_began: collections.OrderedDict[int, bool] = collections.OrderedDict()
_variants_used: set[bool] = set()
# The compiled function that each object for saved-tensor hooks was entered in.
_entered_in: MutableMapping[Any, object] = weakref.WeakKeyDictionary()


def needs_eager_rng(device: int) -> bool:
    """Whether a call that begins now must draw eager's numbers. `device` is -1 for the CPU."""
    if not torch._C._is_fwd_grad_enabled():  # as in the forward of an `autograd.Function`
        return True
    # A non-reentrant checkpoint recomputes under its hooks, through the graphs of its first run.
    if torch._C._current_graph_task_id() != -1 and not hooks_saved_tensors():
        return True
    usual = not torch.is_grad_enabled()  # a first pass, as in a cache of gradients
    if (not usual) not in _variants_used:
        return usual
    state = _generator_state(device)
    return usual if state is None else _began.get(state, usual)


def remembering_rng(run: Callable[..., Any], device: int, is_eager: bool) -> Callable[..., Any]:
    """Has a later call that begins with the same generator state choose the same variant."""

    def call(*args: Any) -> Any:
        before = _generator_state(device)
        outputs = run(*args)
        if before is not None and before != _generator_state(device):
            _began.pop(before, None)
            _began[before] = is_eager
            _variants_used.add(is_eager)
            if len(_began) > _MAX_REMEMBERED_CALLS:
                _began.popitem(last=False)
        return outputs

    return call


def forget_calls() -> None:
    _began.clear()
    _variants_used.clear()


def note_hooks(hooks: Any) -> None:
    """Is told when saved-tensor hooks are entered. Torch's and our own recompute nothing unseen."""
    package = getattr(hooks.pack_hook, "__module__", None) or ""
    context = None if package.partition(".")[0] in ("torch", "hotpass") else running_context()
    if context is not None:
        _entered_in[hooks] = context


def must_save_as_eager(graph: GraphModule) -> bool:
    """Is asked by a graph that runs under saved-tensor hooks, which may be a checkpoint's.

    Its recomputation then has to save the same tensors. If the hooks were entered inside the
    compiled function, backward would recompute outside it, in eager. Otherwise it calls the same
    compiled function, and must get the same graph. Dynamo tries a frame's latest graph first, which
    after a recompile may be a more general one, so it is told to keep its present order.
    """
    eval_frame._set_lru_cache(False)  # type: ignore[attr-defined,unused-ignore]
    pack, _ = _autograd._top_saved_tensors_default_hooks(True)
    contexts = [context for hooks, context in _entered_in.items() if hooks.pack_hook is pack]
    if not contexts or running_context() not in contexts:
        return False
    reason = "saved-tensor hooks that the compiled function has entered may recompute it"
    history.note("fallback", line_of_graph(graph), reason)
    return True


def hooks_saved_tensors() -> bool:
    return _autograd._top_saved_tensors_default_hooks(True) is not None


def _generator_state(device: int) -> int | None:
    """A hash of it. While a CUDA graph is captured, it has no one value."""
    if device >= 0 and torch.cuda.is_current_stream_capturing():
        return None
    generator = torch.default_generator if device < 0 else torch.cuda.default_generators[device]
    state = generator.get_state()
    return hash((device, ctypes.string_at(state.data_ptr(), state.nbytes)))
