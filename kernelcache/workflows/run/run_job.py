"""Runs a job under the cache."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from kernelcache.events.comparisons import VERIFY_VARIABLE
from kernelcache.events.report import RunReport
from kernelcache.settings.settings import Settings
from kernelcache.support.log import log_to_stderr
from kernelcache.workflows.run.command import CannotStart, Finished, run_command
from kernelcache.workflows.run.tracking import Run


class Ran(NamedTuple):
    """How a job ended, and its report."""

    finished: Finished
    report: RunReport


def run_job(
    command: Sequence[str],
    settings: Settings,
    job: str,
    *,
    record: bool,
    report_path: str | None,
    verify: bool = False,
    judge: Callable[[Finished, RunReport], str] | None = None,
) -> Ran:
    """Runs a command to its end. Raises CannotStart if it cannot be started.

    `judge` says why the run fails, or "". It is asked before the report is kept anywhere.
    """
    if settings.log is not None:
        log_to_stderr(settings.log)
    run = Run(command, settings, job, report_path=report_path, verify=verify)
    try:
        finished = run_command(
            command,
            settings.directory,
            record=record,
            variables={VERIFY_VARIABLE: "1"} if verify else None,
            on_start=run.start,
            on_news=run.look,
        )
    except CannotStart as error:
        run.could_not_start(error.status)
        raise
    return Ran(finished, run.end(finished.journal, finished.status, judge=judge and partial(judge, finished)))
