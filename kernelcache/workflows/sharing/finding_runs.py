"""Finds the run that a user names by the start of its id."""

from collections.abc import Iterable

from kernelcache.errors import ArgumentError, KernelCacheError
from kernelcache.events.report import RunReport
from kernelcache.events.run_log import RunLog
from kernelcache.workflows.queries import run_with_id
from kernelcache.workflows.sharing.shared_runs import MAX_RUNS, SharedRuns

# The run is nearly always a recent one, and each of a remote's may cost a request.
_SEARCHED_FIRST = 200


def report_with_id(start: str, sources: Iterable[RunLog | SharedRuns]) -> RunReport:
    """Returns a run with its events, from the first source that has it. Raises KernelCacheError if none does."""
    if not start:
        raise ArgumentError("a run's id is empty; `kernelcache runs` lists them")
    for source in sources:
        for limit in (_SEARCHED_FIRST, MAX_RUNS):
            if summary := run_with_id(start, source.summaries(None, limit)):
                if report := source.whole(summary):
                    return report
                raise KernelCacheError(f"the report of run {summary.id[:8]} is damaged, or has just been removed")
    raise KernelCacheError(f"no run has the id {start!r}; `kernelcache runs --remote` lists them")
