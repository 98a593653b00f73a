"""Run: all that goes on beside a job. It prefetches, sends what is owed, and keeps and shares the report."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from kernelcache.events import report_file
from kernelcache.events.journal_reader import JournalReader
from kernelcache.events.report import RUNNING, RunReport, Totals
from kernelcache.events.run_log import RunLog
from kernelcache.settings.folder import Folder, choose_folder
from kernelcache.settings.settings import Settings
from kernelcache.support.imports import late
from kernelcache.support.log import warn
from kernelcache.support.units import encodable
from kernelcache.workflows.run.reporting import Reporter
from kernelcache.workflows.run.supervising.late_signals import unless_hurried

if TYPE_CHECKING:
    from kernelcache.storage.local import debts, opening
    from kernelcache.storage.remote.circuit_breaker import CircuitBreaker
    from kernelcache.workflows.run import owed_uploads, prefetch
    from kernelcache.workflows.sharing import shared_runs
else:
    debts = late("kernelcache.storage.local.debts")
    opening = late("kernelcache.storage.local.opening")
    owed_uploads = late("kernelcache.workflows.run.owed_uploads")
    prefetch = late("kernelcache.workflows.run.prefetch")
    shared_runs = late("kernelcache.workflows.sharing.shared_runs")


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
    ) -> None:
        """Raises KernelCacheError if the report cannot go to `report_path`."""
        self._settings, self._job, self._report_path = settings, job, report_path
        self._folder = None if settings.disable else choose_folder(settings.directory)
        blank = RunReport(
            os.urandom(8).hex(), encodable(job), encodable(os.uname().nodename), time.time(), 0.0, None, Totals(), 0, {}
        )
        self._reporter = Reporter(blank, command, self._folder, verify=verify)
        self._breakers: list[CircuitBreaker] = []
        self._ahead: prefetch.Prefetch | None = None
        # Why the report's file was not written, or "".
        self.report_fault = ""
        if report_path:
            report_file.check_destination(report_path)
            self._write_so_far(None)

    def start(self, journal: JournalReader) -> None:
        """Begins to prefetch, once the job has started."""
        folder, settings = self._folder, self._settings
        if folder and (settings.remote or folder.network):
            self._breakers = shared_runs.breakers_for(folder, settings)
            self._ahead = prefetch.Prefetch(
                self._job, self._breakers[-1], settings, opening.store_in(folder), lambda: list(journal.used_ids)
            )
            self._ahead.start()

    def look(self, journal: JournalReader) -> None:
        """Keeps the report current, since a scheduler may kill this process together with the job."""
        self._write_so_far(journal)

    def could_not_start(self, status: int) -> None:
        """Ends a run whose command was not started."""
        if self._report_path:
            report_file.write(self._report_path, self._reporter.report(None, status))

    def end(self, journal: JournalReader, status: int | None) -> RunReport:
        """Does what follows the job, and returns its report. `status` is None if it is not known."""
        folder, settings, breakers, ahead = self._folder, self._settings, self._breakers, self._ahead
        self._reporter.stop_clock()
        if ahead:
            unless_hurried(ahead.stop, None)
        ledgers = [ledger.path for ledger in debts.ledgers_of(folder, settings)] if folder and breakers else []
        if folder and any(debts.count_in(path) for path in ledgers):
            # A scheduler that has just ended the job may not wait for this.
            self._write_so_far(journal, status)
            owed_uploads.send(folder, settings, breakers)
        explain = partial(self._reporter.explain, journal, breakers, ahead)
        unless_hurried(explain, None) if breakers else explain()
        owed = sum(debts.count_in(path) for path in {*ledgers, *journal.ledgers})
        report = self._reporter.report(journal, status)._replace(owed=owed)
        self.report_fault = report_file.write(self._report_path, report) if self._report_path else ""
        if folder:
            _keep(report, folder, breakers, settings)
        if ahead:
            unless_hurried(ahead.wait, None)
        return report

    def _write_so_far(self, journal: JournalReader | None, status: int | None = None) -> None:
        if self._report_path and not report_file.is_a_stream(self._report_path):
            report = self._reporter.report(journal, status)
            report_file.write(self._report_path, report._replace(state=RUNNING) if status is None else report)


def _keep(report: RunReport, folder: Folder, breakers: "list[CircuitBreaker]", settings: Settings) -> None:
    """Puts a report in the folder's log and in the remotes. A job that has met a fault has warned of it already."""
    # A read-only cache is meant to stay as it is.
    with suppress(OSError):
        RunLog(folder).add(report)
    if breakers and not settings.remote_read_only:
        for fault in unless_hurried(lambda: shared_runs.share(report, breakers, settings), None) or ():
            if not report.errors:
                warn(f"the run's report is not shared, as {fault}.")
