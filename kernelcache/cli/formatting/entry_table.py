"""Entries as a table, and as JSON."""

import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from kernelcache.cli.formatting import layout, output
from kernelcache.cli.formatting.fitting import Column, fitted
from kernelcache.entries.entry import TUNING
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.masked_entries import with_masked_names
from kernelcache.entries.selection import Listing, short_ids
from kernelcache.support.units import counted, format_age, format_seconds, format_size
from kernelcache.workflows.explaining.variants import variants_of
from kernelcache.workflows.sharing.transfer import RemoteEntries

if TYPE_CHECKING:
    from kernelcache.entries.explain import Explanation

# A table has the start and the end of a longer name, since generated names differ at either.
MAX_NAME = 60
_NOT_IN_JSON = ("parts", "labels", "details", "bundle", "remote")


def row_json(row: IndexRow) -> dict[str, Any]:
    """Returns what `--json` prints of an entry."""
    return {name: value for name, value in with_masked_names(row)._asdict().items() if name not in _NOT_IN_JSON}


def explanation_json(explanation: "Explanation", reason: str) -> dict[str, Any]:
    """Returns what `--json` prints of an entry that has been compared with its nearest."""
    return row_json(explanation.wanted) | {
        "nearest": explanation.nearest and row_json(explanation.nearest),
        "differences": [difference._asdict() for difference in explanation.differences],
        "reason": reason,
    }


def print_rows(rows: list[IndexRow], store: Listing, sorted_by: str = "", limit: int | None = None) -> None:
    """Prints entries as a table, under the shortest ids that tell them apart in `store`.

    A narrow terminal loses some columns, but not the one that the rows are sorted by.
    """
    short, variants, now = short_ids(store.ids()), variants_of(rows), time.time()
    rows = list(map(with_masked_names, rows[:limit]))
    for row in rows:
        if row.role == TUNING:
            variants[row.id] = f"(tuning) {variants.get(row.id, '')}".rstrip()
    when = "STORED" if isinstance(store, RemoteEntries) and not store.knows_uses else "LAST USED"

    def worth(order: str, otherwise: int) -> int | None:
        return None if order == sorted_by else otherwise

    columns = [
        Column("ID", [short.get(row.id, row.id[:8]) for row in rows]),
        Column("NAME", [layout.shortened(row.name, MAX_NAME) or "-" for row in rows], shrinks_to=20, keeps_end=True),
        Column("TARGET", [row.target or "-" for row in rows], shrinks_to=10),
        Column("TOOLCHAIN", [row.toolchain or "-" for row in rows], worth=1),
        Column("SIZE", [format_size(row.bytes) for row in rows], is_number=True, worth=worth("size", 4)),
        Column(
            "COMPILE",
            [format_seconds(row.compile_seconds) for row in rows],
            is_number=True,
            worth=worth("compile-time", 2),
        ),
        Column(when, [format_age(now - row.last_used) for row in rows], worth=worth("age", 3)),
    ]
    if any(row.id in variants for row in rows):
        columns.append(Column("VARIANT", [variants.get(row.id, "") for row in rows], shrinks_to=30))
    output.headed_lines(fitted(columns, output.width()))


def groups_of(rows: Iterable[IndexRow], field: str) -> list[dict[str, Any]]:
    """Sums entries by their name, origin or target, as JSON's types."""
    groups: dict[str, list[IndexRow]] = {}
    for row in map(with_masked_names, rows):
        groups.setdefault(getattr(row, field), []).append(row)
    return [
        {
            field: value,
            "entries": len(members),
            "bytes": sum(row.bytes for row in members),
            "compile_seconds": sum(row.compile_seconds for row in members),
            "last_used": max(row.last_used for row in members),
            "targets": sorted({row.target for row in members} - {""}),
        }
        for value, members in groups.items()
    ]


def group_columns(groups: Sequence[dict[str, Any]], field: str) -> list[Column]:
    """Makes the columns that every table of groups starts with."""
    names = [layout.shortened(each[field], MAX_NAME) or "-" for each in groups]
    return [
        Column(field.upper(), names, shrinks_to=20, keeps_end=True),
        Column("ENTRIES", [f"{each['entries']:,}" for each in groups], is_number=True),
        Column("SIZE", [format_size(each["bytes"]) for each in groups], is_number=True),
        Column("COMPILE", [format_seconds(each["compile_seconds"]) for each in groups], is_number=True),
    ]


def total_of(rows: Sequence[IndexRow]) -> str:
    """Sums entries up in a few words."""
    size, seconds = sum(row.bytes for row in rows), sum(row.compile_seconds for row in rows)
    return f"{counted(len(rows), 'entry')}, {format_size(size)}, {format_seconds(seconds)} of compiling"
