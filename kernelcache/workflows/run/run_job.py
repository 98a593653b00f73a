"""Runs a job under the cache, and makes, keeps and shares its report."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from kernelcache.errors import KernelCacheError
from kernelcache.events import run_log
from kernelcache.events.comparisons import NOT_COMPARED, VERIFY_VARIABLE, Comparison, verification_of
from kernelcache.events.journal_reader import JournalReader
from kernelcache.events.outcomes import BYPASS, MISS, RETRACED
from kernelcache.events.report import ReportedEvent, RunReport, Totals, within_the_limit
from kernelcache.events.report_file import report_bytes
from kernelcache.settings.folder import Folder, can_write, choose_folder
from kernelcache.settings.settings import Settings
from kernelcache.support.files import draft_in
from kernelcache.support.imports import late
from kernelcache.support.limits import cause_of
from kernelcache.support.log import log_to_stderr, warn
from kernelcache.support.masking import masked
from kernelcache.support.units import encodable
from kernelcache.workflows.run.command import CannotStart, Finished, Observed, run_command
from kernelcache.workflows.run.secrets import Masks
from kernelcache.workflows.run.supervising.late_signals import unless_hurried

if TYPE_CHECKING:
    from kernelcache.storage.local import debts, opening
    from kernelcache.storage.remote.circuit_breaker import CircuitBreaker
    from kernelcache.workflows.explaining import miss_reasons
    from kernelcache.workflows.run import owed_uploads, prefetch
    from kernelcache.workflows.sharing import shared_runs
else:
    debts = late("kernelcache.storage.local.debts")
    opening = late("kernelcache.storage.local.opening")
    miss_reasons = late("kernelcache.workflows.explaining.miss_reasons")
    owed_uploads = late("kernelcache.workflows.run.owed_uploads")
    prefetch = late("kernelcache.workflows.run.prefetch")
    shared_runs = late("kernelcache.workflows.sharing.shared_runs")

_UNFINISHED = "its compile had not finished"
_NOT_EXPLAINED = "it has not been compared with earlier entries"


class Ran(NamedTuple):
    """How a job ended, and its report."""

    finished: Finished
    report: RunReport
    # Why the report's file was not written, or "".
    report_fault: str


def run_job(
    command: Sequence[str], settings: Settings, job: str, *, record: bool, report_path: str | None, verify: bool = False
) -> Ran:
    """Runs a command to its end. Raises CannotStart if it cannot be started.

    The report's file is also written as the job goes on, since a scheduler may kill this process together with it.
    """
    if settings.log is not None:
        log_to_stderr(settings.log)
    reporter = _Reporter(command, job, verify)
    folder = None if settings.disable else choose_folder(settings.directory)

    def write_so_far(observed: Observed | None, status: int | None = None) -> None:
        if report_path and not _is_a_stream(report_path):
            _write(report_path, reporter.report(observed, status, {}))

    breakers: list[CircuitBreaker] = []
    ahead: prefetch.Prefetch | None = None

    def start_prefetch(journal: JournalReader) -> None:
        nonlocal breakers, ahead
        if folder and (settings.remote or folder.network):
            breakers = shared_runs.breakers_for(folder, settings)
            ahead = prefetch.Prefetch(
                job, breakers[-1], settings, opening.store_in(folder), lambda: list(journal.used_ids)
            )
            ahead.start()

    if report_path:
        _check_destination(report_path)
        write_so_far(None)
    try:
        finished = run_command(
            command,
            settings.directory,
            record=record,
            variables={VERIFY_VARIABLE: "1"} if verify else None,
            on_start=start_prefetch,
            on_news=write_so_far if report_path else None,
        )
    except CannotStart as error:
        if report_path:
            _write(report_path, reporter.report(None, error.status, {}))
        raise
    observed = finished.observed
    reporter.stop_clock()
    if ahead:
        unless_hurried(ahead.stop, None)
    ledgers = [ledger.path for ledger in debts.ledgers_of(folder, settings)] if folder and breakers else []
    if folder and any(debts.count_in(path) for path in ledgers):
        # A scheduler that has just ended the job may not wait for this.
        write_so_far(observed, finished.status)
        owed_uploads.send(folder, settings, breakers)
    used_before = ahead.used_before if ahead else []
    compiled = [event for event in observed.journal.events() if event.outcome == MISS and not event.reason]
    reasons: dict[str, str] = {}
    if compiled:
        explain = partial(miss_reasons.reasons_for, compiled, observed.journal, used_before, breakers, reporter.started)
        reasons = unless_hurried(explain, reasons) if breakers else explain()
    owed = sum(debts.count_in(path) for path in {*ledgers, *observed.journal.ledgers})
    report = reporter.report(observed, finished.status, reasons)._replace(owed=owed)
    report_fault = _write(report_path, report) if report_path else ""
    if folder:
        _keep(report, folder, breakers, settings)
    if ahead:
        unless_hurried(ahead.wait, None)
    return Ran(finished, report, report_fault)


class _Reporter:
    """Makes the reports of one run."""

    def __init__(self, command: Sequence[str], job: str, verify: bool) -> None:
        self._blank = RunReport(
            os.urandom(8).hex(), encodable(job), encodable(os.uname().nodename), time.time(), 0.0, None, Totals(), 0, {}
        )
        self.started = self._blank.started
        self._verify = verify
        self._masks = Masks(command)
        self._clock_started = time.monotonic()
        self._clock_stopped: float | None = None

    def stop_clock(self) -> None:
        """Notes that the job has ended."""
        self._clock_stopped = time.monotonic()

    def report(self, observed: Observed | None, status: int | None, reasons: dict[str, str]) -> RunReport:
        """Makes a report. `reasons` are those of the misses that were compiled, by their entries' ids."""
        if observed is None:
            return self._blank._replace(status=status)
        counts, journal = observed.counts, observed.journal
        unfinished = [event._replace(reason=_UNFINISHED) for event in journal.unfinished()]
        events = [*(self._with_reason(event, reasons) for event in journal.events()), *unfinished]
        kept = tuple(event._replace(name=masked(event.name)) for event in within_the_limit(events))
        totals = Totals(
            counts.disk_hits + counts.bundle_hits + counts.remote_hits,
            counts.misses + len(unfinished),
            counts.bypassed,
            counts.compile_seconds + sum(event.seconds for event in unfinished),
            counts.saved_seconds,
            counts.retraced,
        )
        return self._blank._replace(
            seconds=(self._clock_stopped or time.monotonic()) - self._clock_started,
            status=status,
            totals=totals,
            errors=counts.errors,
            not_covered={name: self._masks.of_free_text(why, name) for name, why in observed.not_covered.items()},
            events=kept,
            events_left_out=len(events) - len(kept),
            verify=verification_of(map(self._masked, journal.comparisons.values())) if self._verify else None,
        )

    def _masked(self, comparison: Comparison) -> Comparison:
        if comparison.verdict == NOT_COMPARED:
            return comparison._replace(detail=self._masks.of_free_text(comparison.detail, comparison.name))
        return comparison._replace(detail=self._masks.of_key_parts(comparison.detail))

    def _with_reason(self, event: ReportedEvent, reasons: dict[str, str]) -> ReportedEvent:
        if event.outcome in (BYPASS, RETRACED):
            return event._replace(reason=self._masks.of_free_text(" ".join(event.reason.split()), event.name))
        if event.outcome == MISS:
            reason = event.reason or reasons.get(event.id, _NOT_EXPLAINED)
            return event._replace(reason=self._masks.of_key_parts(reason))
        return event


