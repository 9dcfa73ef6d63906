"""`HOTPASS_SKIP`, which names optimisations to leave out."""

import os

from hotpass import _core


def apply_skip_variable(options: _core.Options) -> None:
    """Turns off what the variable names. Raises ValueError for a name that the core lacks."""
    for name in os.environ.get("HOTPASS_SKIP", "").replace(",", " ").split():
        try:
            options.skip(name)
        except RuntimeError as error:
            raise ValueError(f"HOTPASS_SKIP: {error}") from None


def check_skip_variable() -> None:
    apply_skip_variable(_core.Options({}))
