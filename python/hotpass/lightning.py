"""`hotpass.shard` as a strategy for Lightning's `Trainer`."""

from hotpass import _startup
from hotpass._compat.table import SHARDING

_startup.require(SHARDING)

from hotpass._integrations.lightning import ShardStrategy  # noqa: E402
from hotpass._integrations.sharding import install  # noqa: E402

install()

__all__ = ["ShardStrategy"]
