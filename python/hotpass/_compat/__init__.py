"""Torch's private interfaces, and what differs among its releases."""
