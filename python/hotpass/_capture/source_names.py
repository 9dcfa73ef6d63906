"""Writes the names in Dynamo's guards as the user's code has them."""

import re

_SPELLINGS = (
    (r"\b[LG]\['(\w+)'\]", r"\1"),
    (r"\b__import_(\w+)", lambda found: found[1].replace("_dot_", ".")),
    (r"\btarget\.__self__", "self"),  # in the function that calls a module of torch's own
    (r"\.__dict__\['(\w+)'\]", r".\1"),
    (r"\._modules\['(\d+)'\]", r"[\1]"),
    (r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1"),
    (r"forward\._module\b", "forward.__self__"),  # of a compiled module
    # Dynamo cannot evaluate its guard on `x._base.size()`, and gives only the error.
    (r"^'NoneType' object has no attribute '(size|stride|storage_offset)'$", "an input is a view"),
    (r"\. Guard failed on a parameter, consider .*", ""),  # a setting that would not help
)


def readable(code: str) -> str:
    """`L['self']._modules['layers']._modules['3'].rate` becomes `self.layers[3].rate`."""
    for pattern, replacement in _SPELLINGS:
        code = re.sub(pattern, replacement, code)  # type: ignore[call-overload]
    return code
