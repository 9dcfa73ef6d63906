"""The names of Inductor's options."""

import functools

import torch._inductor.config


@functools.cache
def option_names() -> frozenset[str]:
    """Every key that the installed torch accepts in `torch.compile(options=...)`."""
    return frozenset(torch._inductor.config._config)  # type: ignore[attr-defined]
