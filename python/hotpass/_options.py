"""The settings of a compile, and the checks on them."""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from hotpass._budget import Budget
from hotpass._compat.table import OPTION_NAMES
from hotpass._executors import BUILT_IN, BuiltIn, Executor
from hotpass._runtime.skipping import check_skip_variable

Mode = Literal["default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]


@dataclass(frozen=True)
class Settings:
    """The keywords of `hotpass.compile` that have an effect."""

    fullgraph: bool = False
    dynamic: bool | None = None
    check: bool = False
    budget: Budget | None = None
    executors: tuple[Executor | BuiltIn, ...] = BUILT_IN
    float8: bool = False

    def __post_init__(self) -> None:
        for name in ("fullgraph", "dynamic", "check", "float8"):
            value = getattr(self, name)
            if not isinstance(value, bool) and (name, value) != ("dynamic", None):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        if self.check and self.float8:
            raise ValueError(
                "check=True compares with eager's numbers, and float8=True changes them; "
                "use one at a time"
            )


def check_options(mode: Mode | None, options: Mapping[str, object] | None) -> None:
    """Raises unless `torch.compile` would accept `mode` and the keys of `options`.

    They choose among Inductor's strategies. Hotpass makes such choices itself, so they have no
    effect, but a misspelt one is an error here as it is there. So is one in `HOTPASS_SKIP`.
    """
    check_skip_variable()
    if mode is not None:
        _check_name("mode", mode, get_args(Mode))
    if options is None:
        return
    if not isinstance(options, Mapping):
        raise TypeError(f"options must be a dict, not {type(options).__name__}")
    if not options or not OPTION_NAMES.check():
        return
    from hotpass._compat.inductor import option_names

    known = option_names()
    for key in options:
        _check_name("option", str(key).replace("-", "_"), known)


def _check_name(kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        (nearest,) = difflib.get_close_matches(str(name), known, n=1, cutoff=0)
        raise ValueError(f"unknown {kind} {name!r}; did you mean {nearest!r}?")
