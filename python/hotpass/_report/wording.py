"""How a report writes numbers and names."""

import os

from hotpass._report.facts import Layers, Sharding
from hotpass._report.overlap import Overlap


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


def traced(layers: Layers) -> str:
    whys = (f"{count} since {reason}" for reason, count in layers.reasons.items())
    return "; ".join([f"Traced {layers.traced} of {layers.calls} {layers.name}", *whys])


def sharded(sharding: Sharding) -> str:
    ranks = counted(sharding.ranks, "rank")
    return f"{sharding.model} is sharded at ZeRO stage {sharding.stage} on {ranks}"


def rank_peak(sharding: Sharding) -> str:
    budget = sharding.budget_bytes
    within = "" if budget is None else f" of a budget of {size(budget)}"
    return f"{size(sharding.peak_bytes)}{within} ({size(sharding.resident_bytes)} between steps)"


def traffic(sharding: Sharding) -> str:
    gathers, reductions, evictions = map(sharding.count, ("gather", "reduce", "evict"))
    offloads = f", and offloads the state of {evictions}" if evictions else ""
    return (
        f"A step has {counted(gathers, 'all-gather')} and "
        f"{counted(reductions, 'reduce-scatter')} for "
        f"{counted(sharding.buckets, 'bucket')}{offloads}"
    )


def hidden(overlap: Overlap) -> str:
    total = overlap.communicating_seconds
    if not total:
        return "The profile has no collectives"
    return (
        f"Collectives run for {duration(total)} of the {duration(overlap.seconds)} profiled, "
        f"{percent(total - overlap.exposed_seconds, total)} of that beside compute"
    )
