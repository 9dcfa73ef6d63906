"""How much of a profile's communication was hidden behind compute."""

from collections.abc import Iterable
from dataclasses import dataclass

from hotpass._report.profiles import Span, read_profile


@dataclass(frozen=True)
class Overlap:
    seconds: float
    computing_seconds: float
    communicating_seconds: float
    exposed_seconds: float  # communicating and not computing
    compute: list[tuple[float, float]]
    collectives: list[Span]


def overlap_in(profile: object) -> Overlap:
    compute, collectives = read_profile(profile)
    both = [*compute, *collectives]
    if not both:
        raise ValueError("the profile is empty; take a training step inside it")
    first, last = min(span.start for span in both), max(span.end for span in both)
    computing, communicating = _covered(compute), _covered(collectives)
    return Overlap(
        seconds=last - first,
        computing_seconds=computing,
        communicating_seconds=communicating,
        # Rounding may take the difference past either bound.
        exposed_seconds=min(max(_covered(both) - computing, 0), communicating),
        compute=[(start - first, end - first) for start, end in _union(compute)],
        collectives=[Span(name, start - first, end - first) for name, start, end in collectives],
    )


def _union(spans: Iterable[Span]) -> list[tuple[float, float]]:
    merged: list[tuple[float, float]] = []
    for _, start, end in sorted(spans, key=lambda span: span.start):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        else:
            merged.append((start, end))
    return merged


def _covered(spans: Iterable[Span]) -> float:
    return sum(end - start for start, end in _union(spans))
