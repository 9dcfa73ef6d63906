"""The IR's spelling of constants."""

import torch

from hotpass._support.dtypes import DTYPES

_ENUMERATIONS: dict[object, str] = {
    **{dtype: f"dtype({name})" for dtype, name in DTYPES.items()},
    torch.strided: "layout(strided)",
    torch.contiguous_format: "format(contiguous)",
    torch.preserve_format: "format(preserve)",
    torch.channels_last: "format(channels_last)",
    torch.channels_last_3d: "format(channels_last_3d)",
}


def literal(value: object) -> str | None:
    """`value` as an argument, or None if it has to go into the object table."""
    if value is None:
        return "none"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int):
        return str(int(value)) if -(2**63) <= value < 2**63 else None
    if isinstance(value, float):
        return repr(float(value))
    if isinstance(value, str):
        return quote(value)
    if isinstance(value, torch.device):
        name = device_name(value)
        return name and f"device({name})"
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return _ENUMERATIONS.get(value)
    return None


def quote(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return f'"{escaped}"'


def device_name(device: torch.device) -> str | None:
    """The IR's name for a device, or None if the core generates no code for it."""
    if device.type == "cuda":
        return f"cuda:{torch.cuda.current_device() if device.index is None else device.index}"
    return "cpu" if device.type == "cpu" else None
