"""Tells a transfer that is slow from one that has stopped, or that has had all the time that its size justifies.

A back end calls `expect` once it knows a size, and `moved` whenever bytes come or go. Whoever waits for that thread
reads its Progress.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

from kernelcache.errors import DamagedRecord
from kernelcache.support.blob import Chunk
from kernelcache.support.locks import Flag
from kernelcache.support.threads import in_background
from kernelcache.support.units import format_size

# Bytes are sent, and read from a mount, in pieces of this size, so that a narrow link shows progress too.
PIECE_BYTES = 64 << 10
# In timeouts: what any call may last, the most that `allow` adds to that, and the most that a declared size adds.
GRACE_TIMEOUTS, _MAX_ALLOWED_TIMEOUTS, _MAX_EARNED_TIMEOUTS = 5, 15, 600
# So many declared bytes earn a call one more timeout.
_BYTES_A_TIMEOUT = 10_000

# A listing declares no size. So many entries earn it one more timeout, and it has no more than the second number.
_LISTED_A_TIMEOUT, MAX_LISTED = 2500, 2_000_000
_CHECK_SECONDS = 0.1

T = TypeVar("T")

_this_thread = threading.local()


class Abandoned(OSError):
    """Nobody waits for this transfer any more."""


class Oversized(DamagedRecord):
    """A download declares more bytes than its reader takes."""


class Progress:
    """How much one call to a remote has moved, of how much, and when it last did."""

    def __init__(self) -> None:
        self.bytes = 0
        self.expected_bytes = 0
        # All the time for which its silence was this side's own doing.
        self.extra_seconds = 0.0
        # Why it is being held up, if the back end knows.
        self.hindrance = ""
        self.is_abandoned = False
        self._allowed_seconds = 0.0
        self._quiet_from = time.monotonic()

    def note(self, size: int = 0, extra_seconds: float = 0.0) -> None:
        """Notes a sign of life. Silence counts only after `extra_seconds`, or after the next sign."""
        self.check()
        now = time.monotonic()
        self.bytes += size
        # What is left of the last extra time is not saved up.
        self.extra_seconds += extra_seconds - max(self._quiet_from - now, 0.0)
        self._quiet_from = now + extra_seconds

    def expect(self, size: int) -> None:
        """Notes that so many more bytes have been declared."""
        self.expected_bytes += size

    def allow(self, seconds: float) -> None:
        """Notes a reason, other than a size, to last so much longer."""
        self._allowed_seconds += seconds

    def check(self) -> None:
        """Raises OSError if the call is to end."""
        if self.is_abandoned:
            raise Abandoned

    def silence(self) -> float:
        """Returns the seconds since the last sign of life. They are negative during extra time."""
        return time.monotonic() - self._quiet_from

    def seconds_justified(self, timeout: float) -> float:
        """Returns how long the call may have lasted by now.

        The time for a declared size is earned as its bytes arrive. So a call that would overrun it ends early.
        """
        arrived = min(self.bytes / self.expected_bytes, 1.0) if self.expected_bytes else 0.0
        earned = arrived * min(self.expected_bytes / _BYTES_A_TIMEOUT, _MAX_EARNED_TIMEOUTS)
        allowed = min(self._allowed_seconds, _MAX_ALLOWED_TIMEOUTS * timeout)
        # A timeout under a second asks for a near remote, not for a wider link.
        return GRACE_TIMEOUTS * timeout + earned * max(timeout, 1.0) + allowed + self.extra_seconds

    def shortfall(self, seconds: float) -> str:
        """Says what a remote did with a call that has lasted longer than is justified."""
        if self.bytes < self.expected_bytes:
            return f"sent only {format_size(self.bytes)} of {format_size(self.expected_bytes)} in {seconds:.1f} s"
        return f"had not ended an answer of no declared size after {seconds:.1f} s"

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Takes the reports of this thread, beside any who take them already."""
        others = _watchers()
        _this_thread.watchers = (*others, self)
        try:
            yield
        finally:
            _this_thread.watchers = others


