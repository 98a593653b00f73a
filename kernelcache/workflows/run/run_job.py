"""Runs a job under the cache. The job starts first, and all that goes on beside it is imported meanwhile."""

import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING

from kernelcache.settings.settings import Settings
from kernelcache.support.imports import late
from kernelcache.support.log import log_to_stderr
from kernelcache.workflows.run.command import CannotStart, Finished, keeping_status, run_command

if TYPE_CHECKING:
    from kernelcache.events import comparisons
    from kernelcache.events.journal_reader import JournalReader
    from kernelcache.events.report import RunReport
    from kernelcache.workflows.run import tracking
else:
    comparisons = late("kernelcache.events.comparisons")
    tracking = late("kernelcache.workflows.run.tracking")


def run_job(
    command: Sequence[str],
    settings: Settings,
    job: str,
    *,
    record: bool,
    report_path: str | None,
    verify: bool = False,
    judge: Callable[[Finished, "RunReport"], str] | None = None,
    meanwhile: Callable[[], object] = lambda: None,
) -> "RunReport":
    """Runs a command to its end, and returns its report. Raises CannotStart, or after its end NoReport.

    `judge` says why the run fails, or "". It is asked before the report is kept anywhere. `meanwhile` is called
    as soon as the job has started.
    """
    if settings.log is not None:
        log_to_stderr(settings.log)
    began = time.monotonic()

    @cache
    def run() -> "tracking.Run":
        age = time.monotonic() - began
        return tracking.Run(command, settings, job, report_path=report_path, verify=verify, age=age)

    def on_start(journal: "JournalReader") -> None:
        meanwhile()
        run().start(journal)

    if report_path:
        # A file that cannot be written is refused before the job starts.
        run()
    try:
        finished = run_command(
            command,
            settings.directory,
            record=record,
            variables={comparisons.VERIFY_VARIABLE: "1"} if verify else None,
            on_start=on_start,
            on_news=lambda journal: run().look(journal),
        )
    except CannotStart as error:
        run().could_not_start(error.status)
        raise
    with keeping_status(finished.status):
        # The first call may have failed.
        meanwhile()
        return run().end(finished.journal, finished.status, judge=judge and partial(judge, finished))
