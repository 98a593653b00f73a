"""Finds, sorts and groups entries and runs. The commands and the service's page both ask here, so they agree."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

from kernelcache.compilers.targets import target_patterns
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.selection import Filter
from kernelcache.errors import ArgumentError
from kernelcache.events.report import RunReport
from kernelcache.support.units import tidy

T = TypeVar("T")


class Group:
    """Some entries, and their sums. Each sum has the name of a row's field, so that groups sort as entries do."""

    def __init__(self, rows: Sequence[IndexRow], name: str = "") -> None:
        self.rows, self.name = rows, name
        self.entries = len(rows)
        self.bytes = sum(row.bytes for row in rows)
        self.compile_seconds = sum(row.compile_seconds for row in rows)

    @cached_property
    def last_used(self) -> float:
        """When any of them was last used."""
        return max(row.last_used for row in self.rows)

    @cached_property
    def targets(self) -> list[str]:
        """What they are built for."""
        return sorted({row.target for row in self.rows} - {""})


class Order(NamedTuple, Generic[T]):
    """One way to sort a list. Numbers start with the largest, and text with A."""

    heading: str
    key: Callable[[T], Any]
    is_number: bool = False

    def of(self, items: Iterable[T], *, reverse: bool = False) -> list[T]:
        """Sorts items. Equals keep their order."""
        return sorted(items, key=self.key, reverse=self.is_number != reverse)


# Those that `ls --sort` takes serve groups too.
ENTRY_ORDERS: dict[str, Order[Any]] = {
    "name": Order("Name", lambda each: (each.name.casefold(), getattr(each, "target", ""))),
    "origin": Order("Origin", lambda row: row.origin),
    # The length puts sm_100 after sm_90.
    "target": Order("Target", lambda row: (row.target[:3], len(row.target.rstrip("af")), row.target)),
    "toolchain": Order("Toolchain", lambda row: row.toolchain),
    "size": Order("Size", lambda each: each.bytes, is_number=True),
    "compile-time": Order("Compile", lambda each: each.compile_seconds, is_number=True),
    "age": Order("Last used", lambda each: each.last_used, is_number=True),
}


def groups_of(rows: Iterable[IndexRow], field: str, order: str = "size") -> list[Group]:
    """Sums entries by their name, origin or target."""
    members: dict[str, list[IndexRow]] = {}
    for row in rows:
        members.setdefault(getattr(row, field), []).append(row)
    return ENTRY_ORDERS[order].of(Group(its_rows, name) for name, its_rows in members.items())


def filter_of(typed: Mapping[str, Any], rows: Callable[[], Iterable[IndexRow]]) -> Filter:
    """Makes a filter from its fields as a user gives them. Raises ArgumentError for a target that is none.

    Targets and origins may be lists with commas. `rows` is called only for a target that is not a known one.
    """

    def patterns_for(target: str) -> list[str]:
        try:
            return target_patterns(target)
        except ArgumentError:
            # Entries put in through kc.Cache can have any target.
            if target and Filter(targets=(target,)).select(rows()):
                return [target]
            raise

    targets = tuple(pattern for target in _listed(typed["targets"]) for pattern in patterns_for(target))
    return Filter(**typed)._replace(targets=targets, origins=_listed(typed["origins"]))


def _listed(texts: Iterable[str]) -> tuple[str, ...]:
    # A text that lists nothing stays, since it must not turn into "every entry".
    return tuple(each.strip() for text in map(tidy, texts) for each in re.findall(r"[^,;\s][^,;]*", text) or [text])


def named(text: str, rows: Sequence[IndexRow]) -> list[IndexRow]:
    """Returns the entries with just this name, or else those that `--name` would match."""
    return [row for row in rows if row.name == text] or Filter(names=(tidy(text),)).select(rows)


def run_with_id(start: str, runs: Iterable[RunReport]) -> RunReport | None:
    """Returns the run whose id starts so, if any. Raises ArgumentError if there are several."""
    found = [run for run in runs if run.id.lower().startswith(start.lower())]
    if len(found) > 1:
        raise ArgumentError(f"the id {start} is ambiguous: {len(found):,} runs have it")
    return found[0] if found else None
