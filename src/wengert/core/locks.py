"""A lock that survives a fork."""

import os
import threading


class Lock:
    """Reentrant. A child process gets a new one, since the thread that held it does not exist there."""

    def __init__(self) -> None:
        self._renew()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self.current = threading.RLock()
