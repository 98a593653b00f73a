"""Event: what became of one claim. The counters are sums of these, and a run's report is a list of them."""

import threading
import time
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from kernelcache.entries.entry import KERNEL, MEMO
from kernelcache.errors import Cause, Uncacheable
from kernelcache.events import journal_format, membership
from kernelcache.events.comparisons import Comparison
from kernelcache.events.counters import counters_for
from kernelcache.events.outcomes import BYPASS, HIT, MISS, RETRACED
from kernelcache.settings.folder import Folder
from kernelcache.support.imports import late
from kernelcache.support.log import DEBUG, inform, is_heard, printable, warn_once
from kernelcache.support.masking import masked

if TYPE_CHECKING:
    from kernelcache.events import journal
else:
    journal = late("kernelcache.events.journal")

MEMORY, DISK, BUNDLE, REMOTE = "memory", "disk", "bundle", "remote"


class Event(NamedTuple):
    """What became of one claim."""

    name: str
    origin: str
    outcome: str
    # Of a hit: where the entry was found.
    tier: str = ""
    # The compile time that a hit avoided, or that a miss took.
    seconds: float = 0.0
    # Why it was bypassed or retraced, or why a miss stored nothing. Empty for a hit, and for a miss that was compiled.
    reason: str = ""
    role: str = KERNEL
    # Of the entry that was found or stored, or else of the key that was asked for.
    id: str = ""
    target: str = ""
    # Of a bypass or a retrace: the name of its Cause. Of a miss that stored nothing: one of `miss_causes`.
    cause: str = ""
    toolchain: str = ""
    # Of a hit: when its compile ended.
    created: float = 0.0


def unshared(name: str, origin: str, outcome: str, reason: str | Uncacheable) -> Event:
    """Makes the event of a compile that stored nothing. A reason that is plain text stands for an unknown input."""
    cause = reason.cause if isinstance(reason, Uncacheable) else Cause.UNKNOWN_INPUT
    return Event(name, origin, outcome, reason=str(reason), cause="" if outcome == MISS else cause.value)


class _Compiling(threading.local):
    # The time that this thread's misses have taken.
    seconds = 0.0


compiling = _Compiling()


class Events:
    """Takes the events and the faults of one cache folder, and counts and logs them."""

    def __init__(self, folder: Folder | None) -> None:
        self._folder = folder
        self.counters = counters_for(folder)

    def emit(self, event: Event, compile_number: int = 0) -> None:
        """Logs an event, and counts it if it is about a kernel."""
        if event.outcome == BYPASS and event.role != MEMO:
            inform(lambda: printable(f"{event.name} is not cached: {event.reason}"))
        elif event.outcome == RETRACED:
            inform(lambda: printable(f"{event.name} is retraced: {event.reason}"))
        if is_heard(DEBUG):
            shown = event._replace(
                name=masked(event.name), reason=masked(event.reason), toolchain=masked(event.toolchain)
            )
            inform(lambda: printable(repr(shown)), DEBUG)
        if event.role != KERNEL:
            return
        if event.tier == MEMORY:
            self.counters.memory_hits += 1
            return
        if event.outcome == HIT:
            self.counters.add(**{f"{event.tier}_hits": 1}, saved_seconds=event.seconds)
        elif event.outcome == MISS:
            compiling.seconds += event.seconds
            self.counters.add(misses=1, compiles=0 if event.reason else 1, compile_seconds=event.seconds)
        elif event.outcome == RETRACED:
            self.counters.add(retraced=1)
        else:
            self.counters.add(bypassed=1)
        if is_in_a_run():
            journal.note(journal_format.EVENT, **event._asdict(), compile=compile_number)
            journal.note_gpu()

    def take_back(self, hit: Event) -> None:
        """Undoes `emit` for a hit that its caller has rejected, and which so saved nothing."""
        if hit.role == KERNEL and hit.tier == MEMORY:
            self.counters.memory_hits -= 1
        elif hit.role == KERNEL:
            self.counters.add(**{f"{hit.tier}_hits": -1}, saved_seconds=-hit.seconds)
            if is_in_a_run():
                journal.note(journal_format.EVENT, times=-1, **hit._asdict(), compile=0)

    def note_start(self, event: Event, compile_number: int, includes: Iterable[str]) -> None:
        """Tells the run of a compile's start, and which origins' compiles are parts of it."""
        if event.role == KERNEL and is_in_a_run():
            nesting: dict[str, Any] = {"includes": tuple(includes), "ancestors": journal.ancestors()}
            journal.note(journal_format.STARTED, **event._asdict(), **nesting, compile=compile_number)

    def note_hindrance(self, key_id: str, rejected: str, outage: str, unread: str) -> None:
        """Tells the run what stood in the way of a lookup that missed, as `Hindrance` has it."""
        if is_in_a_run():
            journal.note(journal_format.HINDERED, id=key_id, rejected=rejected, outage=outage, unread=unread)

    def note_use(self, entry_id: str) -> None:
        """Tells the run that the job found or made an entry, of any role."""
        if is_in_a_run():
            journal.note(journal_format.USED, id=entry_id)

    def note_search(self, bundles: Iterable[str]) -> None:
        """Tells the run where a miss was looked for, so that it can explain the miss once the job has ended."""
        if is_in_a_run():
            if self._folder:
                journal.note(journal_format.FOLDER, path=self._folder.path, private=self._folder.private)
            for path in bundles:
                journal.note(journal_format.BUNDLE, path=path)

    def note_debt(self, ledger: str) -> None:
        """Tells the run where uploads are owed, since a job may name a folder or a remote in its own code."""
        if is_in_a_run():
            journal.note(journal_format.LEDGER, path=ledger)

    def note_comparison(self, comparison: Comparison) -> None:
        """Tells `run --verify` its verdict on an entry."""
        if is_in_a_run():
            journal.note(journal_format.COMPARED, **comparison._asdict())

    def note_failed_adapter(self, origin: str, why: str) -> None:
        """Tells the run that it no longer sees all of an origin's compiles."""
        if is_in_a_run():
            journal.note(journal_format.FAILED, origin=origin, why=why)

    def fault(self, topic: Hashable, message: str) -> None:
        """Counts a fault that was worked around, and warns of the first on each topic."""
        self.count_fault()
        warn_once((self._folder, topic), message)

    def count_fault(self) -> None:
        """Counts a fault, and warns of nothing."""
        self.counters.add(errors=1)
        if is_in_a_run():
            journal.note(journal_format.ERROR)


def note_span(work: str, seconds: float) -> None:
    """Tells the run that the last so many seconds went to one of the kinds of work in `spans`."""
    now = time.monotonic()
    if is_in_a_run():
        journal.note_span(work, now - seconds, now)
    else:
        # A library traces before its first lookup.
        membership.once_joined(lambda: journal.note_span(work, now - seconds, now) if is_in_a_run() else None)


def is_in_a_run() -> bool:
    """Whether `kernelcache run` or `prewarm` started this process, and its journal can be written to."""
    try:
        return bool(membership.runs() and journal.__name__)
    # Reading a name of the journal imports it, which fails where no file can be opened.
    except OSError:
        return False
