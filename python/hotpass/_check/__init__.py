"""`check=True`: compares the first calls of a graph with eager, and finds where they part."""

from hotpass._check.pipeline import compile_checked

__all__ = ["compile_checked"]
