"""Errors, the history of compiles, and the disk cache. Importing it does not load torch."""
