"""Run: all that goes on beside a job. It prefetches, sends what is owed, and keeps and shares the report."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from kernelcache.events import report_file
from kernelcache.events.journal_reader import JournalReader
from kernelcache.events.report import ENDED, RUNNING, RunReport, Totals
from kernelcache.events.run_log import RunLog
from kernelcache.settings.folder import Folder, choose_folder
from kernelcache.settings.settings import Settings
from kernelcache.support.imports import late
from kernelcache.support.locks import Lock
from kernelcache.support.log import warn
from kernelcache.support.threads import in_background
from kernelcache.support.units import encodable
from kernelcache.support.user import user_name
from kernelcache.workflows.run.reporting import Reporter
from kernelcache.workflows.run.schedulers import launch_of
from kernelcache.workflows.run.supervising.late_signals import unless_hurried

if TYPE_CHECKING:
    from kernelcache.storage import revocation_watch
    from kernelcache.storage.local import debts, opening
    from kernelcache.storage.remote import revocation_log
    from kernelcache.storage.remote.circuit_breaker import CircuitBreaker
    from kernelcache.workflows.run import heartbeat, owed_reports, owed_uploads, prefetch
    from kernelcache.workflows.sharing import shared_runs
else:
    debts = late("kernelcache.storage.local.debts")
    opening = late("kernelcache.storage.local.opening")
    revocation_log = late("kernelcache.storage.remote.revocation_log")
    revocation_watch = late("kernelcache.storage.revocation_watch")
    heartbeat = late("kernelcache.workflows.run.heartbeat")
    owed_reports = late("kernelcache.workflows.run.owed_reports")
    owed_uploads = late("kernelcache.workflows.run.owed_uploads")
    prefetch = late("kernelcache.workflows.run.prefetch")
    shared_runs = late("kernelcache.workflows.sharing.shared_runs")

# As in a shell.
_NOT_FOUND = 127


class Run:
    """One run of a job on this node. Call `start`, then `look` every few seconds, and last `end`."""

    def __init__(
        self,
        command: Sequence[str],
        settings: Settings,
        job: str,
        *,
        report_path: str | None = None,
        verify: bool = False,
        age: float = 0.0,
    ) -> None:
        """`age` is the job's, in seconds. Raises KernelCacheError if the report cannot go to `report_path`."""
        self._settings, self._job, self._report_path = settings, job, report_path
        self._folder = None if settings.disable else choose_folder(settings.directory)
        self._log = self._folder and RunLog(self._folder)
        host, started = encodable(os.uname().nodename), time.time() - age
        blank = RunReport(os.urandom(8).hex(), encodable(job), host, started, age, None, Totals(), 0, {})
        blank = blank._replace(user=user_name(), labels=settings.labels, launch=encodable(launch_of(os.environ)))
        self._reporter = Reporter(blank, command, self._folder, verify=verify)
        self._breakers: list[CircuitBreaker] = []
        self._shared: list[shared_runs.SharedRun] = []
        self._owed: list[owed_reports.OwedReports] = []
        self._ahead: prefetch.Prefetch | None = None
        self._heartbeat: heartbeat.Heartbeat | None = None
        self._explaining = Lock()
        self._has_ended = False
        if report_path:
            report_file.check_destination(report_path)
            self._write_so_far(lambda: self._so_far(None))

    def start(self, journal: JournalReader) -> None:
        """Begins to prefetch, and to report that the job runs, once it has started. It waits for no remote."""
        if not (self._folder and self._log):
            return
        self._find_remotes(self._folder)
        remotes = [each.beat for each in self._shared]
        self._heartbeat = heartbeat.Heartbeat(journal, self._so_far, self._explain_so_far, self._log, remotes)
        self._heartbeat.start()
        if self._breakers:
            sources = [*map(revocation_log.ForRun, self._breakers)]
            watch = revocation_watch.RevocationWatch(self._folder, self._settings, lambda: sources)
            in_background(partial(watch.ask_for, journal.folder), "remote")
            store = opening.store_in(self._folder)
            self._ahead = prefetch.Prefetch(
                self._job, self._breakers[-1], self._settings, store, lambda: list(journal.used_ids)
            )
            self._ahead.start()
        for owed in self._owed:
            owed.start_sending()

    def look(self, journal: JournalReader) -> None:
        """Keeps the report's file current, since a scheduler may kill this process together with the job."""
        if self._ahead and journal.is_job_exiting:
            self._ahead.report_ahead()
        self._write_so_far(lambda: self._so_far(journal))

    def could_not_start(self, status: int) -> None:
        """Ends a run whose command was not started."""
        if self._folder:
            self._find_remotes(self._folder)
        cause = "was not found" if status == _NOT_FOUND else "cannot be run"
        self._keep(self._reporter.report(None, status)._replace(failure=f"it could not start, as its program {cause}"))

    def end(
        self,
        journal: JournalReader,
        status: int | None,
        *,
        state: str = ENDED,
        judge: Callable[[RunReport], str] | None = None,
    ) -> RunReport:
        """Does what follows the job, and returns its report. `status` is None if it is not known.

        `state` is `lost` for a job that is known to have been killed. `judge` says why the run fails, or "".
        """
        folder, settings, breakers, ahead = self._folder, self._settings, self._breakers, self._ahead
        self._reporter.stop_clock()
        self._has_ended = True
        if ahead:
            unless_hurried(ahead.stop, None)
        failure = judge(self._reporter.report(journal, status)) if judge else ""

        def final() -> RunReport:
            return self._reporter.report(journal, status)._replace(state=state, failure=failure)

        ledgers = [ledger.path for ledger in debts.ledgers_of(folder, settings)] if folder and breakers else []
        if folder and any(debts.count_in(path) for path in ledgers):
            # A scheduler that has just ended the job may not wait for this.
            self._write_so_far(final)
            owed_uploads.send(folder, settings, breakers)
        explain = partial(self._explain, journal)
        # With no final report, a remote would take the run for lost.
        unless_hurried(explain, None, share=0.5) if breakers else explain()
        if self._heartbeat:
            self._heartbeat.stop()
        report = self._keep(final()._replace(owed=sum(debts.count_in(path) for path in {*ledgers, *journal.ledgers})))
        if ahead:
            unless_hurried(ahead.wait, None)
        return report

    def _find_remotes(self, folder: Folder) -> None:
        if self._settings.remote or folder.network:
            self._breakers = shared_runs.breakers_for(folder, self._settings)
            if not self._settings.remote_read_only:
                self._shared = [*map(shared_runs.SharedRun, self._breakers)]
                self._owed = [owed_reports.OwedReports(folder, each, self._settings) for each in self._breakers]

    def _so_far(self, journal: JournalReader | None) -> RunReport:
        return self._reporter.report(journal, None)._replace(state=RUNNING)

    def _explain(self, journal: JournalReader) -> None:
        with self._explaining:
            self._reporter.explain(journal, self._breakers, self._ahead)

    def _explain_so_far(self, journal: JournalReader) -> None:
        with self._explaining:
            # The causes that are found at the end are the last word.
            if not self._has_ended:
                self._explain(journal)

    def _write_so_far(self, report: Callable[[], RunReport]) -> None:
        if self._report_path and not report_file.is_a_stream(self._report_path):
            report_file.write(self._report_path, report())

    def _keep(self, report: RunReport) -> RunReport:
        """Puts the final report in its file, the folder's log and the remotes. A file that is not written fails it."""
        if self._report_path and (fault := report_file.write(self._report_path, report)):
            report = report._replace(failure="; ".join(filter(None, (report.failure, fault))))
        if self._log:
            # A read-only cache is meant to stay as it is.
            with suppress(OSError):
                self._log.add(report)
                # Beforehand, as this process may be killed while it waits for a remote.
                for owed in self._owed:
                    owed.note(report.id)
        if self._shared:
            faults = unless_hurried(lambda: shared_runs.finish(self._shared, report, self._settings), None)
            for shared, owed in zip(self._shared, self._owed):
                if shared.is_delivered:
                    owed.settle(report.id)
            # A job that has met a fault has warned of it already.
            for fault in faults if faults and not report.errors else ():
                warn(f"the run's report is not shared, as {fault}.")
        return report
