"""The run reports that a service has: those that jobs uploaded, and those of jobs that use its folder."""

import threading
from contextlib import suppress
from typing import NamedTuple

from kernelcache.entries.run_entries import HEARTBEAT_PREFIX, REPORT_PREFIX
from kernelcache.errors import DamagedRecord
from kernelcache.events.liveness import as_of_now, in_state_of, is_wanted
from kernelcache.events.outcomes import BYPASS, MISS
from kernelcache.events.report import ENDED, ReportedEvent, RunReport
from kernelcache.events.run_log import RunLog
from kernelcache.server.served import Served
from kernelcache.support.table import Table
from kernelcache.workflows.sharing.report_entries import entry_id_of, last_words, report_in, summary_in

_COSTLIEST = 3
_REMEMBERED_RUNS = 1000
# Up to this many new reports are read one by one, and more in one listing.
_FEW = 200


class Compiled(NamedTuple):
    """The costliest of a run's misses and bypasses, and how many more it had."""

    costliest: list[ReportedEvent]
    more: int


class _Uploaded(NamedTuple):
    """An entry's summary, or None if it holds no report, and when the service stored it."""

    summary: RunReport | None
    stored: float


class Reports:
    """Reads a report's totals once for each time that it is written. Any method may raise StoreFault."""

    def __init__(self, served: Served) -> None:
        self._served = served
        self._log = RunLog(served.store.folder)
        self._reading = threading.Lock()
        # By their entries' ids.
        self._uploaded: dict[str, _Uploaded] = {}
        self._compiled: Table[tuple[str, float, float], Compiled] = Table(_REMEMBERED_RUNS)

    def summaries(
        self, job: str | None = None, limit: int | None = None, *, since: float | None = None
    ) -> list[RunReport]:
        """Lists the runs without their events, the latest first. The arguments are those of `RunLog.summaries`."""
        with self._reading:
            self._served.mending(self._catch_up)
            uploaded = [as_of_now(summary, stored) for summary, stored in self._uploaded.values() if summary]
        # A job that uses both this folder and this service is in both.
        return [run for run in last_words([*uploaded, *self._log.summaries()]) if is_wanted(run, job, since)][:limit]

    def whole(self, summary: RunReport) -> RunReport | None:
        """Returns a run with its events, or None if it is gone or damaged."""
        so_far = None if summary.state == ENDED else self._latest_heartbeat(summary)
        # The final report is read last, in case the run has ended meanwhile.
        report = self._stored(entry_id_of(summary)) or so_far or self._log.whole(summary)
        return report and in_state_of(summary, report)

    def compiled(self, summary: RunReport) -> Compiled:
        """Returns what a list of runs shows of one's misses."""
        if not summary.totals.misses and not summary.totals.bypassed:
            return Compiled([], 0)
        if (compiled := self._compiled.get((summary.id, summary.seconds, summary.updated))) is None:
            report = self.whole(summary) or summary
            events = _once_each([*report.with_outcome(MISS), *report.with_outcome(BYPASS)])
            compiled = Compiled(events[:_COSTLIEST], len(events[_COSTLIEST:]))
            self._compiled.insert((summary.id, summary.seconds, summary.updated), compiled)
        return compiled

    def _latest_heartbeat(self, summary: RunReport) -> RunReport | None:
        uploaded = self._uploaded.items()
        ids = [entry_id for entry_id, (each, _) in uploaded if each and each.id == summary.id]
        reports = last_words(filter(None, (self._log.whole(summary), *map(self._stored, ids))))
        return reports[0] if reports else None

    def _stored(self, entry_id: str) -> RunReport | None:
        with suppress(DamagedRecord):
            if record := self._served.mending(lambda: self._served.store.get(entry_id)):
                return report_in(record.entry)
        return None

    def _catch_up(self) -> None:
        store, known, current = self._served.store, self._uploaded, dict[str, _Uploaded]()
        # In this order, a run that ends meanwhile is in at least one of the two.
        for kind in (HEARTBEAT_PREFIX, REPORT_PREFIX):
            times = store.write_times(kind)
            new = {each for each, stored in times.items() if each not in known or known[each].stored != stored}
            rows = (row for prefix in (new if len(new) <= _FEW else [kind]) for row in store.rows(prefix))
            current |= {each: known[each] for each in times.keys() - new}
            current |= {row.id: _Uploaded(summary_in(row), times[row.id]) for row in rows if row.id in new}
        self._uploaded = current


def _once_each(events: list[ReportedEvent]) -> list[ReportedEvent]:
    """Keeps the first of the events that differ only in their rank and their figures."""
    first: dict[ReportedEvent, ReportedEvent] = {}
    for event in events:
        first.setdefault(event._replace(rank=None, seconds=0.0, times=0), event)
    return list(first.values())
