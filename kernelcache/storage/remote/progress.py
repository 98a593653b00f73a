"""Tells a transfer that is slow from one that has stopped.

A back end calls `moved` whenever bytes come or go. Whoever waits for that thread reads its Progress.
"""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from kernelcache.support.blob import Chunk

# Bytes are sent, and read from a mount, in pieces of this size, so that a narrow link shows progress too.
PIECE_BYTES = 64 << 10

_this_thread = threading.local()


class Abandoned(OSError):
    """Nobody waits for this transfer any more."""


class Progress:
    """How much one call to a remote has moved, and when it last did."""

    def __init__(self) -> None:
        self.bytes = 0
        # All the time for which it has been allowed to move few bytes or none.
        self.extra_seconds = 0.0
        # Why it is being held up, if the back end knows.
        self.hindrance = ""
        self.is_abandoned = False
        self._quiet_from = time.monotonic()

    def note(self, size: int = 0, extra_seconds: float = 0.0) -> None:
        """Notes a sign of life. Silence counts only after `extra_seconds`, or after the next sign."""
        if self.is_abandoned:
            raise Abandoned
        self.bytes += size
        self.extra_seconds += extra_seconds
        self._quiet_from = time.monotonic() + extra_seconds

    def silence(self) -> float:
        """Returns the seconds since the last sign of life. They are negative during extra time."""
        return time.monotonic() - self._quiet_from

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Takes the reports of this thread."""
        _this_thread.progress = self
        try:
            yield
        finally:
            _this_thread.progress = None


def moved(size: int = 0, *, extra_seconds: float = 0.0) -> None:
    """Reports a sign of life to whoever waits for this thread. Raises Abandoned if they have given up."""
    if progress := getattr(_this_thread, "progress", None):
        progress.note(size, extra_seconds)


def allow(seconds: float) -> None:
    """Lets this thread's transfer be a trickle for so much longer. Silence still ends it."""
    if progress := getattr(_this_thread, "progress", None):
        progress.extra_seconds += seconds


def held_up(cause: str) -> None:
    """Says why this thread makes no progress, for the message of whoever gives up on it."""
    if progress := getattr(_this_thread, "progress", None):
        progress.hindrance = cause
        if progress.is_abandoned:
            raise Abandoned


def watched(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Passes chunks on, and reports each to whoever waits for the calling thread. Any thread may read them."""
    progress = getattr(_this_thread, "progress", None) or Progress()

    def passing() -> Iterator[Chunk]:
        for chunk in chunks:
            progress.note(len(chunk))
            yield chunk

    return passing()
