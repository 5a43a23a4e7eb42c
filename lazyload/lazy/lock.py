"""The lock under which a lazy tensor becomes real. That changes its aliases too, which another
thread may be using."""

from __future__ import annotations

import os
import threading

tensors = threading.RLock()


def _renew() -> None:
    """The thread that held the lock does not exist in a forked child."""
    global tensors
    tensors = threading.RLock()


os.register_at_fork(after_in_child=_renew)
