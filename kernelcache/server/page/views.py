"""Picks the view that a URL asks for: the overview, the runs, the entries, or one of either."""

from collections.abc import Iterable
from typing import Any

from kernelcache.entries.selection import NoSuchEntry, shown
from kernelcache.errors import ArgumentError, DamagedRecord
from kernelcache.server.page import entries, runs
from kernelcache.server.page.functions import FunctionNames
from kernelcache.server.page.query import Query
from kernelcache.server.page.rendering import render
from kernelcache.server.page.reports import Reports
from kernelcache.server.page.search import FILTERS
from kernelcache.server.served import Served
from kernelcache.storage.summary import hits_and_lookups, summary_of

_LATEST_RUNS = 5
# Any of these asks for the list of entries.
_OF_ENTRIES = ("q", "page", "sort", "all", *FILTERS)


class Page:
    """The page of one service."""

    def __init__(self, served: Served) -> None:
        self._served = served
        self._reports = Reports(served)
        self._functions = FunctionNames(served)

    def html(self, parameters: Iterable[tuple[str, str]]) -> tuple[str, int]:
        """Returns the view that a URL's parameters ask for, and its status. Raises StoreFault."""
        query = Query(parameters)
        try:
            query.check()
        except ArgumentError as error:
            return render("problem.html", {"problem": str(error)}), 400
        try:
            template, values = self._view(query)
        except DamagedRecord as damage:
            return render("problem.html", {"problem": f"this entry is damaged: {damage}"}), 404
        except (ArgumentError, NoSuchEntry) as error:
            # What follows a semicolon is advice for the command line.
            return render("problem.html", {"problem": str(error).partition("; `")[0]}), 404
        return render(template, values), 400 if values.get("problem") else 200

    def _view(self, query: Query) -> tuple[str, dict[str, Any]]:
        if query.get("entry"):
            return "entry.html", entries.one_entry(self._served, self._reports, query.get("entry"))
        if query.get("run"):
            return "run.html", runs.one_run(self._reports, self._served.store, query)
        if query.get("view") == "runs" or (not query.get("view") and any(map(query.get, runs.FILTERS))):
            return "runs.html", runs.run_list(self._reports, query)
        if query.get("view") == "entries" or any(map(query.get, _OF_ENTRIES)):
            return "entries.html", entries.entry_list(self._served.rows(), query, self._functions)
        return "overview.html", self._overview(query)

    def _overview(self, query: Query) -> dict[str, Any]:
        served = self._served
        figures = served.mending(lambda: summary_of(served.store, served.limit))
        hits, lookups = hits_and_lookups(figures)
        all_rows = served.rows()
        rows = shown(all_rows)
        return {
            "query": query,
            "figures": figures,
            "hits": hits,
            "lookups": lookups,
            "origins": entries.largest_groups(rows, "origin"),
            "targets": entries.largest_groups(rows, "target"),
            "runs": runs.run_list(self._reports, Query([("view", "runs"), *query.pairs]), _LATEST_RUNS),
            "entries": entries.entry_list(all_rows, Query([]), self._functions),
        }
