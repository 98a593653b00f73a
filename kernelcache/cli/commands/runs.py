"""runs and report."""

import os
import time

import click

from kernelcache.cli import completion
from kernelcache.cli.formatting import output
from kernelcache.cli.formatting.fitting import Column, fitted
from kernelcache.cli.formatting.run_summary import summary_lines, total_line
from kernelcache.cli.options import JOB, json_option, open_cache, open_remote, remote_flag, remote_option
from kernelcache.errors import KernelCacheError
from kernelcache.events import report_file, run_log
from kernelcache.events.outcomes import OUTCOMES
from kernelcache.events.report import RunReport
from kernelcache.support.units import format_age, format_seconds, parse_path, tidy
from kernelcache.workflows.run.run_job import may_be_a_report
from kernelcache.workflows.sharing import shared_runs

_LATEST = 20
# A remote's runs are searched this far back first, as each may cost a request.
_SEARCHED_FIRST = 100


@click.command()
@click.option("--job", type=JOB, help="Only the runs of this job.")
@click.option("-n", "--limit", type=click.IntRange(min=1), help=f"How many to list [default: {_LATEST}].")
@remote_option("List the runs of every node that uses a remote")
@json_option
def runs(job: str | None, limit: int | None, remote: str | None, as_json: bool) -> None:
    """List earlier runs, the latest first."""
    if remote is None:
        folder = open_cache().store.folder
        place, found = folder.path, [each for each in run_log.summaries(folder) if job in (None, each.job)]
    else:
        shared = open_remote(remote)
        shared.check_exists()
        place, found = shared.place, shared_runs.summaries(shared.client, job, (limit or _LATEST) + 1)
    latest = found[: limit or _LATEST]
    if as_json:
        output.as_json([each.to_json(with_events=False) for each in latest])
    elif latest:
        _print_runs(latest)
    else:
        output.note(f"No runs{f' of {job}' if job else ''} in {place}. `kernelcache run -- COMMAND` adds one.")
    if limit is None and len(found) > _LATEST:
        output.line(f"These are the latest {_LATEST} runs; --limit lists more.", err=True)


def _print_runs(found: list[RunReport]) -> None:
    now = time.time()
    columns = [
        Column("RUN", [each.id[:8] for each in found]),
        Column("JOB", [each.job for each in found], shrinks_to=14, keeps_end=True),
        Column("HOST", [each.host for each in found], shrinks_to=10, keeps_end=True),
        Column("STARTED", [format_age(now - each.started) for each in found]),
        Column("TOOK", [format_seconds(each.seconds) for each in found], is_number=True, worth=2),
        Column("STATUS", [each.ending for each in found]),
        Column("HITS", [f"{each.totals.hits:,}" for each in found], is_number=True),
        Column("MISSES", [f"{each.totals.misses:,}" for each in found], is_number=True),
        Column("BYPASSED", [f"{each.totals.bypassed:,}" for each in found], is_number=True, worth=3),
        Column("COMPILING", [format_seconds(each.totals.compile_seconds) for each in found], is_number=True, worth=1),
    ]
    if any(each.totals.retraced for each in found):
        columns.insert(-1, Column("RETRACED", [f"{each.totals.retraced:,}" for each in found], is_number=True, worth=3))
    output.headed_lines(fitted(columns, output.width()))


@click.command()
@click.argument("which", metavar="[RUN]", required=False, shell_complete=completion.run_ids)
@remote_flag("Look among the runs in KERNELCACHE_REMOTE.")
@json_option
def report(which: str | None, remote: bool, as_json: bool) -> None:
    """Show what became of each kernel in one run.

    RUN is the start of a run's id, a job's name for its latest run, or a file that `run --report` wrote. With no
    argument, it is the latest run.
    """
    which = which and tidy(which)
    if which and os.path.isfile(path := parse_path(which)) and may_be_a_report(path):
        found = _in_file(path)
    else:
        found = _in_remote(which) if remote else _in_folder(which)
    if as_json:
        output.as_json(found.to_json())
    else:
        _print_report(found)


def _in_file(path: str) -> RunReport:
    try:
        with open(path, "rb") as file:
            return report_file.read_report(file.read(report_file.MAX_BYTES + 1))
    except ValueError as error:
        raise KernelCacheError(f"{path} is not a run's report: {error}") from None


def _in_folder(which: str | None) -> RunReport:
    folder = open_cache().store.folder
    if (summary := _pick(which, run_log.summaries(folder))) is None:
        raise _no_such_run(which, folder.path, "")
    return _or_gone(run_log.whole(folder, summary.id), summary)


def _in_remote(which: str | None) -> RunReport:
    shared = open_remote()
    shared.check_exists()
    searches = [(which, 1), (None, _SEARCHED_FIRST), (None, shared_runs.MAX_RUNS)] if which else [(None, _LATEST)]
    for job, limit in searches:
        if summary := _pick(which, shared_runs.summaries(shared.client, job, limit)):
            return _or_gone(shared_runs.whole(shared.client, summary), summary)
    raise _no_such_run(which, shared.place, " --remote")


def _pick(which: str | None, summaries: list[RunReport]) -> RunReport | None:
    if of_job := [each for each in summaries if which in (None, each.job)]:
        return of_job[0]
    with_id = [each for each in summaries if which and each.id.startswith(which.lower())]
    if len(with_id) > 1:
        raise click.UsageError(f"the id {which} is ambiguous: {len(with_id)} runs have it")
    return with_id[0] if with_id else None


def _no_such_run(which: str | None, place: str, option: str) -> KernelCacheError:
    if which is None:
        return KernelCacheError(f"there are no runs in {place}; `kernelcache run -- COMMAND` adds one")
    return KernelCacheError(f"no run in {place} has the id or job {which!r}; `kernelcache runs{option}` lists them")


def _or_gone(found: RunReport | None, summary: RunReport) -> RunReport:
    if found is None:
        raise KernelCacheError(f"the report of run {summary.id[:8]} is damaged, or has just been removed")
    return found


def _print_report(found: RunReport) -> None:
    started = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(found.started))
    facts = {"run": found.id, "job": found.job, "host": found.host, "started": started}
    output.table(None, (facts | {"took": format_seconds(found.seconds), "status": found.ending}).items())
    if events := sorted(found.events, key=lambda each: (OUTCOMES.index(each.outcome), -each.seconds)):
        columns = [
            Column("OUTCOME", [each.outcome + (f" x{each.times:,}" if each.times > 1 else "") for each in events]),
            Column("ID", [each.id[:8] or "-" for each in events], worth=3),
            Column("NAME", [each.title for each in events], shrinks_to=20, keeps_end=True),
            Column("ORIGIN", [each.origin or "-" for each in events], shrinks_to=10),
            Column("TARGET", [each.target or "-" for each in events], worth=1),
            Column("TIER", [each.tier or "-" for each in events]),
            Column("RANK", ["-" if each.rank is None else str(each.rank) for each in events], is_number=True),
            Column("COMPILE", [format_seconds(each.seconds) for each in events], is_number=True, worth=2),
        ]
        output.line()
        output.headed_lines(fitted(columns, output.width()))
    output.line()
    for line in (*summary_lines(found, in_full=True), total_line(found)):
        output.line(line)
