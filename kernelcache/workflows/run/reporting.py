"""Makes a run's reports from its journal."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kernelcache.events.comparisons import NOT_COMPARED, Comparison, verification_of
from kernelcache.events.journal_reader import JournalReader
from kernelcache.events.outcomes import BYPASS, MISS, RETRACED
from kernelcache.events.report import MAX_LISTED, ReportedEvent, RunReport
from kernelcache.settings.folder import Folder
from kernelcache.support.imports import late
from kernelcache.support.masking import masked
from kernelcache.workflows.run.secrets import Masks

if TYPE_CHECKING:
    from kernelcache.storage.remote.circuit_breaker import CircuitBreaker
    from kernelcache.workflows.explaining import miss_reasons
    from kernelcache.workflows.run.prefetch import Prefetch
else:
    miss_reasons = late("kernelcache.workflows.explaining.miss_reasons")

_UNFINISHED = "its compile had not finished"
_NOT_EXPLAINED = "it has not been compared with earlier entries"


class Reporter:
    """Makes the reports of one run."""

    def __init__(self, blank: RunReport, command: Sequence[str], folder: Folder | None, *, verify: bool) -> None:
        """`blank` says which run it is. The command's arguments are masked wherever a report would quote one."""
        self._blank = blank
        self._folder = folder
        self._verify = verify
        self._masks = Masks(command)
        self._reasons: dict[str, str] = {}
        self._clock_started = time.monotonic()
        self._clock_stopped: float | None = None

    def explain(self, journal: JournalReader, breakers: "list[CircuitBreaker]", ahead: "Prefetch | None") -> None:
        """Finds the causes of the misses so far, for the reports that follow. It may wait for a remote."""
        if compiled := [event for event in journal.events() if event.outcome == MISS and not event.reason]:
            used_before = ahead.used_before if ahead else []
            self._reasons = miss_reasons.reasons_for(compiled, journal, used_before, breakers, self._blank.started)

    def stop_clock(self) -> None:
        """Notes that the job has ended."""
        self._clock_stopped = time.monotonic()

    def report(self, journal: JournalReader | None, status: int | None) -> RunReport:
        """Makes a report of the run so far."""
        if journal is None:
            return self._blank._replace(status=status, updated=time.time())
        unfinished = [event._replace(reason=_UNFINISHED) for event in journal.unfinished()]
        report = self._blank._replace(
            seconds=(self._clock_stopped or time.monotonic()) - self._clock_started,
            status=status,
            updated=time.time(),
            totals=journal.totals(),
            errors=journal.errors,
            timings=journal.timings,
            tuning_seconds=journal.tuning_seconds,
            gpu=journal.gpu,
            not_covered={name: self._masks.of_free_text(why, name) for name, why in journal.not_covered().items()},
            events=(*journal.events(), *unfinished),
            events_left_out=sum(event.times for event in journal.nameless.values()),
            verify=verification_of(map(self._masked, journal.comparisons.values())) if self._verify else None,
        ).cut_to(MAX_LISTED)
        events = (self._with_reason(event)._replace(name=masked(event.name)) for event in report.events)
        return report._replace(events=tuple(events))

    def _masked(self, comparison: Comparison) -> Comparison:
        if comparison.verdict == NOT_COMPARED:
            return comparison._replace(detail=self._masks.of_free_text(comparison.detail, comparison.name))
        return comparison._replace(detail=self._masks.of_key_parts(comparison.detail))

    def _with_reason(self, event: ReportedEvent) -> ReportedEvent:
        if event.outcome in (BYPASS, RETRACED):
            return event._replace(reason=self._masks.of_free_text(" ".join(event.reason.split()), event.name))
        if event.outcome == MISS:
            reason = event.reason or self._reasons.get(event.id, _NOT_EXPLAINED)
            return event._replace(reason=self._masks.of_key_parts(reason))
        return event
