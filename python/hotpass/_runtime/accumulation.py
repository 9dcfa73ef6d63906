"""Decides which gradients backward may add to their `.grad` by itself.

Autograd then gets None for those. That saves a pass over each and the memory for all, and is done
only where nothing that hangs on autograd's own accumulation could tell.
"""

import itertools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from hotpass._runtime.backward_pass import BackwardPass, accumulators_of, hooks_of
from hotpass._runtime.overlaps import storage_of

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SAMPLES = 4  # of a graph's weights, which show whether this step accumulates at all


class Accumulation:
    """Finds those gradients for the calls of one graph."""

    def __init__(self) -> None:
        self._samples: list[weakref.ref[torch.Tensor]] = []

    def existing_gradients(self, ctx: Any, read: Sequence[Any]) -> dict[int, torch.Tensor]:
        """By the input's position. `ctx` is the graph's node, and `read` what backward takes."""
        samples = [sample() for sample in self._samples]
        if samples and all(weight is not None and weight.grad is None for weight in samples):
            return {}
        # That is false in `autograd.grad` and in `backward(inputs=...)`.
        if not torch.autograd._is_checkpoint_valid() or torch.is_anomaly_enabled():
            return {}
        leaves = accumulators_of(ctx)
        weights = [node.variable for node in leaves.values()]
        lasting = [weight for weight in weights if isinstance(weight, torch.nn.Parameter)]
        self._samples = [weakref.ref(w) for w in lasting[:: len(lasting) // _SAMPLES + 1]]
        if all(weight.grad is None for weight in weights):
            return {}
        # A hook on one weight may read the `.grad` of another. DDP's, in C++, waits for them all.
        if any(True for node in leaves.values() for _ in hooks_of(node)):
            return {}
        if (current := BackwardPass.through(ctx)) is None:
            return {}
        # Autograd adds up all of a weight's shares first, so that no hook sees a part of them.
        found = {
            position: weight.grad
            for (position, node), weight in zip(leaves.items(), weights, strict=True)
            if _is_plain(weight) and current.is_only_edge_to(node)
        }
        if not found or not all(map(_is_alone_on, {grad.device for grad in found.values()})):
            return {}
        return _without_overlaps(found, read)


def _is_plain(weight: torch.Tensor) -> bool:
    grad = weight.grad
    return (
        type(grad) is torch.Tensor
        and type(weight) in _PLAIN
        and weight.requires_grad
        and not grad.requires_grad
        and grad.layout == weight.layout == torch.strided
        and grad.dtype == weight.dtype
        and grad.stride() == weight.stride()
        and not (grad.is_neg() or grad._is_zerotensor() or grad.is_inference())
    )


def _is_alone_on(device: torch.device) -> bool:
    """Whether the addition is ordered with all others, without autograd's lock and events."""
    if device.type == "cuda":  # which has one thread for all backward passes
        return bool(torch.cuda.current_stream(device) == torch.cuda.default_stream(device))
    main = threading.main_thread()
    others = (thread for thread in threading.enumerate() if thread is not main)
    return threading.current_thread() is main and all(thread.daemon for thread in others)


def _without_overlaps(
    gradients: dict[int, torch.Tensor], read: Sequence[Any]
) -> dict[int, torch.Tensor]:
    """Leaves out those that backward reads, and gives none if two of them share an element."""
    storages = {storage_of(x) for x in read if _has_storage(x)}
    gradients = {k: x for k, x in gradients.items() if storage_of(x) not in storages}
    spans = sorted((x.data_ptr(), x.data_ptr() + x.nbytes) for x in gradients.values())
    return {} if any(a[1] > b[0] for a, b in itertools.pairwise(spans)) else gradients


def _has_storage(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and torch._C._has_storage(x)
