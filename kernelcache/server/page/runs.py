"""What the page shows of runs: a list of them, and one in full."""

from typing import Any

from kernelcache.entries.selection import NoSuchEntry, matches
from kernelcache.errors import ArgumentError
from kernelcache.events.outcomes import OUTCOMES
from kernelcache.events.report import ReportedEvent, RunReport, totals_by
from kernelcache.server.page.hit_rate import history_of
from kernelcache.server.page.query import Query, paged
from kernelcache.server.page.reports import Reports
from kernelcache.server.page.sorting import Column, sort
from kernelcache.storage.local.store import Store
from kernelcache.storage.remote.backends.names import ID

_RUNS_ON_A_PAGE = 25
_EVENTS_ON_A_PAGE = 200
_RUN_COLUMNS: dict[str, Column[RunReport]] = {
    "job": Column("Job", lambda run: run.job.casefold()),
    "host": Column("Host", lambda run: run.host.casefold()),
    "status": Column("Status", lambda run: (run.status == 0, run.ending)),
    "hits": Column("Hits", lambda run: run.totals.hits, is_number=True),
    "misses": Column("Misses", lambda run: run.totals.misses, is_number=True),
    "bypassed": Column("Bypassed", lambda run: run.totals.bypassed, is_number=True),
    "retraced": Column("Retraced", lambda run: run.totals.retraced, is_number=True),
    "compile-time": Column("Compiling", lambda run: run.totals.compile_seconds, is_number=True),
    "age": Column("Started", lambda run: run.started, is_number=True),
}
_EVENT_COLUMNS: dict[str, Column[ReportedEvent]] = {
    "name": Column("Kernel", lambda event: event.title.casefold()),
    "outcome": Column("Outcome", lambda event: (OUTCOMES.index(event.outcome), event.tier)),
    "origin": Column("Origin", lambda event: event.origin),
    "target": Column("Target", lambda event: event.target),
    "rank": Column("Rank", lambda event: -1 if event.rank is None else event.rank, is_number=True),
    "compile-time": Column("Compile", lambda event: event.seconds, is_number=True),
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
    text = query.get("run")
    found = [run for run in reports.summaries() if run.id.lower().startswith(text.lower())]
    if len(found) > 1:
        raise ArgumentError(f"{len(found):,} runs have an id that starts with {text}")
    if not found:
        raise NoSuchEntry(f"no run has the id {text}. Only the latest runs are kept")
    if (run := reports.whole(found[0])) is None:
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
