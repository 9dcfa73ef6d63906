"""Everything that depends on private interfaces of torch."""
