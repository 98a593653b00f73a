"""Entries as a table, and as JSON."""

import time
from collections.abc import Iterable
from typing import Any

from kernelcache.cli import output
from kernelcache.entries.entry import MEMO, TUNING
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.selection import Listing, short_ids
from kernelcache.support.units import format_age, format_seconds, format_size
from kernelcache.workflows.describe import variants_of
from kernelcache.workflows.transfer import RemoteEntries

# A table has the start and the end of a longer name, since generated names differ at either.
_MAX_NAME = 60
_NOT_IN_JSON = ("parts", "labels", "details", "format", "bundle", "remote")


def row_json(row: IndexRow) -> dict[str, Any]:
    """Returns what `--json` prints of an entry."""
    return {name: value for name, value in row._asdict().items() if name not in _NOT_IN_JSON}


def print_rows(rows: list[IndexRow], store: Listing) -> None:
    """Prints entries as a table, under the shortest ids that tell them apart in `store`."""
    short, variants, now = short_ids(store.ids()), variants_of(rows), time.time()
    for row in rows:
        if row.role == TUNING:
            variants[row.id] = f"(tuning) {variants.get(row.id, '')}".rstrip()
    has_variants = any(variants.values())
    cells = (
        (
            *(short.get(row.id, row.id[:8]), _shortened(row.name) or "-", row.target or "-", row.toolchain or "-"),
            *(format_size(row.bytes), format_seconds(row.compile_seconds), format_age(now - row.last_used)),
            *([variants.get(row.id, "")] if has_variants else []),
        )
        for row in rows
    )
    when = "STORED" if isinstance(store, RemoteEntries) and not store.knows_uses else "LAST USED"
    header = ("ID", "NAME", "TARGET", "TOOLCHAIN", "SIZE", "COMPILE", when, *(["VARIANT"] if has_variants else []))
    output.table(header, cells, right=(4, 5))


def _shortened(name: str) -> str:
    if len(name) <= _MAX_NAME:
        return name
    end = _MAX_NAME // 3
    return f"{name[: _MAX_NAME - end - len('...')]}...{name[-end:]}"


def shown(rows: Iterable[IndexRow], with_memos: bool) -> list[IndexRow]:
    """Leaves out memos, unless they are asked for."""
    return [row for row in rows if with_memos or row.role != MEMO]
