"""Entries and groups of them: as tables, and as JSON."""

import time
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from kernelcache.cli.formatting import output
from kernelcache.cli.formatting.tables import Column, shortened
from kernelcache.entries.entry import TUNING
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.masked_entries import with_masked_names
from kernelcache.entries.selection import Listing, short_ids
from kernelcache.support.units import counted, format_age, format_seconds, format_size
from kernelcache.workflows.explaining.variants import variants_of
from kernelcache.workflows.queries import Group
from kernelcache.workflows.sharing.transfer import RemoteEntries

if TYPE_CHECKING:
    from kernelcache.entries.explain import Explanation

# A table has the start and the end of a longer name, since generated names differ at either.
MAX_NAME = 60
_NOT_IN_JSON = ("parts", "labels", "details", "bundle", "remote")
# Each of these takes an entry or a group.
_NAME: Column[Any] = Column("NAME", lambda each: shortened(each.name, MAX_NAME), shrinks_to=20, keeps_end=True)
_SIZE: Column[Any] = Column("SIZE", lambda each: format_size(each.bytes), is_number=True)
_COMPILE: Column[Any] = Column("COMPILE", lambda each: format_seconds(each.compile_seconds), is_number=True)
_LAST_USED: Column[Any] = Column("LAST USED", lambda each: format_age(time.time() - each.last_used))


def row_json(row: IndexRow) -> dict[str, Any]:
    """Returns what `--json` prints of an entry."""
    return {name: value for name, value in with_masked_names(row)._asdict().items() if name not in _NOT_IN_JSON}


def group_json(group: Group, field: str, *more: str) -> dict[str, Any]:
    """Returns what `--json` prints of a group: its sums, and `more` of its attributes."""
    names = ("entries", "bytes", "compile_seconds", *more)
    return {field: group.name} | {name: getattr(group, name) for name in names}


def explanation_json(explanation: "Explanation", reason: str) -> dict[str, Any]:
    """Returns what `--json` prints of an entry that has been compared with its nearest."""
    return row_json(explanation.wanted) | {
        "nearest": explanation.nearest and row_json(explanation.nearest),
        "differences": [difference._asdict() for difference in explanation.differences],
        "reason": reason,
    }


def print_rows(
    rows: list[IndexRow],
    store: Listing,
    sorted_by: str = "",
    limit: int | None = None,
    *,
    revoked: Collection[str] = (),
) -> None:
    """Prints entries as a table, under the shortest ids that tell them apart in `store`.

    A narrow terminal loses some columns, but not the one that the rows are sorted by.
    """
    short, variants = short_ids(store.ids()), variants_of(rows)
    rows = list(map(with_masked_names, rows[:limit]))
    for row in rows:
        if row.role == TUNING:
            variants[row.id] = f"(tuning) {variants.get(row.id, '')}".rstrip()
        if row.id in revoked:
            variants[row.id] = f"(revoked) {variants.get(row.id, '')}".rstrip()
    when = "STORED" if isinstance(store, RemoteEntries) and not store.knows_uses else "LAST USED"
    columns: list[Column[IndexRow]] = [
        Column("ID", lambda row: short.get(row.id, row.id[:8])),
        _NAME,
        Column("TARGET", lambda row: row.target, shrinks_to=10),
        Column("TOOLCHAIN", lambda row: row.toolchain, worth=1),
        _SIZE._replace(worth=0 if sorted_by == "size" else 4),
        _COMPILE._replace(worth=0 if sorted_by == "compile-time" else 2),
        _LAST_USED._replace(heading=when, worth=0 if sorted_by == "age" else 3),
    ]
    if any(row.id in variants for row in rows):
        columns.append(Column("VARIANT", lambda row: variants.get(row.id, " "), shrinks_to=30))
    output.fitted_table(rows, columns)


def print_groups(groups: Sequence[Group], field: str, more: Sequence[Column[Group]] | None = None) -> None:
    """Prints groups as a table. Their sums are followed by `more` columns, or else by their last use and targets."""
    if more is None:
        targets = Column[Group]("TARGETS", lambda group: ",".join(group.targets), shrinks_to=12)
        more = [_LAST_USED._replace(worth=1), *([] if field == "target" else [targets])]
    entries = Column[Group]("ENTRIES", lambda group: f"{group.entries:,}", is_number=True)
    output.fitted_table(groups, [_NAME._replace(heading=field.upper()), entries, _SIZE, _COMPILE, *more])


def sums_of(group: Group) -> str:
    """Sums entries up in a few words."""
    size, seconds = format_size(group.bytes), format_seconds(group.compile_seconds)
    return f"{counted(group.entries, 'entry')}, {size}, {seconds} of compiling"


def counted_entries(count: int, size: int) -> str:
    """Returns such as "3 entries (1.2 MB)"."""
    return f"{counted(count, 'entry')} ({format_size(size)})"
