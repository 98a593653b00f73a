"""runs and report."""

import os

import click

from kernelcache.cli import completion
from kernelcache.cli.formatting import output
from kernelcache.cli.formatting.run_tables import print_report, print_runs
from kernelcache.cli.options import JOB, USUAL_REMOTE, json_option, open_cache, open_remote, remote_flag, remote_option
from kernelcache.errors import KernelCacheError
from kernelcache.events import report_file, report_reader
from kernelcache.events.report import RunReport
from kernelcache.events.run_log import RunLog
from kernelcache.support.units import parse_path, tidy
from kernelcache.workflows.queries import run_with_id
from kernelcache.workflows.sharing.shared_runs import MAX_RUNS, SharedRuns

_LATEST = 20
# Runs are searched this far back first, as each of a remote's may cost a request. A folder's log is no longer.
_SEARCHED_FIRST = 200


@click.command()
@click.option("--job", type=JOB, help="Only the runs of this job.")
@click.option("-n", "--limit", type=click.IntRange(min=1), help=f"How many to list [default: {_LATEST}].")
@remote_option("List the runs of every node that uses a remote")
@json_option
def runs(job: str | None, limit: int | None, remote: str | None, as_json: bool) -> None:
    """List earlier runs, the latest first."""
    source = _open_runs(remote)
    found = source.summaries(job, (limit or _LATEST) + 1)
    latest = found[: limit or _LATEST]
    if as_json:
        output.as_json([each.to_json(with_events=False) for each in latest])
    elif latest:
        print_runs(latest)
    else:
        output.note(f"No runs{f' of {job}' if job else ''} in {source.place}. `kernelcache run -- COMMAND` adds one.")
    if limit is None and len(found) > _LATEST:
        output.line(f"These are the latest {_LATEST} runs; --limit lists more.", err=True)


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
    if which and os.path.isfile(path := parse_path(which)) and report_file.may_be_a_report(path):
        found = _in_file(path)
    else:
        source = _open_runs(USUAL_REMOTE if remote else None)
        summary = _find(which, source, "runs --remote" if remote else "runs")
        if (whole := source.whole(summary)) is None:
            raise KernelCacheError(f"the report of run {summary.id[:8]} is damaged, or has just been removed")
        found = whole
    if as_json:
        output.as_json(found.to_json())
    else:
        print_report(found)


def _open_runs(remote: str | None) -> RunLog | SharedRuns:
    if remote is None:
        return RunLog(open_cache().store.folder)
    shared = open_remote(remote)
    shared.check_exists()
    return SharedRuns(shared.client)


def _in_file(path: str) -> RunReport:
    try:
        with open(path, "rb") as file:
            return report_reader.read_report(file.read(report_file.MAX_BYTES + 1))
    except ValueError as error:
        raise KernelCacheError(f"{path} is not a run's report: {error}") from None


def _find(which: str | None, source: RunLog | SharedRuns, listing: str) -> RunReport:
    """Returns the summary of the latest run, of a job's latest, or of the one with an id."""
    if latest := source.summaries(which, 1 if which else _LATEST):
        return latest[0]
    if which is None:
        raise KernelCacheError(f"there are no runs in {source.place}; `kernelcache run -- COMMAND` adds one")
    for limit in (_SEARCHED_FIRST, MAX_RUNS):
        if which and (found := run_with_id(which, source.summaries(None, limit))):
            return found
    raise KernelCacheError(f"no run in {source.place} has the id or job {which!r}; `kernelcache {listing}` lists them")
