"""Makes fork() safe: keeps it out of the code that a child could not recover from, and sees children out.

A child forked while another thread is inside NVRTC, SQLite, the dynamic loader or an import inherits
locks that nobody will release. Such code runs inside a gate, and a fork waits for it to leave.
"""

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from kernelcache.support.locks import Lock
from kernelcache.support.program import is_our_command

# Each takes a lock of its own before a fork. Imported first, they take it only once the gates below are empty.
# Our own commands cannot spare the time, and fork inside `gates_closed` instead.
if not is_our_command():
    import concurrent.futures.thread  # noqa: F401
    import logging  # noqa: F401


class _Gate:
    """Keeps forks out of `with gate():` blocks. Any number of threads can be inside, and a thread can nest it.

    Each thread has a lock of its own, and a fork takes them all. Entering and leaving are then one step each, so a
    KeyboardInterrupt cannot land halfway through either.
    """

    def __init__(self) -> None:
        self._start()
        # Run before each fork, once no other thread is inside.
        self.when_empty: list[Callable[[], None]] = []
        os.register_at_fork(before=self._close, after_in_parent=self._reopen, after_in_child=self._start)
        # A signal that arrives during the fork interrupts the first hook after it.
        os.register_at_fork(after_in_parent=self._reopen)

    def __call__(self) -> Lock:
        lock: Lock | None = getattr(self._thread, "lock", None)
        if lock is None:
            lock = Lock()
            with self._forking:
                self._locks.add(lock)
            self._thread.lock = lock
        return lock

    def close_for(self, block: ExitStack) -> None:
        """Waits for the other threads to leave, and keeps them out until a block ends."""
        block.enter_context(self._forking)
        for lock in list(self._locks):
            block.enter_context(lock)

    def _start(self) -> None:
        self._thread = threading.local()
        self._locks: weakref.WeakSet[Lock] = weakref.WeakSet()
        # Held during a fork, so that no new thread can enter.
        self._forking = Lock()

    def _close(self) -> None:
        taken: list[Lock] = []
        self._thread.releases = map(Lock.release, taken)
        taken += [self._forking]
        self._forking.acquire()
        for lock in list(self._locks):
            taken += [lock]
            lock.acquire()
        for action in self.when_empty:
            action()

    def _reopen(self) -> None:
        # Ctrl-C may have ended the wait for the last of them.
        with suppress(RuntimeError):
            # One call into C frees them all, and a second call frees none.
            list(getattr(self._thread, "releases", ()))


# For work that takes milliseconds.
no_fork = _Gate()
# The later gate closes first, so a fork that waits out a long compile does not hold up lookups meanwhile.
no_fork_for_long = _Gate()

# The modules that were imported before this process was forked.
inherited_modules: set[str] = set()
os.register_at_fork(after_in_child=lambda: inherited_modules.update(sys.modules))


@contextmanager
def gates_closed() -> Iterator[None]:
    """Goes round each fork in one of our own commands. The gates are then empty before any library's fork hook runs.

    Otherwise `logging` could take its lock for the fork, while a thread inside a gate waits for that lock.
    """
    with ExitStack() as block:
        no_fork_for_long.close_for(block)
        no_fork.close_for(block)
        yield


def at_any_exit(action: Callable[[], None]) -> None:
    """Runs `action` when this process, or a child forked from it, ends. It may run more than once.

    multiprocessing ends a forked worker without running atexit, but it does run its own finalizers.
    """

    def at_exit() -> None:
        # Ctrl-C ends a wait in it. The process is ending anyway, and Python would only print a traceback.
        with suppress(KeyboardInterrupt):
            action()

    def when_worker_ends() -> None:
        if util := sys.modules.get("multiprocessing.util"):
            util.Finalize(None, at_exit, exitpriority=0)
            # A starting worker clears the finalizers, then calls these.
            util.register_after_fork(at_exit, lambda at_exit: util.Finalize(None, at_exit, exitpriority=0))

    atexit.register(at_exit)
    when_worker_ends()
    os.register_at_fork(after_in_child=when_worker_ends)
