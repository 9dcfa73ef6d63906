"""`check=True`: compares the first calls of a graph with eager, and finds where they part."""

from hotpass._check.experiment import Checked

__all__ = ["Checked"]
