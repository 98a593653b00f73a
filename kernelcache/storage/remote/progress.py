"""Tells a transfer that is slow from one that has stopped, or that has had all the time that its size justifies.

A back end calls `expect` once it knows a size, and `moved` whenever bytes come or go. Each Progress that watches the
call hears of both, and ends the call with an error once it is overdue.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar, copy_context
from typing import TypeVar

from kernelcache.errors import DamagedRecord
from kernelcache.support.blob import Chunk
from kernelcache.support.locks import Flag
from kernelcache.support.threads import in_background
from kernelcache.support.units import format_size

T = TypeVar("T")

# Bytes are sent, and read from a mount, in pieces of this size, so that a narrow link shows progress too.
PIECE_BYTES = 64 << 10
# In timeouts: what any call may last, and the most that a declared size adds to that.
GRACE_TIMEOUTS, _MAX_EARNED_TIMEOUTS = 5, 600
# So many declared bytes earn a call one more timeout.
BYTES_A_TIMEOUT = 10_000
# A listing declares no size. Each new entry in it counts as so many declared bytes, up to a limit on the entries.
_LISTED_BYTES, MAX_LISTED = 100, 2_000_000

_watchers: ContextVar[tuple["Progress", ...]] = ContextVar("watchers", default=())


class Overdue(OSError):
    """A call has had all of its time. The message says what the remote did with that."""


class Oversized(DamagedRecord):
    """A download declares more bytes than its reader takes."""


class Progress:
    """How much one call to a remote has moved, of how much, and when it last did."""

    def __init__(self, timeout: float = math.inf, *, max_seconds: float = math.inf, max_bytes: float = math.inf):
        self.bytes = 0
        # Why it is being held up, if the back end knows.
        self.hindrance = ""
        self._timeout, self._max_seconds, self._max_bytes = timeout, max_seconds, max_bytes
        self._expected_bytes = 0
        # All the time for which its silence was this side's own doing.
        self._extra_seconds = 0.0
        self._started = self._quiet_from = time.monotonic()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Takes the reports of a block, beside any who take them already."""
        token = _watchers.set((*_watchers.get(), self))
        try:
            yield
        finally:
            _watchers.reset(token)

    def wait_for(self, call: Callable[[], T], longer_timeout: Callable[[], float] = lambda: 0.0) -> T:
        """Makes a call on another thread, and leaves it there once it is overdue or has been silent for the timeout.

        A thread is the one bound that holds for a hung mount, a name server and a library that never returns alike.
        `longer_timeout` is asked before it gives up, and may raise the timeout.
        """
        answers: list[T] = []
        errors: list[BaseException] = []
        done, context = Flag(), copy_context()

        def work() -> None:
            try:
                with self.watching():
                    answers.append(call())
            except BaseException as error:
                errors.append(error)
            done.set()

        if not in_background(lambda: context.run(work), "remote"):
            work()
        try:
            while not done.wait(min(self._timeout, self._timeout - self.silence(), self._seconds_left())):
                self._timeout = max(self._timeout, longer_timeout())
                if self.silence() >= self._timeout:
                    raise self._overdue(
                        f"{'fell silent for' if self.bytes else 'did not answer in'} {self._timeout:g} s"
                    )
                self.check()
        finally:
            # If the call is still under way, it ends at its next report.
            self._max_seconds = 0
        if errors:
            raise errors[0]
        return answers[0]

    def note(self, size: int = 0, extra_seconds: float = 0.0) -> None:
        """Notes a sign of life. Silence counts only after `extra_seconds`, or after the next sign."""
        now = time.monotonic()
        self.bytes += size
        # What is left of the last extra time is not saved up.
        self._extra_seconds += extra_seconds - max(self._quiet_from - now, 0.0)
        self._quiet_from = now + extra_seconds
        self.check()

    def expect(self, size: int) -> None:
        """Notes that so many more bytes have been declared."""
        self._expected_bytes += size
        if self._expected_bytes > self._max_bytes:
            raise Oversized(f"it is over the limit of {format_size(self._max_bytes)}")

    def silence(self) -> float:
        """Returns the seconds since the last sign of life. They are negative during extra time."""
        return time.monotonic() - self._quiet_from

    def seconds_justified(self) -> float:
        """Returns how long the call may have lasted by now.

        The time for a declared size is earned as its bytes arrive. So a call that would overrun it ends early.
        """
        seconds = GRACE_TIMEOUTS * self._timeout + self._extra_seconds
        if arrived := min(self.bytes, self._expected_bytes):
            timeouts = min(self._expected_bytes / BYTES_A_TIMEOUT, _MAX_EARNED_TIMEOUTS)
            # A timeout under a second asks for a near remote, not for a wider link.
            seconds += arrived / self._expected_bytes * timeouts * max(self._timeout, 1.0)
        return min(seconds, self._max_seconds)

    def check(self) -> None:
        """Raises Overdue if the call has lasted longer than is justified."""
        if self._seconds_left() > 0:
            return
        lasted = f"{time.monotonic() - self._started:.1f} s"
        if self.bytes < self._expected_bytes:
            raise self._overdue(
                f"sent only {format_size(self.bytes)} of {format_size(self._expected_bytes)} in {lasted}"
            )
        raise self._overdue(f"had not ended an answer of no declared size after {lasted}")

    def _seconds_left(self) -> float:
        return self._started + self.seconds_justified() - time.monotonic()

    def _overdue(self, what: str) -> Overdue:
        hindrance = f", after {self.hindrance}" if self.hindrance else ""
        return Overdue(f"it {what}{hindrance} (KERNELCACHE_REMOTE_TIMEOUT)")


def bounded(timeout: float) -> AbstractContextManager[None]:
    """Has a request end itself once it has lasted longer than is justified. Nobody waits for a command's requests."""
    return Progress(timeout).watching()


def at_most(size: int) -> AbstractContextManager[None]:
    """Has a download raise Oversized as soon as it declares more bytes than this."""
    return Progress(max_bytes=size).watching()


def moved(size: int = 0, *, extra_seconds: float = 0.0) -> None:
    """Reports a sign of life. Raises Overdue if the call is to end."""
    for watcher in _watchers.get():
        watcher.note(size, extra_seconds)


def expect(size: int) -> None:
    """Declares that so many more bytes are to come or go. No others earn a call any time."""
    for watcher in _watchers.get():
        watcher.expect(size)


def listed(before: int, now: int) -> None:
    """Reports how many different entries a listing had brought, and has now. Raises OSError for too many."""
    if now > MAX_LISTED:
        raise OSError(f"its listing is over the limit of {MAX_LISTED:,} entries")
    expect((now - before) * _LISTED_BYTES)
    moved((now - before) * _LISTED_BYTES)


def check() -> None:
    """Raises Overdue if the call is to end. It is no sign of life."""
    for watcher in _watchers.get():
        watcher.check()


def held_up(cause: str) -> None:
    """Says why the call makes no progress, for the message of whoever gives up on it."""
    for watcher in _watchers.get():
        watcher.hindrance = cause
    check()


def watched(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Passes chunks on, and reports each to those who watch the caller. Any thread may read them."""
    context = copy_context()

    def report(chunk: Chunk) -> Chunk:
        context.run(moved, len(chunk))
        return chunk

    return map(report, chunks)
