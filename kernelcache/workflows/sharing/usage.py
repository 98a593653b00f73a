"""Which entries a job or a run has used, from the lists and reports of a remote or a store, and from a node's log."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kernelcache.entries.key import ID
from kernelcache.errors import KernelCacheError
from kernelcache.events.report import ENDED, RunReport
from kernelcache.events.run_log import RunLog
from kernelcache.storage.remote import job_lists
from kernelcache.storage.remote.backend import REQUESTS_AT_ONCE, Remote
from kernelcache.support.threads import side_by_side
from kernelcache.support.units import counted
from kernelcache.workflows.launches import launches_of, launches_with
from kernelcache.workflows.sharing.finding_runs import run_called
from kernelcache.workflows.sharing.shared_runs import SharedRuns


class JobUsage(NamedTuple):
    """The ids of all that a job is known to have used."""

    ids: set[str]
    # Those that it used within a week of its last run.
    recent: set[str]
    # Why there may be more, or "".
    gap: str = ""


class Usage:
    """Answers from a remote or a store, and else from this node's log."""

    def __init__(self, remote: Remote, log: RunLog) -> None:
        self._remote, self._log = remote, log
        self._places = " or ".join(dict.fromkeys((str(remote.address), log.place)))

    def of_job(self, job: str) -> JobUsage:
        """Returns what a job has used on any kind of machine. Raises KernelCacheError if that is nothing."""
        if not (usage := self.known_of_job(job)).ids:
            cause = usage.gap or "`kernelcache runs` lists the jobs, and a name must be exact"
            raise KernelCacheError(f"the job {job} is not known to have used anything in {self._places}; {cause}")
        return usage

    def known_of_job(self, job: str) -> JobUsage:
        """Does what `of_job` does, but may return no ids."""
        lists, unread = job_lists.read_every_list(self._remote, job)
        if not lists and not unread:
            return self._in_the_log(job)
        uses = [use for each in lists for use in each.uses]
        gap = f"{counted(unread, 'list')} of the job cannot be read" if unread else ""
        if any(len(each.uses) >= job_lists.MAX_USES for each in lists):
            gap = f"a job's list holds only its latest {job_lists.MAX_USES:,} entries"
        return _usage([(use.id, use.time) for use in uses], gap)

    def of_run(self, which: str) -> tuple[RunReport, set[str]]:
        """Returns a run, and what it used on all the nodes of its launch. Raises KernelCacheError unless all is known.

        `which` is the start of its id, or a job's name for its latest run.
        """
        for source in (SharedRuns(self._remote), self._log):
            if run := run_called(which, source):
                launches = launches_of(source.summaries(run.job) if run.launch else [run])
                nodes = [node for launch in launches_with([run], launches) for node in launch.runs] or [run]
                reports = side_by_side(source.whole, nodes, REQUESTS_AT_ONCE)
                for node, report in zip(nodes, reports):
                    if gap := _gap_in(report):
                        raise KernelCacheError(
                            f"it is not known what run {node.id[:8]} on {node.host} has used, as {gap}; use --job"
                        )
                return run, {entry_id for report in reports if report for entry_id in _ids_in(report)}
        raise KernelCacheError(f"no run in {self._places} has the id or job {which!r}; `kernelcache runs` lists them")

    def _in_the_log(self, job: str) -> JobUsage:
        reports = {summary.id: self._log.whole(summary) for summary in self._log.summaries(job)}
        uses = [(each, report.started) for report in reports.values() if report for each in _ids_in(report)]
        gaps = (f"of run {run_id[:8]}, {gap}" for run_id, report in reports.items() if (gap := _gap_in(report)))
        return _usage(uses, next(gaps, ""))


def _usage(uses: Sequence[tuple[str, float]], gap: str) -> JobUsage:
    since = max((moment for _, moment in uses), default=0.0) - job_lists.RECENT_SECONDS
    return JobUsage({each for each, _ in uses}, {each for each, moment in uses if moment >= since}, gap)


def _ids_in(report: RunReport) -> Iterable[str]:
    listed = (event.id for event in report.events) if report.also_used is None else report.hit_ids
    return filter(ID.fullmatch, (*listed, *(report.also_used or ())))


def _gap_in(report: RunReport | None) -> str:
    """Says why a report may not name all that its run used, or ""."""
    if report is None:
        return "its report is damaged"
    if report.state != ENDED:
        return f"it is {report.state}"
    return "its report lists only a part of its entries" if report.also_used is None else ""
