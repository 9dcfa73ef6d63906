"""`memory_budget=` and `max_shapes=`, as users write them."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

_SCALES = {"": 1} | {
    prefix + infix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for infix, base in (("", 1000), ("i", 1024))
}


@dataclass(frozen=True)
class Budget:
    """The bytes that a step may take, and the largest shape of each input, by name."""

    bytes: int
    shapes: tuple[tuple[str, tuple[int, ...]], ...]


def parse_budget(
    memory_budget: int | float | str | None, max_shapes: Mapping[str, Sequence[int]] | None
) -> Budget | None:
    shapes = parse_shapes(max_shapes)
    return None if memory_budget is None else Budget(parse_bytes(memory_budget), shapes)


def parse_bytes(value: int | float | str) -> int:
    """A number of bytes, or text such as "20GiB" or "1.5 GB"."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise TypeError(f'memory_budget must be bytes or text such as "20GiB", not {value!r}')
    count = value if not isinstance(value, str) else math.nan
    if match := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([kmgt]i?|)b?\s*", str(value).lower()):
        count = float(match[1]) * _SCALES[match[2]]
    if not 1 <= count < 2**63:
        raise ValueError(f'memory_budget must be a size such as "20GiB" or "512MB", not {value!r}')
    return int(count)


def parse_shapes(
    max_shapes: Mapping[str, Sequence[int]] | None,
) -> tuple[tuple[str, tuple[int, ...]], ...]:
    if max_shapes is None:
        return ()
    if not isinstance(max_shapes, Mapping):
        raise TypeError(f"max_shapes must map names of inputs to shapes, not {max_shapes!r}")
    for name, shape in max_shapes.items():
        if not (
            isinstance(name, str)
            and isinstance(shape, tuple | list)
            and all(type(size) is int and 0 < size < 2**63 for size in shape)
        ):
            raise ValueError(
                f'max_shapes takes entries such as "input_ids": (8, 2048), not {name!r}: {shape!r}'
            )
    return tuple(sorted((name, tuple(shape)) for name, shape in max_shapes.items()))


def format_bytes(count: int) -> str:
    """Text that `parse_bytes` reads as `count` or a little more."""
    for unit in ("GiB", "MiB", "KiB"):
        if count >= (scale := _SCALES[unit[:2].lower()]):
            return f"{math.ceil(100 * count / scale) / 100:g}{unit}"
    return f"{count}B"
