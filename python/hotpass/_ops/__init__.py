"""Hotpass's own torch operators."""
