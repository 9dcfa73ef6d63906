"""Writes the graphs that AOTAutograd traces as the text IR of `docs/ir.md`."""

from hotpass._lowering.importer.function import is_tangent, write_function
from hotpass._lowering.importer.module import Module

__all__ = ["Module", "is_tangent", "write_function"]
