"""`hotpass.explain`."""

import dataclasses
import functools
import json
import os
from pathlib import Path

import torch

from hotpass._report import facts, page, text
from hotpass._report.advice import advise
from hotpass._report.bandwidth import measure
from hotpass._report.overlap import overlap_in
from hotpass._report.owners import histories_of
from hotpass._support import history

_JSON_VERSION = 1


def explain(
    compiled: object = None, /, *, profile: torch.profiler.profile | None = None
) -> "Report":
    """A report of what `compiled` has run so far. With no argument, of the whole process.

    `compiled` is what `hotpass.compile` or `torch.compile(backend="hotpass")` gave, or a module
    with such parts. `profile` is a finished profile of a step, from which the report shows all
    collectives against compute, whoever started them.
    """
    histories = [history.everything] if compiled is None else histories_of(compiled)
    return Report(facts.gather(histories, None if profile is None else overlap_in(profile)))


class Report:
    """What the compiler did. Print it, or save it as a page or as JSON."""

    def __init__(self, found: facts.Facts) -> None:
        self._facts = found
        self._advice = advise(found)

    def __repr__(self) -> str:
        return text.render(self._facts, self._advice)

    def to_json(self) -> str:
        """Everything in the report, in the form that docs/explain.md gives."""
        content = dataclasses.asdict(self._facts)
        more = {"bandwidth": self._bandwidth, "advice": self._advice}
        return json.dumps({"version": _JSON_VERSION, **content, **more}, indent=1)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one page, which needs no other file, no network and no scripts."""
        html = page.render(self._facts, self._advice, self._bandwidth)
        Path(path).write_text(html, encoding="utf-8", errors="replace")

    @functools.cached_property
    def _bandwidth(self) -> dict[str, float | None]:
        devices = {action.device for action in self._facts.actions() if action.bytes}
        return {device: measure(device) for device in sorted(devices)}
