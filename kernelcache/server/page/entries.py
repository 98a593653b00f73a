"""What the page shows of entries: their totals, a list of them, and one in full."""

import json
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from kernelcache.entries.entry import BINARY, TUNING, Entry
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.selection import NoSuchEntry, resolve_id, short_ids, shown
from kernelcache.errors import ArgumentError
from kernelcache.events.outcomes import MISS
from kernelcache.server.page.functions import FunctionNames
from kernelcache.server.page.query import Query, paged
from kernelcache.server.page.reports import Reports
from kernelcache.server.page.runs import stored_among
from kernelcache.server.page.search import FILTERS, search
from kernelcache.server.page.sorting import sort
from kernelcache.server.served import Served
from kernelcache.support.masking import masked
from kernelcache.support.unpacking import parse_json
from kernelcache.workflows.explaining.describe import describe, resources_of, sizes_of
from kernelcache.workflows.explaining.reported import miss_of
from kernelcache.workflows.explaining.stored import Explainer
from kernelcache.workflows.explaining.variants import variants_of
from kernelcache.workflows.queries import ENTRY_ORDERS, Group, groups_of

_ROWS_ON_A_PAGE = 100
_GROUPS_SHOWN = 20
# Thousands of entries can have one name, and some of them are enough to show what varies.
_MAX_COMPARED = 2000
_MAX_TUNING_BYTES = 10_000


def largest_groups(rows: Sequence[IndexRow], field: str) -> list[tuple[Group, bool]]:
    """Sums entries by a field. Uploaders choose its values, so the smallest groups are one, which is marked."""
    groups = groups_of(rows, field)
    rest = [row for group in groups[_GROUPS_SHOWN:] for row in group.rows]
    return [(group, False) for group in groups[:_GROUPS_SHOWN]] + ([(Group(rest), True)] if rest else [])


def entry_list(all_rows: Sequence[IndexRow], query: Query, functions: FunctionNames) -> dict[str, Any]:
    """Returns the values of entry_list.html. A bad filter is its `problem`, so that the form can still be mended."""
    rows = shown(all_rows, with_memos=bool(query.get("all")))
    try:
        (found, unread), problem = search(rows, query, functions), ""
    except ArgumentError as error:
        found, unread, problem = [], 0, str(error)
    ordered, headings = sort(found, ENTRY_ORDERS, "age", query)
    page = paged(ordered, query, _ROWS_ON_A_PAGE)
    starts = {row.id[:8] for row in page.shown}
    return {
        "query": query,
        "has_filters": any(map(query.get, (*FILTERS, "all"))),
        "problem": problem,
        "unread": unread,
        "hidden_memos": len(all_rows) - len(rows),
        "headings": headings,
        "page": page,
        "found": Group(found),
        "short_ids": short_ids([row.id for row in all_rows if row.id[:8] in starts]),
        "variants": _variants(page.shown, rows),
    }


def one_entry(served: Served, reports: Reports, text: str) -> dict[str, Any]:
    """Returns the values of entry.html. Raises ArgumentError, NoSuchEntry or DamagedRecord."""
    entry_id = served.mending(lambda: resolve_id(text, served.store))
    record, row = served.store.get(entry_id), next(served.store.rows(entry_id), None)
    if record is None or row is None:
        raise NoSuchEntry("this entry has just been removed")
    entry = record.entry
    texts = describe(entry)
    sources, parts = texts.sources, texts.labelled_parts
    if entry.origin == "inductor" and "graph" in entry.details:
        # The graph is what torch.compile was given.
        sources["Graph"] = texts.details["graph"]
        parts.remove(next(part for part in reversed(parts) if part[1] == sources["Graph"]))
    return {
        "entry": entry,
        "name": texts.name,
        "log": texts.log,
        "row": row,
        "facts": {heading: text for heading, text in texts.facts.items() if heading not in ("name", "files")},
        "choice": _choice(entry),
        "sources": sources,
        "parts": parts,
        "resources": resources_of(entry),
        "files": sizes_of(entry),
    } | _why(served, reports, row)


def _why(served: Served, reports: Reports, row: IndexRow) -> dict[str, Any]:
    """Finds the miss in the report of the run that compiled an entry, or else an entry to compare it with."""
    if (found := miss_of(row, reports.summaries(), reports.whole)) is None:
        explanation = Explainer(served.store).explain(row)
        # Its first line would call the nearest entry the cause of a miss.
        differences = textwrap.dedent(explanation.text().partition("\n")[2])
        return {"run": None, "nearest": explanation.nearest, "differences": differences}
    run, miss = found
    roots = (event for event in run.with_outcome(MISS) if miss.root and event.id == miss.root)
    root = next(roots, None)
    ids = [miss.root, miss.against, root.against if root else ""]
    return {"run": run, "miss": miss, "root": root, "stored": stored_among(ids, served.store)}


def _variants(listed: Sequence[IndexRow], rows: Sequence[IndexRow]) -> dict[str, str]:
    """Says, by id, what tells each entry that is shown from the others of its name."""
    families = {(row.name, row.target) for row in listed}
    others = islice((row for row in rows if (row.name, row.target) in families), _MAX_COMPARED)
    return variants_of({row.id: row for row in (*listed, *others)}.values())


def _choice(entry: Entry) -> str:
    """Returns what a tuning result chose, if that is JSON, as it is for Triton and Inductor."""
    if entry.role == TUNING and sizes_of(entry)[BINARY] <= _MAX_TUNING_BYTES:
        with suppress(ValueError):
            return masked(json.dumps(parse_json(entry.binary, _MAX_TUNING_BYTES), indent=2))
    return ""
