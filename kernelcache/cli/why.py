"""why."""

import re
from contextlib import suppress

import click

from kernelcache.cache.client import Client
from kernelcache.cli import output
from kernelcache.cli.entry_table import row_json, shown
from kernelcache.cli.options import (
    all_option,
    json_option,
    open_cache,
    open_entries,
    open_remote,
    remote_flag,
)
from kernelcache.entries.entry import Entry
from kernelcache.entries.explain import explain
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.selection import Filter, NoSuchEntry, resolve_id
from kernelcache.errors import KernelCacheError
from kernelcache.support.units import tidy

_LATEST = 5


@click.command()
@click.argument("which", metavar="[NAME|ID]", required=False)
@click.option(
    "-n", "--count", type=click.IntRange(min=1), help=f"How many to explain [default: {_LATEST}, or 1 for a name]."
)
@remote_flag("Also compare with the entries of KERNELCACHE_REMOTE.")
@all_option
@json_option
def why(which: str | None, count: int | None, remote: bool, with_memos: bool, as_json: bool) -> None:
    """Say why an entry was compiled: how it differs from the nearest earlier one.

    With no argument, the latest compiles.
    """
    settings, store = open_cache()
    stored = list(store.rows())
    chosen, rows = shown(stored, with_memos), stored + Client(settings).bundle_rows()
    shared = open_remote() if remote else None
    if shared:
        rows += shared.rows()

    def read(row: IndexRow) -> Entry | None:
        with suppress(KernelCacheError, OSError):
            record = (shared if shared and row.remote else open_entries(row.bundle or None)).get(row.id)
            return record.entry if record else None
        return None

    if which is not None:
        chosen = [row for row in chosen if row.name == which] or Filter(names=(tidy(which),)).select(chosen)
        if not chosen:
            if not re.fullmatch(r"[0-9a-f]+(-[0-9a-f]+)?", tidy(which).lower()):
                raise NoSuchEntry(f"no entry is named {which!r}; `kernelcache ls` lists them")
            chosen = list(store.rows(resolve_id(which, store)))
    latest = sorted(chosen, key=lambda row: -row.created)[: count or (_LATEST if which is None else 1)]
    explanations = [explain(row, rows, read) for row in latest]
    if as_json:
        output.as_json(
            [
                row_json(each.wanted)
                | {
                    "nearest": each.nearest and row_json(each.nearest),
                    "differences": [difference._asdict() for difference in each.differences],
                }
                for each in explanations
            ]
        )
    elif explanations:
        output.lines("\n\n".join(each.with_advice() for each in explanations))
    else:
        output.note(f"No entries in {store.place}.")
