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
import weakref
from collections.abc import Callable
from contextlib import suppress


class _Gate:
    """Keeps forks out of `with gate():` blocks. Any number of threads can be inside, and a thread can nest it.

    Each thread has a lock of its own, and a fork takes them all. Entering and leaving are then one call each into
    C, so a KeyboardInterrupt cannot land halfway through either.
    """

    def __init__(self) -> None:
        self._start()
        # Run before each fork, once no other thread is inside.
        self.when_empty: list[Callable[[], None]] = []
        os.register_at_fork(before=self._close, after_in_parent=self._reopen, after_in_child=self._start)

    def __call__(self) -> "threading.RLock":
        lock: threading.RLock | None = getattr(self._thread, "lock", None)
        if lock is None:
            lock = threading.RLock()
            with self._forking:
                self._locks.add(lock)
            self._thread.lock = lock
        return lock

    def _start(self) -> None:
        self._thread = threading.local()
        self._locks: weakref.WeakSet[threading.RLock] = weakref.WeakSet()
        # Held during a fork, so that no new thread can enter.
        self._forking = threading.RLock()

    def _close(self) -> None:
        self._thread.taken = taken = list["threading.RLock"]()
        taken.append(self._forking)
        self._forking.acquire()
        for lock in list(self._locks):
            taken.append(lock)
            lock.acquire()
        for action in self.when_empty:
            action()

    def _reopen(self) -> None:
        for lock in reversed(self._thread.taken):
            # Ctrl-C may have ended the wait for the last of them.
            with suppress(RuntimeError):
                lock.release()


# For work that takes milliseconds.
no_fork = _Gate()
# The later gate closes first, so a fork that waits out a long compile does not hold up lookups meanwhile.
no_fork_for_long = _Gate()

# The modules that were imported before this process was forked.
inherited_modules: set[str] = set()
os.register_at_fork(after_in_child=lambda: inherited_modules.update(sys.modules))


def at_any_exit(action: Callable[[], None]) -> None:
    """Runs `action` when this process, or a child forked from it, ends. It may run more than once.

    multiprocessing ends a forked worker without running atexit, but it does run its own finalizers.
    """

    def when_worker_ends() -> None:
        if util := sys.modules.get("multiprocessing.util"):
            util.Finalize(None, action, exitpriority=0)
            # A starting worker clears the finalizers, then calls these.
            util.register_after_fork(action, lambda action: util.Finalize(None, action, exitpriority=0))

    atexit.register(action)
    when_worker_ends()
    os.register_at_fork(after_in_child=when_worker_ends)
