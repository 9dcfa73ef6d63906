"""A place in the user's program."""

from typing import NamedTuple


class Line(NamedTuple):
    """A line of the user's source."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"
