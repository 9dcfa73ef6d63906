"""What to tell a user whose model DeepSpeed has sharded."""

from torch import nn


def remedy(module: nn.Module) -> str:
    if not any(hasattr(weight, "ds_id") for weight in module.parameters(recurse=False)):
        return ""
    return (
        "DeepSpeed's ZeRO stage 3 runs hooks around every module, and no graph can hold those. Use "
        "its stage 1 or 2, or hotpass.shard(model, stage=3) in its place."
    )