class _Deadline(Progress):
    def __init__(self, timeout: float) -> None:
        super().__init__()
        self._timeout, self._started = timeout, time.monotonic()

    def check(self) -> None:
        if (lasted := time.monotonic() - self._started) > self.seconds_justified(self._timeout):
            raise OSError(f"it {self.shortfall(lasted)} (KERNELCACHE_REMOTE_TIMEOUT)")


class Listing(_Deadline):
    """Ends a listing that brings too few new entries for the time that it takes, or too many."""

    # How many different entries it has brought. Whoever lists keeps this up.
    entries = 0

    def check(self) -> None:
        """Raises OSError if the listing is to end."""
        if self.entries > MAX_LISTED:
            raise OSError(f"its listing is over the limit of {MAX_LISTED:,} entries")
        super().check()

    def seconds_justified(self, timeout: float) -> float:
        """Returns how long the listing may have lasted by now."""
        return (GRACE_TIMEOUTS + self.entries / _LISTED_A_TIMEOUT) * timeout + self.extra_seconds

    def shortfall(self, seconds: float) -> str:
        """Says how far the listing had come."""
        return f"had not ended a listing after {seconds:.1f} s, with {self.entries:,} entries so far"


class _SizeLimit(Progress):
    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def expect(self, size: int) -> None:
        super().expect(size)
        if self.expected_bytes > self._limit:
            raise Oversized(f"it is over the limit of {format_size(self._limit)}")


def bounded(timeout: float) -> AbstractContextManager[None]:
    """Has a request end itself once it has lasted longer than is justified. Nobody watches a command's requests."""
    return _Deadline(timeout).watching()


def at_most(size: int) -> AbstractContextManager[None]:
    """Has a download raise Oversized as soon as it declares more bytes than this."""
    return _SizeLimit(size).watching()


def moved(size: int = 0, *, extra_seconds: float = 0.0) -> None:
    """Reports a sign of life to whoever waits for this thread. Raises Abandoned if they have given up."""
    for watcher in _watchers():
        watcher.note(size, extra_seconds)


def expect(size: int) -> None:
    """Declares that so many more bytes are to come or go. No others earn a call any time."""
    for watcher in _watchers():
        watcher.expect(size)


def allow(seconds: float) -> None:
    """Lets this thread's call last so much longer, within a bound. Silence still ends it."""
    for watcher in _watchers():
        watcher.allow(seconds)


def check() -> None:
    """Raises OSError if this thread's call is to end. It is no sign of life."""
    for watcher in _watchers():
        watcher.check()


def held_up(cause: str) -> None:
    """Says why this thread makes no progress, for the message of whoever gives up on it."""
    for watcher in _watchers():
        watcher.hindrance = cause
    check()


def watched(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Passes chunks on, and reports each to whoever waits for the calling thread. Any thread may read them."""
    watchers = _watchers()

    def passing() -> Iterator[Chunk]:
        for chunk in chunks:
            for watcher in watchers:
                watcher.note(len(chunk))
            yield chunk

    return passing()


def aside(work: Callable[[], T]) -> T:
    """Runs `work` on another thread, and leaves it there once this thread's call is to end.

    It is for a library call that may never return.
    """
    watchers, done = _watchers(), Flag()
    answers: list[T] = []
    errors: list[BaseException] = []

    def watched_work() -> None:
        _this_thread.watchers = watchers
        try:
            answers.append(work())
        except BaseException as error:
            errors.append(error)
        done.set()

    if not in_background(watched_work, "remote"):
        return work()
    while not done.wait(_CHECK_SECONDS):
        check()
    if errors:
        raise errors[0]
    return answers[0]


def _watchers() -> tuple[Progress, ...]:
    return getattr(_this_thread, "watchers", ())
