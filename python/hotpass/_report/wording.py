"""How a report writes numbers and names."""

import os


def size(count: float) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >= 1 << shift:
            return f"{count / (1 << shift):.1f} {unit}"
    return f"{count:.0f} B"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


def percent(part: float, whole: float) -> str:
    return f"{100 * part / whole:.0f}%" if whole else "-"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def place(line: str) -> str:
    """A line of source, without the folders of its file."""
    return os.path.basename(line)


def at(line: str) -> str:
    return f" at {place(line)}" if line else ""


def operator(name: str) -> str:
    """`aten.mul.Tensor` is `mul`, and `mine.scale.default` is `mine.scale`."""
    parts = name.split(".")
    return parts[1] if parts[0] in ("aten", "hotpass") and parts[1:] else ".".join(parts[:2])
