"""The run reports that a service has: those that jobs uploaded, and those of jobs that use its folder."""

import threading
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from kernelcache.entries.run_entries import REPORT_PREFIX, report_key
from kernelcache.errors import DamagedRecord
from kernelcache.events import run_log
from kernelcache.events.outcomes import BYPASS, MISS
from kernelcache.events.report import ReportedEvent, RunReport
from kernelcache.server.served import Served
from kernelcache.workflows.sharing import shared_runs

_COSTLIEST = 3
_REMEMBERED_RUNS = 1000
# Up to this many new reports are read one by one, and more in one listing.
_FEW = 200


class Compiled(NamedTuple):
    """The costliest of a run's misses and bypasses, and how many more it had."""

    costliest: list[ReportedEvent]
    more: int


class Reports:
    """Reads each report's totals once, since a report never changes. Any method may raise StoreFault."""

    def __init__(self, served: Served) -> None:
        self._served = served
        self._reading = threading.Lock()
        # By their entries' ids. None stands for an entry that holds no report.
        self._uploaded: dict[str, RunReport | None] = {}
        self._compiled = lru_cache(_REMEMBERED_RUNS)(self._read_compiled)

    def summaries(self) -> list[RunReport]:
        """Lists the runs without their events, the latest first."""
        with self._reading:
            self._served.mending(self._catch_up)
            runs = [*filter(None, self._uploaded.values()), *run_log.summaries(self._served.store.folder)]
        # A job that uses both this folder and this service is in both.
        return sorted({run.id: run for run in runs}.values(), key=lambda run: -run.started)

    def whole(self, summary: RunReport) -> RunReport | None:
        """Returns a run with its events, or None if it is gone or damaged."""
        return self._read(summary.id, summary.job)

    def compiled(self, summary: RunReport) -> Compiled:
        """Returns what a list of runs shows of one's misses."""
        if not summary.totals.misses and not summary.totals.bypassed:
            return Compiled([], 0)
        return self._compiled(summary.id, summary.job)

    def _catch_up(self) -> None:
        store = self._served.store
        ids = set(store.ids(REPORT_PREFIX))
        new = ids - self._uploaded.keys()
        rows = (row for prefix in (new if len(new) <= _FEW else [REPORT_PREFIX]) for row in store.rows(prefix))
        known = self._uploaded | {row.id: shared_runs.summary_in(row) for row in rows if row.id in new}
        self._uploaded = {entry_id: summary for entry_id, summary in known.items() if entry_id in ids}

    def _read(self, run_id: str, job: str) -> RunReport | None:
        store = self._served.store
        with suppress(DamagedRecord):
            if record := self._served.mending(lambda: store.get(report_key(job, run_id).id)):
                return shared_runs.report_in(record.entry)
        return run_log.whole(store.folder, run_id)

    def _read_compiled(self, run_id: str, job: str) -> Compiled:
        report = self._read(run_id, job)
        events = _once_each([*report.with_outcome(MISS), *report.with_outcome(BYPASS)]) if report else []
        return Compiled(events[:_COSTLIEST], len(events[_COSTLIEST:]))


def _once_each(events: list[ReportedEvent]) -> list[ReportedEvent]:
    """Keeps the first of the events that differ only in their rank and their figures."""
    first: dict[ReportedEvent, ReportedEvent] = {}
    for event in events:
        first.setdefault(event._replace(rank=None, seconds=0.0, times=0), event)
    return list(first.values())
