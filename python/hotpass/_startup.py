"""Probes the installed torch and patches it, before anything is compiled."""

import threading

from hotpass._compat import patches
from hotpass._compat.features import Feature
from hotpass._compat.table import COMPILER, FEATURES
from hotpass._support.collector import no_collection
from hotpass._support.errors import CompileError, is_strict

_lock = threading.RLock()
_has_started = False


def start() -> bool:
    """Loads each feature that this torch allows. Gives whether anything can be compiled."""
    global _has_started
    if not _has_started:
        with _lock, no_collection():
            if not _has_started:
                _load()
                _has_started = True
    if not COMPILER.is_on and is_strict():
        raise CompileError(f"HOTPASS_STRICT is set, and {COMPILER.describe_problem()}")
    return COMPILER.is_on


def require(feature: Feature) -> None:
    """For a feature that eager has no equivalent of: raises unless it is on."""
    start()
    if COMPILER.is_on:
        feature.problem = feature.problem or feature.probe()
    for needed in (COMPILER, feature):
        if not needed.is_on:
            raise CompileError(f"{feature.name} cannot run. {needed.describe_problem()}")


def _load() -> None:
    if COMPILER.check():
        for feature in [f for f in FEATURES if f is COMPILER or (not f.on_demand and f.check())]:
            patches.install(feature)
