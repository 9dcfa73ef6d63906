"""What autograd needs of a compiled graph."""

from typing import Any, Protocol


class Compiled(Protocol):
    """The two halves of a graph, as the core compiles them."""

    saved_tensors: int
    saved_sizes: int

    def forward(self, args: list[Any]) -> list[Any]: ...
    def backward(self, args: list[Any]) -> list[Any]: ...
