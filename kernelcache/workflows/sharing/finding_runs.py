"""Finds the run that a user names."""

from kernelcache.events.report import RunReport
from kernelcache.events.run_log import RunLog
from kernelcache.workflows.queries import run_with_id
from kernelcache.workflows.sharing.shared_runs import MAX_RUNS, SharedRuns

# The run is nearly always a recent one, and each of a remote's may cost a request.
SEARCHED_FIRST = 200


def run_called(which: str, source: RunLog | SharedRuns) -> RunReport | None:
    """Returns the summary of a job's latest run, or of the run whose id starts so."""
    if latest := source.summaries(which, 1):
        return latest[0]
    found = (run_with_id(which, source.summaries(None, limit)) for limit in (SEARCHED_FIRST, MAX_RUNS))
    return next(filter(None, found), None) if which else None
