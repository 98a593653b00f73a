"""Counts the time that a run spends on its libraries' benchmarks."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from kernelcache.events import event, journal_format, spans
from kernelcache.support import rehearsal
from kernelcache.support.imports import late

if TYPE_CHECKING:
    from kernelcache.events import journal
else:
    journal = late("kernelcache.events.journal")


class _Thread(threading.local):
    is_timing = False


_thread = _Thread()


@contextmanager
def counted() -> Iterator[None]:
    """Goes round a benchmark. What it compiles on the way is counted as compiling, and not here."""
    if _thread.is_timing or rehearsal.card() or not event.is_in_a_run():
        yield
        return
    _thread.is_timing, started, compiled_before = True, time.perf_counter(), event.compiling.seconds
    try:
        yield
    finally:
        _thread.is_timing = False
        seconds = time.perf_counter() - started
        journal.note(journal_format.TIMED, seconds=max(seconds - (event.compiling.seconds - compiled_before), 0))
        event.note_span(spans.TUNING, seconds)
