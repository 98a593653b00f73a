"""The run reports that a service has: those that jobs uploaded, and those of jobs that use its folder."""

import threading
from contextlib import suppress
from typing import NamedTuple

from kernelcache.entries.run_entries import REPORT_PREFIX
from kernelcache.errors import DamagedRecord
from kernelcache.events.liveness import is_wanted
from kernelcache.events.outcomes import BYPASS, MISS
from kernelcache.events.report import ReportedEvent, RunReport
from kernelcache.events.run_log import RunLog
from kernelcache.server.served import Served
from kernelcache.support.table import Table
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
        self._log = RunLog(served.store.folder)
        self._reading = threading.Lock()
        # By their entries' ids. None stands for an entry that holds no report.
        self._uploaded: dict[str, RunReport | None] = {}
        self._compiled: Table[str, Compiled] = Table(_REMEMBERED_RUNS)

    def summaries(
        self, job: str | None = None, limit: int | None = None, *, since: float | None = None
    ) -> list[RunReport]:
        """Lists the runs without their events, the latest first."""
        with self._reading:
            self._served.mending(self._catch_up)
            runs = [*filter(None, self._uploaded.values()), *self._log.summaries()]
        # A job that uses both this folder and this service is in both.
        wanted = {run.id: run for run in runs if is_wanted(run, job, since)}
        return sorted(wanted.values(), key=lambda run: -run.started)[:limit]

    def whole(self, summary: RunReport) -> RunReport | None:
        """Returns a run with its events, or None if it is gone or damaged."""
        with suppress(DamagedRecord):
            if record := self._served.mending(lambda: self._served.store.get(shared_runs.entry_id_of(summary))):
                return shared_runs.report_in(record.entry)
        return self._log.whole(summary)

    def compiled(self, summary: RunReport) -> Compiled:
        """Returns what a list of runs shows of one's misses."""
        if not summary.totals.misses and not summary.totals.bypassed:
            return Compiled([], 0)
        if (compiled := self._compiled.get(summary.id)) is None:
            report = self.whole(summary) or summary
            events = _once_each([*report.with_outcome(MISS), *report.with_outcome(BYPASS)])
            compiled = Compiled(events[:_COSTLIEST], len(events[_COSTLIEST:]))
            self._compiled.insert(summary.id, compiled)
        return compiled

    def _catch_up(self) -> None:
        store = self._served.store
        ids = set(store.ids(REPORT_PREFIX))
        new = ids - self._uploaded.keys()
        rows = (row for prefix in (new if len(new) <= _FEW else [REPORT_PREFIX]) for row in store.rows(prefix))
        known = self._uploaded | {row.id: shared_runs.summary_in(row) for row in rows if row.id in new}
        self._uploaded = {entry_id: summary for entry_id, summary in known.items() if entry_id in ids}


def _once_each(events: list[ReportedEvent]) -> list[ReportedEvent]:
    """Keeps the first of the events that differ only in their rank and their figures."""
    first: dict[ReportedEvent, ReportedEvent] = {}
    for event in events:
        first.setdefault(event._replace(rank=None, seconds=0.0, times=0), event)
    return list(first.values())
