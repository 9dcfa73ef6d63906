"""Spares torch's tracers from working out the same thing twice. Nothing here changes a graph.

What is remembered lives and dies with a `ShapeEnv`.
"""
