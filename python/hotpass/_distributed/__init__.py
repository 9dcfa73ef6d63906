"""What `hotpass.shard` does at run time. docs/distributed.md has the design."""
