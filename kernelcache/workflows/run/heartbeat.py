"""Keeps a run's report current while its job runs, on threads that nothing waits for."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import NamedTuple

from kernelcache.errors import KernelCacheError
from kernelcache.events.journal_reader import JournalReader
from kernelcache.events.liveness import beat_seconds
from kernelcache.events.report import RunReport
from kernelcache.events.run_log import RunLog
from kernelcache.support.locks import Flag
from kernelcache.support.log import inform, printable, warn_once
from kernelcache.support.threads import in_background

# A command that is over by then does not pay for a first report in the log.
_FIRST_SECONDS = 0.1
# Also the time before a remote first hears of a run, so that a very short job sends only its final report.
_LOOK_SECONDS = 1.0
# News goes out after this share of the time between two heartbeats.
_NEWS_SHARE = 0.1
# How long a report waits for the causes of its misses. If they take longer, the next one has them.
_CAUSES_SECONDS = 2.0
# Finding causes may list a whole remote, so the pause before the next search doubles. It is also so many times as long
# as the search was, to leave the cores to the job's compiles.
_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS, _REST = 2.0, 600.0, 5


class _Counts(NamedTuple):
    """What is news when it changes."""

    misses: int
    # Those of the misses whose compiles are under way.
    compiling: int
    others: int


class Heartbeat:
    """Tells the folder's log and the remotes that a run goes on, and what it has done so far."""

    def __init__(
        self,
        journal: JournalReader,
        report: Callable[[JournalReader], RunReport],
        explain: Callable[[JournalReader], None],
        log: RunLog,
        remotes: Sequence[Callable[[RunReport], None]],
    ) -> None:
        """Each of `remotes` sends a report, and may take any time."""
        self._journal = journal.another()
        self._report, self._log = report, log
        self._causes = _Causes(journal.another(), explain)
        self._couriers = [_Courier(send) for send in remotes]
        self._stopped = Flag()

    def start(self) -> None:
        """Begins to report."""
        in_background(self._keep_beating, "heartbeat")

    def stop(self) -> None:
        """Makes no more reports. It does not wait for one that is on its way, which cannot replace a final one."""
        self._stopped.set()
        for courier in self._couriers:
            courier.dismiss()

    def _keep_beating(self) -> None:
        if self._stopped.wait(_FIRST_SECONDS):
            return
        _guarded(lambda: self._keep(self._report(self._journal)))
        started, last_beat, told = time.monotonic(), -math.inf, None
        while not self._stopped.wait(_LOOK_SECONDS):
            if self._journal.read() or told is None:
                counts = _counts_in(self._journal)
            self._causes.find_if_due(counts.misses, counts.compiling)
            news, now = (counts, self._causes.searches), time.monotonic()
            if now - last_beat >= beat_seconds(last_beat - started) * (1 if news == told else _NEWS_SHARE):
                last_beat, told = now, news
                _guarded(self._beat)

    def _beat(self) -> None:
        report = self._report(self._journal)
        for courier in self._couriers:
            courier.take(report)
        self._keep(report)
        self._log.trim(keep=report.id)

    def _keep(self, report: RunReport) -> None:
        # A read-only cache is meant to stay as it is.
        with suppress(OSError):
            self._log.add(report)


class _Causes:
    """Finds the causes of new misses on a thread of its own, so that a slow search does not pass for silence."""

    def __init__(self, journal: JournalReader, explain: Callable[[JournalReader], None]) -> None:
        self._journal, self._explain = journal, explain
        # How many have ended.
        self.searches = 0
        self._explained = 0, 0
        self._due, self._pause = 0.0, _FIRST_PAUSE_SECONDS

    def find_if_due(self, misses: int, compiling: int) -> None:
        """Starts a search if these counts have changed since the last, and waits a moment for it."""
        done = Flag()

        def search() -> None:
            started = time.monotonic()
            self._journal.read()
            _guarded(lambda: self._explain(self._journal))
            self.searches += 1
            ended = time.monotonic()
            self._due = ended + max(self._pause, _REST * (ended - started))
            self._pause = min(2 * self._pause, _MAX_PAUSE_SECONDS)
            done.set()

        if (misses, compiling) != self._explained and time.monotonic() >= self._due:
            self._explained, self._due = (misses, compiling), math.inf
            if in_background(search, "causes"):
                done.wait(_CAUSES_SECONDS)


class _Courier:
    """Sends reports to one remote, one at a time. While that is slow, only the latest waits."""

    def __init__(self, send: Callable[[RunReport], None]) -> None:
        self._send = send
        self._latest: RunReport | None = None
        # False ends the thread.
        self._calls: SimpleQueue[bool] = SimpleQueue()
        self._is_started = False

    def take(self, report: RunReport) -> None:
        """Has a report sent, in place of any that still waits."""
        self._latest = report
        if self._calls.empty():
            self._calls.put(True)
        self._is_started = self._is_started or in_background(self._keep_sending, "courier")

    def dismiss(self) -> None:
        """Ends its thread."""
        self._calls.put(False)

    def _keep_sending(self) -> None:
        while self._calls.get():
            _guarded(self._send_latest)

    def _send_latest(self) -> None:
        if report := self._latest:
            self._send(report)


def _counts_in(journal: JournalReader) -> _Counts:
    totals = journal.totals()
    others = totals.hits + totals.bypassed + totals.retraced + journal.errors + journal.timings
    return _Counts(totals.misses, len(journal.unfinished()), others)


def _guarded(step: Callable[[], None]) -> None:
    """Keeps a fault from ending the heartbeats, or the run would be taken for lost."""
    try:
        step()
    except (KernelCacheError, OSError) as fault:
        # The job warns of a remote that is down, and the end of the run of a report that is not shared.
        message = printable(f"the run's report is not current, as {fault}.")
        inform(lambda: message)
    except Exception as error:
        warn_once("heartbeat", f"the run's report may not be current: {type(error).__name__}: {error}")
