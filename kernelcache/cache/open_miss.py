"""OpenMiss: a claim that is being compiled, from its lock to its event."""

import os
import time
import weakref
from contextlib import suppress

from kernelcache.cache.request import Request
from kernelcache.events.event import MISS, Event, Events
from kernelcache.storage.local.compile_lock import CompileLock
from kernelcache.support import forks

_open: "weakref.WeakSet[OpenMiss]" = weakref.WeakSet()


class OpenMiss:
    """Holds a miss's lock, and reports its outcome once. It is released when it is dropped, or its process ends.

    It is apart from Claim so that a hit has no destructor, in which Python would drop a KeyboardInterrupt.
    """

    def __init__(self, events: Events, request: Request, lock: CompileLock | None) -> None:
        self._events = events
        self._request = request
        self._lock = lock
        self._process = os.getpid()
        # From the start of the compile until it has been reported.
        self._started: float | None = None
        _open.add(self)

    def start(self) -> None:
        """Notes that nobody else has compiled it, so that the caller begins now."""
        self._started = time.perf_counter()

    def seconds(self) -> float:
        """Returns how long the compile has taken so far."""
        return 0.0 if self._started is None else time.perf_counter() - self._started

    def report(self, outcome: str, *, seconds: float = 0.0, reason: str = "") -> None:
        """Emits the event, unless it has been emitted. A forked child leaves that to its parent."""
        if self._started is not None and self._process == os.getpid():
            self._started, request = None, self._request
            self._events.emit(Event(request.name, request.origin, outcome, "", seconds, reason, request.role))

    def unlock(self, *, is_finished: bool) -> None:
        """Lets the waiters go on. Unless it `is_finished`, one of them takes the compile over."""
        if self._lock:
            self._lock.release(is_finished=is_finished)

    def release(self) -> None:
        """Ends the miss with nothing published, unless it has ended."""
        self.unlock(is_finished=False)
        self.report(MISS, reason="nothing was published")

    def __del__(self) -> None:
        # At exit, the modules that this needs may be gone.
        with suppress(Exception):
            self.release()


def _release_all() -> None:
    for miss in list(_open):
        miss.release()


forks.at_any_exit(_release_all)
