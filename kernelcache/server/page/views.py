"""The read-only page. It has no script, and every stored text is escaped."""

import re
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

import jinja2

from kernelcache.entries.entry import MEMO
from kernelcache.entries.explain import explain
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.selection import NoSuchEntry, resolve_id
from kernelcache.errors import ArgumentError, DamagedRecord
from kernelcache.server.served import Served
from kernelcache.storage.summary import hits_and_lookups, summary_of
from kernelcache.support.log import printable
from kernelcache.support.units import counted, format_age, format_seconds, format_size
from kernelcache.workflows.describe import facts_of, labelled_parts, resources_of, sources_of

_ROWS_ON_A_PAGE = 100
_TARGETS_SHOWN = 20
# Of one text. `kernelcache show` prints all.
_MAX_TEXT = 500_000
_MAX_SEARCH = 200


def _lines(text: str) -> str:
    cut = "\n... (cut here)" if len(text) > _MAX_TEXT else ""
    return "\n".join(printable(line.expandtabs(4)) for line in re.split(r"\r?\n", text[:_MAX_TEXT])) + cut


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("kernelcache.server"), autoescape=True, undefined=jinja2.StrictUndefined
)
_templates.filters |= {
    "line": lambda text: printable(text[:_MAX_SEARCH]) + ("..." if len(text) > _MAX_SEARCH else ""),
    "lines": _lines,
    "size": format_size,
    "seconds": format_seconds,
    "counted": counted,
    "age": lambda moment: format_age(time.time() - moment),
}


def render(served: Served, query: Mapping[str, str]) -> tuple[str, int]:
    """Returns the page that a query asks for, and its status."""
    if "entry" not in query:
        values = _list(served, query.get("q", "")[:_MAX_SEARCH].strip(), query.get("page", ""))
        return _templates.get_template("list.html").render(values), 200
    try:
        return _templates.get_template("entry.html").render(_entry(served, query["entry"])), 200
    except (ArgumentError, NoSuchEntry, DamagedRecord) as error:
        problem = f"this entry is damaged: {error}" if isinstance(error, DamagedRecord) else str(error)
        return _templates.get_template("problem.html").render(problem=problem.partition(";")[0]), 404


def _list(served: Served, search: str, page_text: str) -> dict[str, Any]:
    figures = served.mending(lambda: summary_of(served.store, served.limit))
    hits, lookups = hits_and_lookups(figures)
    words = search.casefold().split()
    rows = sorted(
        (row for row in served.rows() if row.role != MEMO and _matches(row, words)), key=lambda row: -row.last_used
    )
    pages = max(-(-len(rows) // _ROWS_ON_A_PAGE), 1)
    page = min(max(int(page_text), 1), pages) if re.fullmatch("[0-9]{1,9}", page_text) else 1
    targets = served.by_target()
    if rest := targets[_TARGETS_SHOWN:]:
        targets[_TARGETS_SHOWN:] = [("(other)", sum(each[1] for each in rest), sum(each[2] for each in rest))]
    return {
        "figures": figures,
        "hits": hits,
        "lookups": lookups,
        "targets": targets,
        "search": search,
        "found": len(rows),
        "rows": rows[(page - 1) * _ROWS_ON_A_PAGE :][:_ROWS_ON_A_PAGE],
        "page": page,
        "pages": pages,
        "link": lambda number: "?" + urlencode({"q": search, "page": number}),
    }


def _matches(row: IndexRow, words: list[str]) -> bool:
    text = f"{row.name} {row.target} {row.toolchain} {row.origin}".casefold()
    return all(word in text or (len(word) >= 4 and row.id.startswith(word)) for word in words)


def _entry(served: Served, text: str) -> dict[str, Any]:
    entry_id = served.mending(lambda: resolve_id(text[:_MAX_SEARCH], served.store))
    record, row = served.store.get(entry_id), next(served.store.rows(entry_id), None)
    if record is None or row is None:
        raise NoSuchEntry("this entry has just been removed")
    entry = record.entry
    why = explain(row, served.rows(), lambda other: (found := served.store.get(other.id)) and found.entry)
    return {
        "entry": entry,
        "facts": facts_of(entry),
        "why": why.with_advice(),
        "nearest": why.nearest,
        "parts": labelled_parts(entry),
        "resources": resources_of(entry),
        "sources": sources_of(entry),
    }
