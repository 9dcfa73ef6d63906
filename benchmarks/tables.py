"""Turns the record of measurements into the Markdown of the manual's tables."""

import statistics
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from contestants import CONTESTANTS
from race import FIELD, GROUPS, SIX
from record import Run

Record = dict[str, Any]
Row = dict[str, Any]

_MODELS = {
    "gpt2": "GPT-2 124M",
    "bert": "BERT-base",
    "roberta": "RoBERTa, widened",
    "qwen2": "Qwen2 0.5B, changing lengths",
    "llama": "Llama 13B, 4 layers",
    "moe": "Qwen3-MoE 1.3B",
    "resnet": "ResNet-50",
    "vit": "ViT-B/16",
    "unet": "Stable Diffusion UNet",
    "dit": "DiT-XL/2, 12 layers",
    "gemma": "Gemma 3 1B, 12 layers",
    "t5": "T5-base, 6 + 6 layers",
    "lora": "LoRA on Llama 3 8B, 4 layers",
    "speedrun": "GPT with flex attention",
    "hybrid": "Qwen3.5 0.8B, 4 layers",
    "gnn": "Graph attention network",
}
_KINDS = {
    "matmul_ms": "GEMMs and convolutions",
    "attention_ms": "Attention",
    "optimizer_ms": "Optimizer",
    "other_ms": "Other kernels",
    "idle_pct": "Idle, %",
}


@dataclass
class Standing:
    """How Hotpass did on one job."""

    job: str
    eager: Row
    peer: Row  # the fastest other contestant at eager's precision, which may be eager
    hotpass: Row

    @property
    def speedup(self) -> float | None:
        is_known = all(row and "error" not in row for row in (self.peer, self.hotpass))
        return self.peer["step_ms"] / self.hotpass["step_ms"] if is_known else None


def is_hotpass(row: Row) -> bool:
    return row["contestant"].startswith("hotpass")


def times(speedup: float | None) -> str:
    return "" if speedup is None else f"{speedup:.2f}x"


def standings(record: Record, on_gpu: bool) -> list[Standing]:
    jobs: dict[str, dict[str, Row]] = {}
    for row in _rows(record, on_gpu):
        jobs.setdefault(row["workload"], {})[row["contestant"]] = row
    result = []
    for job, rows in jobs.items():
        peers = [
            row
            for name, row in rows.items()
            if not (is_hotpass(row) or CONTESTANTS[name].float8 or "error" in row)
        ]
        peer = min(peers, key=lambda row: row["step_ms"], default={})
        result.append(Standing(job, rows.get("eager", {}), peer, rows.get("hotpass", {})))
    return result


def regions(record: Record) -> dict[str, str]:
    """The text of each marked region of the pages, by its name."""
    gpu, cpu = standings(record, on_gpu=True), standings(record, on_gpu=False)
    return {
        "headline": _headline(gpu),
        "gpu": _summary(gpu),
        "gpu-step": _beside(record, "hotpass-step", lambda name: name.endswith("-step")),
        "gpu-float8": _beside(record, "hotpass-float8", lambda name: CONTESTANTS[name].float8),
        "gpu-kinds": _kinds(gpu),
        "gpu-entries": _entries(_rows(record, on_gpu=True)),
        "cpu": _summary(cpu),
        "cpu-entries": _entries(_rows(record, on_gpu=False)),
        "runs": _runs(record["races"]),
    } | {name: _fixed(table) for name, table in record["tables"].items()}


def _rows(record: Record, on_gpu: bool) -> list[Row]:
    """In the order of the race's jobs and contestants, each with the number of its run."""
    rows = [
        row | {"run": number}
        for number, race in enumerate(record["races"], 1)
        for row in race["rows"]
        if bool(race["gpu"]) == on_gpu
    ]
    jobs, contestants = GROUPS["all"], list(CONTESTANTS)
    return sorted(
        rows, key=lambda row: (jobs.index(row["workload"]), contestants.index(row["contestant"]))
    )


def _table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head, *body = ("| " + " | ".join(map(str, cells)) + " |" for cells in (columns, *rows))
    return "\n".join([head, "|---" * len(columns) + "|", *body])


def _figure(row: Row, name: str, digits: int = 1) -> str:
    if "error" in row:  # A time with wrong gradients does not count.
        return row["error"] if name == "step_ms" else ""
    value = row.get(name, "")
    return f"{value:.{digits}f}" if isinstance(value, float) else str(value)


def _label(row: Row) -> str:
    return CONTESTANTS[row["contestant"]].label if row else ""


