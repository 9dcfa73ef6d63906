"""A stand-in for timm's `checkpoint_seq`.

That checkpoints a closure which picks its layers by index, so each layer would be traced anew.
"""

from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint


def checkpoint_each(
    functions: Any,
    x: Any,
    every: int = 1,
    flatten: bool = False,
    skip_last: bool = False,
    use_reentrant: bool | None = None,
) -> Any:
    from timm.layers import use_reentrant_ckpt

    is_sequence = isinstance(functions, (nn.Sequential, nn.ModuleList, list, tuple))
    if every != 1 or flatten or skip_last or not is_sequence:
        return NotImplemented
    is_reentrant = use_reentrant_ckpt() if use_reentrant is None else use_reentrant
    for layer in functions.children() if isinstance(functions, nn.Sequential) else functions:
        x = checkpoint(layer, x, use_reentrant=is_reentrant)
    return x
