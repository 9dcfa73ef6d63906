"""The generated source of a kernel."""

from typing import NamedTuple


class Source(NamedTuple):
    name: str
    text: str
    device: int  # a GPU's index, or -1 for the CPU
    needs_hopper: bool
