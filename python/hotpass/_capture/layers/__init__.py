"""Traces each distinct layer of a model once, however many copies of it there are.

`docs/front-end.md` explains how.
"""
