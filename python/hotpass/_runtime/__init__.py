"""Runs what the core has compiled, as a part of torch's autograd."""