def _headline(jobs: Sequence[Standing]) -> str:
    columns = ["Model", "Eager, ms", "Best other, ms", "Hotpass, ms", "Speedup"]
    return _table(
        [*columns, "Other's start, s", "Hotpass's start, s"],
        (
            [
                _MODELS[s.job],
                *(_figure(row, "step_ms") for row in (s.eager, s.peer, s.hotpass)),
                times(s.speedup),
                *(_figure(row, "cold_s") for row in (s.peer, s.hotpass)),
            ]
            for s in jobs
            if s.job in _MODELS
        ),
    )


def _summary(jobs: Sequence[Standing]) -> str:
    table = _table(
        ["Job", "Eager, ms", "Best other", "Its step, ms", "Hotpass, ms", "Speedup"],
        (
            [
                s.job,
                _figure(s.eager, "step_ms"),
                _label(s.peer),
                *(_figure(row, "step_ms") for row in (s.peer, s.hotpass)),
                times(s.speedup),
            ]
            for s in jobs
        ),
    )
    means = []
    for group, names in (("six", SIX), ("field", FIELD)):
        if known := [s.speedup for s in jobs if s.job in names and s.speedup]:
            part = "" if len(known) == len(names) else f"the {len(known)} finished jobs of "
            means.append(f"{times(statistics.geometric_mean(known))} on {part}`{group}`")
    return f"{table}\n\nThe geometric mean of the speedups is {', and '.join(means)}."


def _beside(record: Record, ours: str, is_alike: Callable[[str], bool]) -> str:
    """One of Hotpass's other contestants, beside plain Hotpass and the fastest peer of its kind."""
    rows = [row for row in _rows(record, on_gpu=True) if "error" not in row]
    body = []
    for own in (row for row in rows if row["contestant"] == ours):
        others = {row["contestant"]: row for row in rows if row["workload"] == own["workload"]}
        peers = [row for name, row in others.items() if is_alike(name) and not is_hotpass(row)]
        peer = min(peers, key=lambda row: row["step_ms"], default={})
        steps = [_figure(row, "step_ms") for row in (peer, others.get("hotpass", {}), own)]
        speedup = times(peer["step_ms"] / own["step_ms"] if peer else None)
        body.append([own["workload"], _label(peer), *steps, speedup])
    label = CONTESTANTS[ours].label
    return _table(["Job", "Peer", "Its step, ms", "Hotpass, ms", f"{label}, ms", "Speedup"], body)


def _kinds(jobs: Sequence[Standing]) -> str:
    return _table(
        ["Job", "Contestant", *_KINDS.values()],
        (
            [s.job, _label(row), *(_figure(row, kind) for kind in _KINDS)]
            for s in jobs
            for row in (s.hotpass, s.peer)
            if _figure(row, "matmul_ms")
        ),
    )


def _entries(rows: Sequence[Row]) -> str:
    figures = {
        "Step, ms": ("step_ms", 1),
        "New length, ms": ("new_ms", 0),
        "Peak, GiB": ("peak_gib", 1),
        "Cold start, s": ("cold_s", 1),
        "Gradient error": ("grad_err", 1),
    }
    shown = {title: f for title, f in figures.items() if any(f[0] in row for row in rows)}
    return _table(
        ["Job", "Contestant", *shown, "[Run](#the-runs)"],
        (
            [row["workload"], _label(row), *(_figure(row, *f) for f in shown.values()), row["run"]]
            for row in rows
        ),
    )


def _runs(races: Sequence[Run]) -> str:
    def machine(race: Run) -> str:
        parts = [race["gpu"], race["cpu"], race["cores"] and f"{race['cores']} cores"]
        parts += [f"{package} {version}" for package, version in race["versions"].items()]
        return ", ".join(filter(None, parts))

    def method(race: Run) -> str:
        return " ".join(
            filter(None, [race["command"] and f"`{race['command']}`", race.get("note")])
        )

    return _table(
        ["Run", "Machine", "Commit", "Method"],
        ([n, machine(race), race["commit"] or "", method(race)] for n, race in enumerate(races, 1)),
    )


def _fixed(table: dict[str, Any]) -> str:
    """A table of another benchmark, which the record holds cell by cell."""
    commands = "\n".join(f"$ {command}" for command in table["commands"])
    source = f"{table['machine']}; recorded at commit {table['commit']}. {table.get('note', '')}"
    parts = [
        commands and f"```console\n{commands}\n```",
        _table(table["columns"], table["rows"]),
        textwrap.fill(source.strip(), 100, break_on_hyphens=False),
    ]
    return "\n\n".join(filter(None, parts))
