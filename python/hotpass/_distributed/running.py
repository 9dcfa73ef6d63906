"""Which sharded model is being called. Every compile asks, so this imports nothing heavy."""

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hotpass._distributed.session import Session


class _Running(threading.local):
    session: "Session | None" = None  # whose forward this thread is in


running = _Running()
