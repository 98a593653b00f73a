"""Finds the run that compiled an entry. Its report has the miss's cause, which `why` and the page repeat."""

from collections.abc import Callable, Iterable

from kernelcache.entries.index_row import IndexRow
from kernelcache.events.outcomes import MISS
from kernelcache.events.report import ReportedEvent, RunReport

# A run and its entries are timed by one clock. Under KERNELCACHE_AUTO, a run begins just after its first lookup.
_SLACK_SECONDS = 30.0
# Of the runs that were under way, this many are read.
_MAX_READ = 50


def miss_of(
    row: IndexRow, summaries: Iterable[RunReport], whole: Callable[[RunReport], RunReport | None]
) -> tuple[RunReport, ReportedEvent] | None:
    """Returns the report that has an entry's compile, and that event. `whole` reads a summary's events."""

    def seconds_outside(run: RunReport) -> float:
        return max(run.started - row.created, row.created - run.started - run.seconds, 0.0)

    runs = [run for run in summaries if run.totals.misses and seconds_outside(run) <= _SLACK_SECONDS]
    # A job compiles most just after its start.
    runs.sort(key=lambda run: (seconds_outside(run), -run.started))
    for report in filter(None, map(whole, runs[:_MAX_READ])):
        for event in report.events:
            if event.outcome == MISS and event.id == row.id:
                return report, event
    return None
