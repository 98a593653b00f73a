"""run."""

import os
import resource
import signal
import sys
from contextlib import suppress
from typing import NoReturn

import click

from kernelcache.cli.options import FILE, JOB, open_cache
from kernelcache.cli.run_summary import step_summary, summary_lines, total_line
from kernelcache.entries.entry import MEMO
from kernelcache.entries.record import Record
from kernelcache.entries.signing import Keys
from kernelcache.errors import BundleError, RefusedRecord
from kernelcache.events.counters import RUN_VARIABLE
from kernelcache.events.report import RunReport
from kernelcache.storage.bundle import Bundle, check_destination, write_bundle
from kernelcache.support.log import printable
from kernelcache.support.units import counted
from kernelcache.workflows.command import CannotStart
from kernelcache.workflows.job_names import job_name
from kernelcache.workflows.run_job import run_job


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--report", "report_path", type=FILE, help="Write the run's report to this file, as JSON.")
@click.option("--job", type=JOB, help="The job's name in reports [default: the base name of its script].")
@click.option(
    "--require-warm", is_flag=True, help="Exit with 1 if anything missed or was bypassed, or nothing was asked."
)
@click.option("--record", type=FILE, help="Write every kernel that it used to this bundle, for prewarm --from.")
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
def run(
    report_path: str | None, job: str | None, require_warm: bool, record: str | None, command: tuple[str, ...]
) -> None:
    """Run a job with its kernels cached, and say what it compiled and why.

    The adapters are on in the command and in every Python that it starts.
    """
    if record:
        check_destination(record)
    if record and record == report_path:
        raise click.UsageError("--record and --report name the same file")
    settings = open_cache().settings
    try:
        finished, report, report_fault = run_job(
            command, settings, job or job_name(command), record=bool(record), report_path=report_path
        )
    except CannotStart as error:
        click.echo(printable(f"kernelcache: {error}"), err=True)
        sys.exit(error.status)
    lines, total = summary_lines(report, in_full=require_warm), total_line(report)
    failures = [report_fault, _why_not_warm(report) if require_warm else ""]
    lines += filter(None, failures)
    if finished.recording_fault:
        total += f", but {finished.recording_fault}"
    elif record:
        total += f", {_save(record, finished.records, settings.signing_key, complete=finished.status == 0)}"
    _tell(report, [*map(printable, lines), printable(total)])
    _end(finished.status or int(any(failures) or bool(finished.recording_fault)))


def _why_not_warm(report: RunReport) -> str:
    totals = report.totals
    if totals.misses or totals.bypassed:
        return f"--require-warm fails: {counted(totals.misses, 'miss')}, {totals.bypassed:,} bypassed"
    return "" if totals.hits else "--require-warm fails, as the job asked the cache for nothing"


def _tell(report: RunReport, lines: list[str]) -> None:
    with suppress(OSError):
        # No line starts with a kernel's name, which a CI system could take for a command of its own.
        click.echo("\n".join(f"kernelcache: {line}".replace("##[", "## [") for line in lines), err=True)
    # An outer run sums this one up too.
    if (path := os.environ.get("GITHUB_STEP_SUMMARY")) and RUN_VARIABLE not in os.environ:
        with suppress(OSError), open(path, "a", encoding="utf-8") as file:
            file.write(step_summary(report, lines))


def _end(status: int) -> NoReturn:
    if status < 0:
        # Ends the same way, without a core file of its own over the command's.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)


def _save(path: str, records: list[Record], signing_key: Keys | None, *, complete: bool) -> str:
    """Writes a recording. It takes a GPU to make again, so a run that fails or uses no kernel takes nothing from it."""
    if all(each.entry.role == MEMO for each in records):
        return "nothing recorded"
    by_id = {each.entry.id: each for each in records}
    if not complete:
        try:
            by_id = {each.entry.id: each for each in Bundle(path, signing_key).records()} | by_id
        except BundleError as error:
            if isinstance(error.__cause__, RefusedRecord):
                return printable(f"nothing recorded, as the run failed and {error}")
    count = write_bundle(path, [by_id[entry_id] for entry_id in sorted(by_id)], signing_key)
    return f"{counted(count, 'entry')} recorded" + ("" if complete else " (the run failed, so some may be missing)")
