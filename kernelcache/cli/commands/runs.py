"""runs and report."""

import os
from typing import Any

import click

from kernelcache.cli import completion
from kernelcache.cli.formatting import output
from kernelcache.cli.formatting.run_tables import print_latest, print_report, print_runs
from kernelcache.cli.options import (
    AGE,
    JOB,
    TEXT,
    USUAL_REMOTE,
    json_option,
    open_cache,
    open_remote,
    remote_flag,
    remote_option,
)
from kernelcache.errors import KernelCacheError
from kernelcache.events import report_file, report_reader
from kernelcache.events.report import RunReport
from kernelcache.events.run_log import RunLog
from kernelcache.support.units import parse_path, tidy
from kernelcache.workflows.launches import (
    Launch,
    RunFilter,
    labels_wanted,
    latest_of_each_job,
    launches_of,
    launches_with,
)
from kernelcache.workflows.sharing.finding_runs import SEARCHED_FIRST, run_called
from kernelcache.workflows.sharing.shared_runs import MAX_RUNS, SharedRuns

_LATEST = 20


@click.command()
@click.option("--job", "jobs", type=JOB, multiple=True, metavar="PATTERN", help="A job's name, a part of it, or dd*.")
@click.option("--label", "labels", multiple=True, metavar="KEY=VALUE", help="Runs with this label; * is a wildcard.")
@click.option("--user", "users", type=TEXT, multiple=True, help="The runs of this user.")
@click.option("--host", "hosts", type=TEXT, multiple=True, help="The runs on this host; * is a wildcard.")
@click.option("--since", "within", type=AGE, help="Runs that were going within this time, such as 7d.")
@click.option("--cold", "only_cold", is_flag=True, help="Only the runs that had a miss.")
@click.option("--nodes", "by_node", is_flag=True, help="A line for each node, not one for all the nodes of a job.")
@click.option("--latest", is_flag=True, help="Only each job's last run on each GPU, with its libraries' versions.")
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(min=1),
    help=f"How many to list [default: {_LATEST}, or all with --since or --latest].",
)
@remote_option("List the runs of every node that uses a remote")
@json_option
def runs(by_node: bool, latest: bool, limit: int | None, remote: str | None, as_json: bool, **fields: Any) -> None:
    """List runs, the latest first, and why each cold one was cold."""
    for name in ("user", "host"):
        if "" in fields[f"{name}s"]:
            raise click.BadParameter("it is empty", param_hint=f"--{name}")
    wanted = RunFilter(**fields)._replace(labels=labels_wanted(fields["labels"]))
    count = limit or (MAX_RUNS if latest or wanted.within is not None else _LATEST)
    source = _open_runs(remote)
    known = _enough_runs(source, wanted, MAX_RUNS if latest else count)
    found = latest_of_each_job(wanted.select(known)) if latest else wanted.select(known)
    launches = [Launch([run]) for run in found] if as_json or latest else launches_with(found, launches_of(known))
    if by_node and not as_json:
        picked = {run.id for run in found}
        launches = [Launch([run]) for launch in launches for run in launch.runs if run.id in picked]
    if as_json:
        output.as_json([run.to_json(with_events=False) for run in found[:count]])
    elif launches:
        (print_latest if latest else print_runs)(launches[:count])
    elif wanted != RunFilter():
        output.note(f"No run in {source.place} matches.")
    else:
        output.note(f"No runs in {source.place}. `kernelcache run -- COMMAND` adds one.")
    if limit is None and len(launches) > count:
        output.line(f"These are the latest {count}; --limit lists more.", err=True)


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


def _enough_runs(source: RunLog | SharedRuns, wanted: RunFilter, count: int) -> list[RunReport]:
    """Reads the runs among which the latest `count` matches are, with the other nodes of their jobs."""
    if len(wanted.jobs) == 1 and (its_runs := source.summaries(wanted.jobs[0])):
        return its_runs
    if wanted == RunFilter() and count < SEARCHED_FIRST:
        latest = source.summaries(None, SEARCHED_FIRST)
        if len(launches := launches_of(latest)) > count:
            if not any(run.launch for run in latest):
                return latest
            # Some of their nodes may have reported long before the others.
            return source.summaries(since=min(each.started for each in launches[: count + 1]))
    # Whether a text is a job's very name must not depend on --since.
    return source.summaries(since=None if wanted.jobs[1:] else wanted.since)


def _in_file(path: str) -> RunReport:
    try:
        with open(path, "rb") as file:
            return report_reader.read_report(file.read(report_file.MAX_BYTES + 1))
    except ValueError as error:
        raise KernelCacheError(f"{path} is not a run's report: {error}") from None


def _find(which: str | None, source: RunLog | SharedRuns, listing: str) -> RunReport:
    """Returns the summary of the latest run, of a job's latest, or of the one with an id."""
    if which is None:
        if latest := source.summaries(None, _LATEST):
            return latest[0]
        raise KernelCacheError(f"there are no runs in {source.place}; `kernelcache run -- COMMAND` adds one")
    if found := run_called(which, source):
        return found
    raise KernelCacheError(f"no run in {source.place} has the id or job {which!r}; `kernelcache {listing}` lists them")
