"""Puts the table's patches in place. Each patched function gets one wrapper for all features."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

from hotpass._compat.features import Feature, Patch, Scope, locate, resolve
from hotpass._compat.frames import never_a_frame

Function = Callable[..., Any]
Scopes = tuple[Scope, ...]

OTHER_FRAME = (Scope.ALWAYS,)
CHECKED_FRAME = (*OTHER_FRAME, Scope.OUR_FRAMES)
OUR_FRAME = (*CHECKED_FRAME, Scope.SHORTCUT)


class _Frame(threading.local):
    scopes: Scopes = OTHER_FRAME
    calls: dict[Function, Function] | None = None  # what each wrapper does in this frame


_frame = _Frame()


@contextlib.contextmanager
def compiling_frame(scopes: Scopes) -> Iterator[None]:
    """Says which patches act in the frame that this thread compiles."""
    outer = _frame.scopes, _frame.calls
    _frame.scopes, _frame.calls = scopes, {}
    try:
        yield
    finally:
        _frame.scopes, _frame.calls = outer


class _Site:
    """One function of torch's, and the patches on it. An earlier patch wraps the later ones."""

    def __init__(self, target: str) -> None:
        self._target = target
        self.patches: list[tuple[Feature, Patch]] = []
        self._wrapper: Function | None = None

    def wrap(self) -> None:
        original: Function = resolve(self._target)
        chains: dict[tuple[bool, ...], Function] = {}

        @functools.wraps(original)
        @never_a_frame  # some are called from compiled code
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            calls = _frame.calls
            if calls is None:
                return choose()(*args, **kwargs)
            return (calls.get(wrapper) or calls.setdefault(wrapper, choose()))(*args, **kwargs)

        @never_a_frame
        def choose() -> Function:
            acting: tuple[bool, ...] = ()
            for feature, patch in self.patches:
                acting += (feature.problem is None and patch.scope in _frame.scopes,)
            if self._wrapper is not wrapper or not any(acting):
                return original
            if acting not in chains:
                chains[acting] = self._chain(original, acting)
            return chains[acting]

        self._wrapper = wrapper
        _assign(self._target, wrapper)

    def is_wrapped(self) -> bool:
        """Whether calls still reach the wrapper, perhaps through another library's."""
        found = inspect.unwrap(resolve(self._target), stop=lambda f: f is self._wrapper)
        return found is self._wrapper

    def _chain(self, call: Function, acting: tuple[bool, ...]) -> Function:
        for (_, patch), acts in reversed(list(zip(self.patches, acting, strict=True))):
            if acts and patch.observes:
                call = functools.partial(_observed, _extension(patch), call)
            elif acts:
                call = functools.partial(_extension(patch), call)
        return call


_sites: dict[str, _Site] = {}


def install(feature: Feature) -> None:
    for patch in feature.patches:
        if patch.scope is not Scope.TEMPORARY and patch.is_needed():
            if patch.target not in _sites:
                _sites[patch.target] = _Site(patch.target)
                _sites[patch.target].wrap()
            _sites[patch.target].patches.append((feature, patch))


def verify(essential: Feature) -> None:
    """Turns off each feature with a patch that something has removed. `essential`'s come back."""
    for target, site in _sites.items():
        features = [feature for feature, _ in site.patches if feature.is_on]
        if features and not site.is_wrapped():
            for feature in features:
                if feature is essential:
                    site.wrap()
                else:
                    feature.turn_off(f"its patch of {target.replace(':', '.')} has been removed")


@contextlib.contextmanager
def applied(feature: Feature) -> Iterator[None]:
    """Puts a feature's temporary patches in place. Is entered under Dynamo's lock."""
    with contextlib.ExitStack() as at_end:
        for patch in feature.patches if feature.is_on else ():
            original = resolve(patch.target)
            if patch.scope is Scope.TEMPORARY and getattr(original, "patch", None) is not patch:
                _assign(patch.target, _temporary(patch, original))
                at_end.callback(_assign, patch.target, original)
        yield


@functools.cache
def _temporary(patch: Patch, original: Function) -> Function:
    extension = _extension(patch)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return extension(original, *args, **kwargs)

    vars(wrapper)["patch"] = patch
    return wrapper


def _observed(observer: Function, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    observer(*args)
    return original(*args, **kwargs)


def _extension(patch: Patch) -> Function:
    extension: Function = resolve(f"hotpass.{patch.extension}")
    return extension


def _assign(target: str, value: Function) -> None:
    owner, name = locate(target)
    if isinstance(owner, (dict, list)):
        owner[name] = value
    else:
        setattr(owner, name, value)
