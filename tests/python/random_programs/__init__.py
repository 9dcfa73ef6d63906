"""Seeded random programs, checked against eager. `python -m random_programs` runs many."""
