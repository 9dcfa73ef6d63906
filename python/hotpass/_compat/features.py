"""What a row of the table says, and how to find out whether the installed torch has it."""

import enum
import importlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple


class CompatibilityWarning(UserWarning):
    """A feature is off, because the installed torch differs from those that it was written for."""


class Scope(enum.Enum):
    """When a patch acts."""

    OUR_FRAMES = enum.auto()  # while this thread compiles a frame for Hotpass
    SHORTCUT = enum.auto()  # the same, but not under `check=True`
    ALWAYS = enum.auto()  # the extension itself tells whose frame it is
    TEMPORARY = enum.auto()  # inside `patches.applied`: for functions too hot to leave wrapped


class Patch(NamedTuple):
    """Routes one of torch's functions through one of Hotpass's."""

    target: str  # "module:attribute.attribute"; a step may also be a key, or an index
    extension: str  # the same, inside the package. It takes the original, then the arguments
    scope: Scope = Scope.OUR_FRAMES
    observes: bool = False  # if so it takes only the arguments, and the original runs after it
    needed_before: str | None = None  # the release of torch that has no need of it
    is_for_gpus: bool = False  # a build of torch without CUDA lacks the target

    def is_needed(self) -> bool:
        """A correction for older releases is also left out if what it corrects is gone."""
        import torch

        if self.is_for_gpus and torch.version.cuda is None:
            return False
        return self.needed_before is None or (
            torch.__version__ < self.needed_before and exists(self.target)
        )


@dataclass(eq=False)
class Feature:
    """A part of Hotpass that works or is off as a whole."""

    name: str
    when_off: str  # what the user gets instead
    modules: tuple[str, ...] = ()  # of the package, that only this feature needs
    uses: str = ""  # lines of "module: name name.attribute"; "name?" may be missing
    patches: tuple[Patch, ...] = ()
    self_test: str | None = None  # a program in `_capture/self_tests.py`
    eager_calls: str | None = None  # when off, a graph with a call of such a name runs eagerly
    on_demand: bool = False  # is probed when it is first used, since its imports take time
    problem: str | None = None  # why it is off

    @property
    def is_on(self) -> bool:
        return self.problem is None

    def names(self) -> Iterator[str]:
        """Each entry of `uses`, as "module:name"."""
        for line in self.uses.strip().splitlines():
            module, _, names = line.partition(":")
            yield from (f"{module.strip()}:{name}" for name in names.split())

    def probe(self) -> str | None:
        """What keeps this feature from loading, if anything does."""
        patches = list(filter(Patch.is_needed, self.patches))
        for name in (*self.names(), *(patch.target for patch in patches)):
            if not name.endswith("?") and not exists(name):
                return f"{name.replace(':', '.')} is missing"
        for module in (*self.modules, *(p.extension.partition(":")[0] for p in patches)):
            try:
                importlib.import_module(f"hotpass.{module}")
            except Exception as error:
                if getattr(error, "name", None) in ("_core", "hotpass", "hotpass._core"):
                    raise  # a broken installation of Hotpass
                return f"loading it raised {error!r}"
        return None

    def check(self) -> bool:
        """Probes the feature and turns it off if need be. Gives whether it is on."""
        if self.is_on and (problem := self.probe()):
            self.turn_off(problem)
        return self.is_on

    def turn_off(self, problem: str) -> None:
        """Warns, unless the feature was off already."""
        if self.is_on:
            self.problem = problem
            warnings.warn_explicit(self.describe_problem(), CompatibilityWarning, "hotpass", 0)

    def describe_problem(self) -> str:
        import torch

        return (
            f"Hotpass has turned off {self.name} on torch {torch.__version__}, because "
            f"{self.problem}. {self.when_off}. `hotpass doctor` shows what is on."
        )


def locate(name: str) -> tuple[Any, Any]:
    """The object that holds "module:a.b", and the last step to it."""
    module, _, path = name.partition(":")
    *steps, last = path.split(".")
    owner = importlib.import_module(module)
    for step in steps:
        owner = getattr(owner, step)
    return owner, int(last) if last.isdecimal() else last


def exists(name: str) -> bool:
    try:
        resolve(name)
    except (ImportError, AttributeError, LookupError):
        return False
    return True


def resolve(name: str) -> Any:
    owner, last = locate(name)
    if isinstance(last, int) or (isinstance(owner, dict) and not hasattr(owner, last)):
        return owner[last]
    if name.endswith(f":{last}") and not hasattr(owner, last):  # as `from package import module`
        return importlib.import_module(f"{owner.__name__}.{last}")
    return getattr(owner, last)
