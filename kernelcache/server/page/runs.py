"""What the page shows of runs: a list of them, and one in full."""

from typing import Any

from kernelcache.entries.key import ID
from kernelcache.entries.selection import NoSuchEntry, matches
from kernelcache.events.outcomes import OUTCOMES
from kernelcache.events.report import ReportedEvent, RunReport, totals_by
from kernelcache.server.page.hit_rate import history_of
from kernelcache.server.page.query import Query, paged
from kernelcache.server.page.reports import Reports
from kernelcache.server.page.sorting import sort
from kernelcache.storage.local.store import Store
from kernelcache.workflows.queries import Order, run_with_id

_RUNS_ON_A_PAGE = 25
_EVENTS_ON_A_PAGE = 200
_RUN_COLUMNS: dict[str, Order[RunReport]] = {
    "job": Order("Job", lambda run: run.job.casefold()),
    "host": Order("Host", lambda run: run.host.casefold()),
    "status": Order("Status", lambda run: (run.status == 0, run.ending)),
    "hits": Order("Hits", lambda run: run.totals.hits, is_number=True),
    "misses": Order("Misses", lambda run: run.totals.misses, is_number=True),
    "bypassed": Order("Bypassed", lambda run: run.totals.bypassed, is_number=True),
    "retraced": Order("Retraced", lambda run: run.totals.retraced, is_number=True),
    "compile-time": Order("Compiling", lambda run: run.totals.compile_seconds, is_number=True),
    "age": Order("Started", lambda run: run.started, is_number=True),
}
_EVENT_COLUMNS: dict[str, Order[ReportedEvent]] = {
    "name": Order("Kernel", lambda event: event.title.casefold()),
    "outcome": Order("Outcome", lambda event: (OUTCOMES.index(event.outcome), event.tier)),
    "origin": Order("Origin", lambda event: event.origin),
    "target": Order("Target", lambda event: event.target),
    "rank": Order("Rank", lambda event: -1 if event.rank is None else event.rank, is_number=True),
    "compile-time": Order("Compile", lambda event: event.seconds, is_number=True),
}


def run_list(reports: Reports, query: Query, length: int = _RUNS_ON_A_PAGE) -> dict[str, Any]:
    """Returns the values of run_list.html and chart.html."""
    runs = [
        run
        for run in reports.summaries()
        if matches(run.job, query.all("job")) and matches(run.host, query.all("host"))
    ]
    ordered, headings = sort(runs, _RUN_COLUMNS, "age", query)
    page = paged(ordered, query, length)
    return {
        "query": query,
        "history": history_of(runs, query.get("period")),
        "headings": headings,
        "page": page,
        "compiled": {run.id: reports.compiled(run) for run in page.shown},
    }


def one_run(reports: Reports, store: Store, query: Query) -> dict[str, Any]:
    """Returns the values of run.html. Raises ArgumentError or NoSuchEntry."""
    if (summary := run_with_id(query.get("run"), reports.summaries())) is None:
        raise NoSuchEntry(f"no run has the id {query.get('run')}. Only the latest runs are kept")
    if (run := reports.whole(summary)) is None:
        raise NoSuchEntry("this run's report is damaged or over a limit, or has just been removed")
    ordered, headings = sort(sorted(run.events, key=lambda event: -event.seconds), _EVENT_COLUMNS, "outcome", query)
    page = paged(ordered, query, _EVENTS_ON_A_PAGE)
    return {
        "query": query,
        "run": run,
        "origins": totals_by(run.events, lambda event: event.origin),
        "headings": headings,
        "page": page,
        "stored": {event.id for event in page.shown if ID.fullmatch(event.id) and store.ids(event.id)},
    }
