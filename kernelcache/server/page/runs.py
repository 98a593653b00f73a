"""What the page shows of runs: a list of them, and one in full."""

from collections.abc import Iterable, Sequence
from typing import Any

from kernelcache.entries.key import ID
from kernelcache.entries.selection import NoSuchEntry
from kernelcache.errors import ArgumentError
from kernelcache.events.outcomes import MISS, OUTCOMES
from kernelcache.events.report import ReportedEvent, totals_by
from kernelcache.server.page.comparison import compare
from kernelcache.server.page.hit_rate import history_of, period_for
from kernelcache.server.page.query import Query, paged
from kernelcache.server.page.reports import Reports
from kernelcache.server.page.sorting import sort
from kernelcache.server.page.teams import teams_of
from kernelcache.storage.local.store import Store
from kernelcache.support.units import parse_age, parse_switch
from kernelcache.workflows.launches import (
    VERDICTS_BY_CONCERN,
    Launch,
    RunFilter,
    labels_wanted,
    launches_of,
    launches_with,
    previous_run,
)
from kernelcache.workflows.queries import Order, run_with_id

# Named as the options of `kernelcache runs` are.
FILTERS = ("job", "label", "user", "host", "since", "cold")
_RUNS_ON_A_PAGE = 25
_EVENTS_ON_A_PAGE = 200
# Of each list that is folded away.
_FOLDED = 30
# A root may have a root. Anyone can write a report, so they may also form a circle.
_MAX_DEPTH = 4
_RUN_COLUMNS: dict[str, Order[Launch]] = {
    "job": Order("Job", lambda launch: launch.job.casefold()),
    "host": Order("Host", lambda launch: launch.hosts.casefold()),
    "status": Order(
        "Status", lambda launch: (launch.status == "ok", launch.state == "ended", launch.state, launch.status)
    ),
    "verdict": Order("Verdict", lambda launch: (VERDICTS_BY_CONCERN.index(launch.verdict.split()[0]), launch.cause)),
    "hits": Order("Hits", lambda launch: launch.totals.hits, is_number=True),
    "misses": Order("Misses", lambda launch: launch.totals.misses, is_number=True),
    "compile-time": Order("Compiling", lambda launch: launch.compiling, is_number=True),
    "age": Order("Started", lambda launch: launch.started, is_number=True),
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
    """Returns the values of runs.html. A bad filter is its `problem`, so that the form can still be mended."""
    known = reports.summaries()
    try:
        wanted, problem = _filter_in(query), ""
    except ArgumentError as error:
        wanted, problem, known = RunFilter(), str(error), []
    # The chart and the teams count warm runs too, as a share of the cold ones alone says nothing.
    warm_or_cold = wanted._replace(only_cold=False).select(known)
    # The chart has a period of its own.
    charted = wanted._replace(only_cold=False, within=None).select(known)
    all_launches = launches_with(warm_or_cold, launches_of(known))
    launches = launches_with(wanted.select(known), all_launches) if wanted.only_cold else all_launches
    ordered, headings = sort(launches, _RUN_COLUMNS, "age", query)
    page = paged(ordered, query, length)
    return {
        "query": query,
        "problem": problem,
        "has_filters": any(map(query.get, FILTERS)),
        "only_cold": wanted.only_cold,
        "history": history_of(charted, query.get("period") or period_for(wanted.within)),
        "teams": teams_of(all_launches, query.get("by")),
        "headings": headings,
        "page": page,
        # A report from before runs had a cause has only its misses to show.
        "compiled": {each.first.id: reports.compiled(each.first) for each in page.shown if not each.cause},
    }


def one_run(reports: Reports, store: Store, query: Query) -> dict[str, Any]:
    """Returns the values of run.html. Raises ArgumentError or NoSuchEntry."""
    known = reports.summaries()
    if (summary := run_with_id(query.get("run"), known)) is None:
        raise NoSuchEntry(f"no run has the id {query.get('run')}. Only the latest runs are kept")
    if (run := reports.whole(summary)) is None:
        raise NoSuchEntry("this run's report is damaged or over a limit, or has just been removed")
    launches = launches_of(each for each in known if each.job == summary.job)
    previous = previous_run(summary, launches)
    comparison = compare(run, whole) if previous and (whole := reports.whole(previous)) else None
    listed, followers = _under_their_roots(sorted(run.events, key=lambda event: -event.seconds))
    if root := query.get("root"):
        listed = [each for event, its in followers.items() if event.id == root for each in its]
    ordered, headings = sort(listed, _EVENT_COLUMNS, "outcome", query)
    page = paged(ordered, query, _EVENTS_ON_A_PAGE)
    named = [*page.shown, *(each for event in page.shown for each in followers.get(event, [])[:_FOLDED])]
    if comparison:
        named += comparison.came[:_FOLDED] + comparison.went[:_FOLDED]
    ids = {each for event in named for each in (event.id, event.root, event.against)}
    ids.update(each.id for each in (run.verify.with_verdict("different")[:_FOLDED] if run.verify else ()))
    return {
        "query": query,
        "run": run,
        "launch": launches_with([summary], launches)[0],
        "previous": previous,
        "comparison": comparison,
        "origins": totals_by(run.events, lambda event: event.origin),
        "headings": headings,
        "page": page,
        "followers": followers,
        "folded": _FOLDED,
        "stored": stored_among(ids, store),
    }


def stored_among(entry_ids: Iterable[str], store: Store) -> set[str]:
    """Returns the ids that a link would lead somewhere from."""
    return {each for each in entry_ids if ID.fullmatch(each) and store.ids(each)}


def _filter_in(query: Query) -> RunFilter:
    return RunFilter(
        jobs=query.spellings("job"),
        hosts=query.all("host"),
        users=query.all("user"),
        labels=labels_wanted(query.all("label")),
        within=parse_age(query.get("since")) if query.get("since") else None,
        only_cold=parse_switch(query.get("cold") or "0"),
    )


def _under_their_roots(
    events: Sequence[ReportedEvent],
) -> tuple[list[ReportedEvent], dict[ReportedEvent, list[ReportedEvent]]]:
    """Returns the events that stand by themselves, and the misses that follow from each of those."""
    # Several ranks may have one root. Its miss, and the costliest, comes last here and so stands for it.
    by_id = {event.id: event for event in sorted(events, key=lambda each: (each.outcome == MISS, each.seconds))}
    by_id.pop("", None)
    listed: list[ReportedEvent] = []
    followers: dict[ReportedEvent, list[ReportedEvent]] = {}
    for event in events:
        top = event
        for _ in range(_MAX_DEPTH):
            top = by_id.get(top.root, top)
        if top is event or top.root in by_id:
            listed.append(event)
        else:
            followers.setdefault(top, []).append(event)
    return listed, followers
