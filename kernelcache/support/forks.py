"""Makes fork() safe: keeps it out of the code that a child could not recover from, and sees children out.

A child forked while another thread is inside NVRTC, SQLite, the dynamic loader or an import inherits
locks that nobody will release. Such code runs inside a gate, and a fork waits for it to leave.
"""

import atexit

# Each takes a lock of its own before a fork. Imported first, they take it only once the gates below are empty.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class _Gate:
    def __init__(self) -> None:
        self._start()
        # Run before each fork, once no other thread is inside.
        self.when_empty: list[Callable[[], None]] = []
        os.register_at_fork(before=self._close, after_in_parent=self._reopen, after_in_child=self._start)

    @contextmanager
    def __call__(self) -> Iterator[None]:
        """Any number of threads can be inside at once, and a thread can nest it."""
        thread = threading.get_ident()
        if thread in self._inside:
            yield
            return
        try:
            with self._changed:
                while self._forks_waiting:
                    self._changed.wait()
                self._inside.add(thread)
            yield
        finally:
            with self._changed:
                self._inside.discard(thread)
                self._changed.notify_all()

    def _start(self) -> None:
        self._changed = threading.Condition()
        self._inside: set[int] = set()
        self._forks_waiting = 0

    def _close(self) -> None:
        thread = threading.get_ident()
        self._changed.acquire()
        self._forks_waiting += 1
        self._changed.wait_for(lambda: self._inside <= {thread})
        for action in self.when_empty:
            action()

    def _reopen(self) -> None:
        self._forks_waiting -= 1
        self._changed.notify_all()
        self._changed.release()


# For work that takes milliseconds.
no_fork = _Gate()
# The later gate closes first, so a fork that waits out a long compile does not hold up lookups meanwhile.
no_fork_for_long = _Gate()

# The modules that were imported before this process was forked.
inherited_modules: set[str] = set()
os.register_at_fork(after_in_child=lambda: inherited_modules.update(sys.modules))


def at_any_exit(action: Callable[[], None]) -> None:
    """multiprocessing ends a forked worker without running atexit, but it does run its own finalizers.

    `action` may run more than once.
    """

    def when_worker_ends() -> None:
        if util := sys.modules.get("multiprocessing.util"):
            util.Finalize(None, action, exitpriority=0)
            # A starting worker clears the finalizers, then calls these.
            util.register_after_fork(action, lambda action: util.Finalize(None, action, exitpriority=0))

    atexit.register(action)
    when_worker_ends()
    os.register_at_fork(after_in_child=when_worker_ends)
