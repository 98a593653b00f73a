"""Makes a run's reports from its journal."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kernelcache.errors import describe
from kernelcache.events import miss_causes, spans
from kernelcache.events.comparisons import NOT_COMPARED, Comparison, verification_of
from kernelcache.events.journal_reader import JournalReader
from kernelcache.events.outcomes import BYPASS, MISS, RETRACED
from kernelcache.events.report import MAX_LISTED, ReportedEvent, RunReport
from kernelcache.settings.folder import Folder
from kernelcache.support.imports import late
from kernelcache.support.log import warn_once
from kernelcache.support.masking import masked
from kernelcache.workflows.run.secrets import Masks

if TYPE_CHECKING:
    from kernelcache.storage.remote.circuit_breaker import CircuitBreaker
    from kernelcache.workflows.explaining import history, miss_reasons
    from kernelcache.workflows.run.prefetch import Prefetch
else:
    history = late("kernelcache.workflows.explaining.history")
    miss_reasons = late("kernelcache.workflows.explaining.miss_reasons")

_UNFINISHED = "its compile had not finished"
_NOT_EXPLAINED = "it has not been compared with earlier entries"
_MAX_CAUSE = 300
_MAX_ALSO_USED = 100_000


class Reporter:
    """Makes the reports of one run."""

    def __init__(self, blank: RunReport, command: Sequence[str], folder: Folder | None, *, verify: bool) -> None:
        """`blank` says which run it is. The command's arguments are masked wherever a report would quote one."""
        self._blank = blank
        self._folder = folder
        self._verify = verify
        self._masks = Masks(command)
        self._history: history.History | None = None
        self._explained: miss_reasons.Explained | None = None
        self._clock_started = time.monotonic() - blank.seconds
        self._clock_stopped: float | None = None

    def explain(self, journal: JournalReader, breakers: "list[CircuitBreaker]", ahead: "Prefetch | None") -> None:
        """Finds the causes of the misses so far, for the reports that follow. It may wait for a remote."""
        if not any(event.outcome == MISS for event in journal.events()):
            return
        # What could not be read is tried again.
        if self._history is None or self._history.is_partial:
            self._history = history.History(self._blank, self._folder, breakers, ahead.lists if ahead else [])
        try:
            self._explained = miss_reasons.explain_run(journal, self._history, self._blank.started)
        # No cause is worth the report, or the job's status.
        except Exception as error:
            warn_once("explaining", f"the run's misses are not explained: {describe(error)}.")

    def stop_clock(self) -> None:
        """Notes that the job has ended."""
        self._clock_stopped = time.monotonic()

    def report(self, journal: JournalReader | None, status: int | None) -> RunReport:
        """Makes a report of the run so far."""
        if journal is None:
            return self._blank._replace(status=status, updated=time.time())
        unfinished = [
            event._replace(reason=_UNFINISHED, cause=miss_causes.UNFINISHED) for event in journal.unfinished()
        ]
        spent = journal.spent()
        saved = max(journal.spared_seconds() - spent.get(spans.LOADING, 0.0), 0.0)
        report = self._blank._replace(
            seconds=(self._clock_stopped or time.monotonic()) - self._clock_started,
            status=status,
            updated=time.time(),
            totals=journal.totals()._replace(saved_seconds=saved),
            errors=journal.errors,
            timings=journal.timings,
            tuning_seconds=journal.tuning_seconds,
            gpu=journal.gpu,
            cause=self._cause(unfinished),
            versions={name: self._masks.of_key_parts(version) for name, version in journal.versions().items()},
            spent=spent,
            not_covered={name: self._masks.of_free_text(why, name) for name, why in journal.not_covered().items()},
            events=(*journal.events(), *unfinished),
            events_left_out=sum(event.times for event in journal.nameless.values()),
            verify=verification_of(map(self._masked, journal.comparisons.values())) if self._verify else None,
        ).cut_to(MAX_LISTED)
        events = (self._with_reason(event)._replace(name=masked(event.name)) for event in report.events)
        return report._replace(events=tuple(events), also_used=_also_used(report, journal))

    def _masked(self, comparison: Comparison) -> Comparison:
        if comparison.verdict == NOT_COMPARED:
            return comparison._replace(detail=self._masks.of_free_text(comparison.detail, comparison.name))
        return comparison._replace(detail=self._masks.of_key_parts(comparison.detail))

    def _with_reason(self, event: ReportedEvent) -> ReportedEvent:
        if event.outcome in (BYPASS, RETRACED):
            return event._replace(reason=self._masks.of_free_text(" ".join(event.reason.split()), event.name))
        if event.outcome == MISS:
            event = self._explained_miss(event)
            return event._replace(reason=self._masked_reason(event.reason, event.cause, event.name))
        return event

    def _explained_miss(self, event: ReportedEvent) -> ReportedEvent:
        explained = self._explained
        # Of two compiles of one key, one may have failed.
        if event.cause in miss_causes.NOT_COMPILED and event.cause != miss_causes.NO_COMPILER:
            return event
        if not explained or (reason := explained.reasons.get(event.id)) is None:
            return event if event.reason else event._replace(reason=_NOT_EXPLAINED, cause=miss_causes.UNKNOWN)
        text = f"{miss_causes.STRICT_REASON}: {reason.text}" if event.cause == miss_causes.STRICT else reason.text
        root = explained.roots.get(event.id, "")
        return event._replace(reason=text, cause=reason.cause, against=reason.against, root=root)

    def _cause(self, unfinished: list[ReportedEvent]) -> str:
        if self._explained and self._explained.cause:
            return self._masks.of_changes(self._explained.cause)[:_MAX_CAUSE]
        return f"{masked(unfinished[0].title)} had not finished compiling"[:_MAX_CAUSE] if unfinished else ""

    def _masked_reason(self, reason: str, cause: str, name: str) -> str:
        # These quote an error, which may quote a setting.
        if cause in (*miss_causes.NOT_COMPILED, miss_causes.OUTAGE):
            return self._masks.of_free_text(reason, name)
        return self._masks.of_changes(reason)


def _also_used(report: RunReport, journal: JournalReader) -> tuple[str, ...] | None:
    hit_ids = report.hit_ids
    others = tuple(entry_id for entry_id in list(journal.used_ids) if entry_id not in hit_ids)
    return None if journal.nameless or journal.may_lack_lines or len(others) > _MAX_ALSO_USED else others
