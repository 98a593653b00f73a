"""OpenMiss: a claim that is being compiled, from its lock to its event."""

import itertools
import os
import sys
import time
import weakref
from contextlib import suppress
from functools import partial

from kernelcache.cache.misses import event_of
from kernelcache.cache.query import Query
from kernelcache.entries.entry import KERNEL, Entry
from kernelcache.errors import CompileError, Uncacheable
from kernelcache.events import slow_compiles, spans
from kernelcache.events.counters import RUN_VARIABLE
from kernelcache.events.event import Events, note_span
from kernelcache.events.miss_causes import COMPILE_FAILED, NO_COMPILER
from kernelcache.events.outcomes import BYPASS, MISS
from kernelcache.storage.local.compile_lock import CompileLock
from kernelcache.support import forks
from kernelcache.support.locks import Flag
from kernelcache.support.log import warn
from kernelcache.support.threads import in_background

_open: "weakref.WeakSet[OpenMiss]" = weakref.WeakSet()
_compile_numbers = itertools.count(1)


class OpenMiss:
    """Holds a miss's lock, and reports its outcome once. It is released when it is dropped, or its process ends.

    It is apart from Claim so that a hit has no destructor, in which Python would drop a KeyboardInterrupt.
    """

    def __init__(self, events: Events, query: Query, lock: CompileLock | None) -> None:
        self._events = events
        self._query = query
        self._lock = lock
        self._process = os.getpid()
        # From the start of the compile until it has been reported.
        self._started: float | None = None
        self._number = 0
        # Seconds since then that are not this compile's own.
        self.discounted = 0.0
        # The exception that the job was handling before the compile, which so says nothing of it.
        self._earlier_error = id(sys.exception())
        self._ended = Flag()
        _open.add(self)

    def start(self) -> None:
        """Notes that nobody else has compiled it, so that the caller begins now."""
        query, self._number = self._query, next(_compile_numbers)
        # Beforehand, so that a start that has been noted has an end, wherever an interrupt lands.
        self._started = time.perf_counter()
        self._events.note_start(event_of(query, MISS), self._number, query.includes)
        # `kernelcache run` announces it instead, as a build tool may hide this process's output.
        if query.role == KERNEL and RUN_VARIABLE not in os.environ:
            message = slow_compiles.announcement(query.title, query.origin)
            # The thread must not keep this miss from being dropped.
            in_background(partial(_announce, message, self._ended), "announce")

    def seconds(self) -> float:
        """Returns how long the compile has taken so far."""
        return 0.0 if self._started is None else max(time.perf_counter() - self._started - self.discounted, 0.0)

    def report(
        self,
        outcome: str,
        reason: str | Uncacheable = "",
        *,
        seconds: float = 0.0,
        entry: Entry | None = None,
        cause: str = "",
    ) -> None:
        """Emits the event, unless it has been emitted. A forked child leaves that to its parent."""
        self._ended.set()
        if self._started is None or self._process != os.getpid():
            return
        started, self._started = self._started, None
        try:
            self._emit(outcome, reason, time.perf_counter() - started, seconds, entry, cause)
        except BaseException:
            # Without an end, the run would go on saying that it is being compiled.
            self._started = started
            raise

    def _emit(
        self, outcome: str, reason: str | Uncacheable, took: float, seconds: float, entry: Entry | None, cause: str
    ) -> None:
        query = self._query
        if query.role == KERNEL:
            note_span(spans.COMPILING_A_GRAPH if query.includes else spans.COMPILING, took)
        event = event_of(query, outcome, reason)
        event = event._replace(seconds=seconds, cause=cause or event.cause)
        if entry:
            event = event._replace(
                name=entry.name, origin=entry.origin, id=entry.id, target=entry.target, toolchain=entry.toolchain
            )
        self._events.emit(event, self._number)

    def unlock(self, *, is_finished: bool) -> None:
        """Lets the waiters go on. Unless it `is_finished`, one of them takes the compile over."""
        if self._lock:
            self._lock.release(is_finished=is_finished)

    def release(self) -> None:
        """Ends the miss with nothing published, unless it has ended."""
        self.unlock(is_finished=False)
        if self._started is not None:
            cause, reason = self._why_not_compiled()
            self.report(MISS, reason, cause=cause)
        self._ended.set()

    def _why_not_compiled(self) -> tuple[str, str]:
        """Returns a cause and a reason, from the exception that is on its way out of the compile, if there is one."""
        error = None if id(sys.exception()) == self._earlier_error else sys.exception()
        if self._query.any_toolchain:
            said = f": {error}" if isinstance(error, CompileError) else ""
            return NO_COMPILER, f"this node has no compiler{said}"
        # An exception's message may quote anything, such as a secret that only this process knows to be one.
        return (
            COMPILE_FAILED,
            f"its compile failed with {type(error).__name__}" if error else "its compile failed or was given up",
        )

    def bypass_if_of(self, origin: str, reason: Uncacheable) -> None:
        """Ends the miss as a bypass, if it is of this origin."""
        if self._query.origin == origin:
            self.report(BYPASS, reason)
            self.unlock(is_finished=False)

    def __del__(self) -> None:
        # At exit, the modules that this needs may be gone.
        with suppress(Exception):
            self.release()


def bypass_all_of(origin: str, reason: Uncacheable) -> None:
    """Ends the open misses of an origin, so that nobody waits for what will never be published."""
    # Another thread may add one meanwhile. Those that are left out end with their claims.
    with suppress(RuntimeError):
        for miss in list(_open):
            miss.bypass_if_of(origin, reason)


def _announce(message: str, ended: Flag) -> None:
    if not ended.wait(slow_compiles.ANNOUNCE_SECONDS):
        warn(message)


def _release_all() -> None:
    for miss in list(_open):
        miss.release()


forks.at_any_exit(_release_all)