def _keep(report: RunReport, folder: Folder, breakers: "list[CircuitBreaker]", settings: Settings) -> None:
    """Puts a report in the folder's log and in the remotes. A job that has met a fault has warned of it already."""
    # A read-only cache is meant to stay as it is.
    with suppress(OSError):
        run_log.add(folder, report)
    if breakers and not settings.remote_read_only:
        for fault in unless_hurried(lambda: shared_runs.share(report, breakers, settings), None) or ():
            if not report.errors:
                warn(f"the run's report is not shared, as {fault}.")


def _is_a_stream(path: str) -> bool:
    """Whether it is such as a pipe or /dev/stdout, which a rename would destroy."""
    return path.startswith(("/dev/std", "/dev/fd/", "/proc/")) or (os.path.exists(path) and not os.path.isfile(path))


def _check_destination(path: str) -> None:
    """Raises before the job starts, and not after days of it."""
    if os.path.isdir(path):
        raise KernelCacheError(f"the report cannot be written to {path}: it is a folder")
    if not _is_a_stream(path) and not can_write(os.path.dirname(os.path.realpath(path))):
        raise KernelCacheError(f"the report cannot be written to {path}: its folder is read-only")
    if not _is_a_stream(path) and os.path.exists(path) and not may_be_a_report(path):
        raise KernelCacheError(f"{path} is not a report, so it is not overwritten; choose another name")


def may_be_a_report(path: str) -> bool:
    """Whether a file is empty or JSON, and not such as a script."""
    with open(path, "rb") as file:
        return path.lower().endswith(".json") or file.read(1) in (b"", b"{")


def _write(path: str, report: RunReport) -> str:
    """Writes a report's JSON, whole or not at all. Returns why it could not, or ""."""
    data = report_bytes(report, indent=1) + b"\n"
    try:
        if _is_a_stream(path):
            # Opened anew, these would have an offset of their own in a file that the shell has redirected them to.
            ours = {"/dev/stdout": 1, "/dev/stderr": 2}.get(path)
            with open(ours or path, "ab", closefd=not ours) as stream:
                stream.write(data)
            return ""
        os.makedirs(folder := os.path.dirname(path := os.path.realpath(path)), exist_ok=True)
        with draft_in(folder) as (file, draft):
            file.write(data)
            file.flush()
            os.replace(draft, path)
    except OSError as error:
        return f"the report cannot be written to {path}: {cause_of(error)}"
    return ""
