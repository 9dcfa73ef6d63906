"""Long comparisons with eager. The tests run a slice; `python -m conformance` runs them all."""
