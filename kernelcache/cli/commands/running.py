"""What `run` does once its options are parsed. It imports little, and not click, since the job waits for that."""

import gc
import os
import resource
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from kernelcache.errors import ArgumentError, KernelCacheError
from kernelcache.integrations.startup.sitecustomize import RUN_VARIABLE
from kernelcache.settings.labels import parse_job
from kernelcache.settings.settings import Settings, all_notices, read_settings
from kernelcache.support import interrupts
from kernelcache.support.imports import late
from kernelcache.support.log import printable
from kernelcache.support.program import is_our_command
from kernelcache.support.units import counted
from kernelcache.workflows.run.command import CannotStart, Finished, NoReport
from kernelcache.workflows.run.job_names import job_name
from kernelcache.workflows.run.run_job import run_job
from kernelcache.workflows.run.supervising import late_signals

if TYPE_CHECKING:
    from kernelcache.cli.formatting import run_summary
    from kernelcache.events.journal_reader import JournalReader
    from kernelcache.events.report import RunReport
    from kernelcache.workflows.run import saving_recordings
else:
    run_summary = late("kernelcache.cli.formatting.run_summary")
    saving_recordings = late("kernelcache.workflows.run.saving_recordings")


def run_if_sound(command: Sequence[str], job: str | None = None) -> None:
    """Runs a job with no option but --job, and ends the process. It returns if anything is bad, for click to say so."""
    try:
        job = None if job is None else parse_job(job)
    except ArgumentError:
        return
    if (settings := read_settings()).problems:
        return
    if RUN_VARIABLE not in os.environ:
        _say([printable(notice) for notice in all_notices(settings)])
    try:
        run_and_end(command, settings, job)
    except (KernelCacheError, OSError) as error:
        sys.exit(printable(f"Error: {error}"))


def run_and_end(
    command: Sequence[str],
    settings: Settings,
    job: str | None = None,
    report_path: str | None = None,
    record: str | None = None,
    *,
    require_warm: bool = False,
    verify: bool = False,
) -> NoReturn:
    """Runs a job, says what it compiled, and ends the process as the job ended."""
    if is_our_command():
        late_signals.hold_back()
    job = job or settings.job or job_name(command)
    judge = _Judge(settings, record, require_warm) if record or require_warm or verify else None
    try:
        report = run_job(
            command,
            settings,
            job,
            record=bool(record),
            report_path=report_path,
            verify=verify,
            judge=judge,
            # This imports it. By the end of a long job, kernelcache may have been upgraded or removed.
            meanwhile=lambda: run_summary.total_line,
        )
    except CannotStart as error:
        _say([printable(str(error))])
        sys.exit(error.status)
    except NoReport as error:
        _say([printable(str(error))])
        _end(error.status or int(bool(judge or report_path)))
    lines = [*run_summary.summary_lines(report, in_full=require_warm), *filter(None, [report.failure])]
    total = run_summary.total_line(report) + (f", {judge.recorded}" if judge and judge.recorded else "")
    _tell(report, [*map(printable, lines), printable(total)])
    _end(report.status or int(bool(report.failure)))


class _Judge:
    """Holds a run to what its options ask for, and saves its recording."""

    def __init__(self, settings: Settings, record: str | None, require_warm: bool) -> None:
        self._settings, self._record, self._require_warm = settings, record, require_warm
        # What became of the recording, for the end of the last line.
        self.recorded = ""

    def __call__(self, finished: Finished, report: "RunReport") -> str:
        """Returns why the run fails, or ""."""
        failures = [_why_not_warm(report, finished.journal) if self._require_warm else ""]
        if differences := report.verify.different if report.verify else 0:
            failures.append(f"--verify fails: {counted(differences, 'entry')} would have hit, and a new build differs")
        if finished.recording_fault:
            self.recorded = f"but {finished.recording_fault}"
            failures.append("--record fails, as the recording is not whole")
        elif self._record and differences:
            self.recorded = "but nothing was recorded, as entries differ"
        elif self._record:
            try:
                self.recorded = saving_recordings.save(
                    self._record, finished.records, self._settings.signing_key, complete=finished.status == 0
                )
            except (KernelCacheError, OSError) as error:
                failures.append(f"--record fails: {error}")
        return "; ".join(filter(None, failures))


def _why_not_warm(report: "RunReport", journal: "JournalReader") -> str:
    totals = report.totals
    if journal.failed_adapters:
        return f"--require-warm fails, as the adapter for {', '.join(journal.failed_adapters)} failed"
    if totals.misses or totals.bypassed:
        return f"--require-warm fails: {counted(totals.misses, 'miss')}, {totals.bypassed:,} bypassed"
    if journal.may_lack_lines:
        return "--require-warm fails, as a miss may not have been noted"
    return "--require-warm fails, as the job asked the cache for nothing" if totals.is_empty else ""


def _tell(report: "RunReport", lines: list[str]) -> None:
    _say(lines)
    # An outer run sums this one up too.
    if (path := os.environ.get("GITHUB_STEP_SUMMARY")) and RUN_VARIABLE not in os.environ:
        with suppress(OSError), open(path, "a", encoding="utf-8") as file:
            file.write(run_summary.step_summary(report, lines))


def _say(lines: list[str]) -> None:
    # No line starts with a kernel's name, which a CI system could take for a command of its own.
    text = "".join(f"kernelcache: {line}\n".replace("##[", "## [") for line in lines)
    if sys.stderr:
        with suppress(OSError):
            print(text, end="", file=sys.stderr, flush=True)


def _end(status: int) -> NoReturn:
    if status < 0:
        # Ends the same way, without a core file of its own over the command's.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        interrupts.die_of(-status)
    if late_signals.is_hurried():
        # An orderly exit would wait for the steps that were given up.
        os._exit(status)
    # The end of the process then need not go through all that the imports have made.
    gc.freeze()
    sys.exit(status)
