"""`check=True`: compares the first calls of a graph with eager, and finds where they part."""

from hotpass._torch.check.experiment import Checked

__all__ = ["Checked"]
