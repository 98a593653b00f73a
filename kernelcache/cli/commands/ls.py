"""ls."""

import sys
import time
from collections.abc import Callable
from typing import Any

import click

from kernelcache.cli.formatting import output
from kernelcache.cli.formatting.entry_table import group_columns, groups_of, print_rows, row_json, total_of
from kernelcache.cli.formatting.fitting import Column, fitted
from kernelcache.cli.options import (
    all_option,
    bundle_option,
    filter_options,
    json_option,
    note_if_on_network,
    open_entries,
    open_remote,
    remote_option,
)
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.selection import Filter, shown
from kernelcache.support.units import format_age
from kernelcache.workflows.explaining.variants import variants_of

# Each takes the JSON of an entry or of a group.
_ORDERS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "age": lambda each: -each["last_used"],
    "size": lambda each: -each["bytes"],
    "compile-time": lambda each: -each["compile_seconds"],
    "name": lambda each: [each.get(field, "") for field in ("name", "target", "origin")],
}


@click.command()
@filter_options
@click.option(
    "--sort",
    type=click.Choice(list(_ORDERS), case_sensitive=False),
    default="age",
    help="The latest used (the default), largest or slowest first, or by name.",
)
@click.option("-n", "--limit", type=click.IntRange(min=1), help="Print only this many lines.")
@click.option(
    "--group-by",
    type=click.Choice(["name", "origin", "target"], case_sensitive=False),
    help="Print one line of sums for each name, origin or target.",
)
@bundle_option("List this bundle instead of the store.")
@remote_option("List a remote instead of the store")
@all_option
@json_option
def ls(
    wanted: Filter,
    sort: str,
    limit: int | None,
    group_by: str | None,
    bundles: tuple[str, ...],
    remote: str | None,
    with_memos: bool,
    as_json: bool,
) -> None:
    """List entries."""
    if bundles and remote is not None:
        raise click.UsageError("choose one of --bundle and --remote")
    if not bundles and remote is None:
        note_if_on_network()
    store = open_entries(bundles) if remote is None else open_remote(remote)
    rows = sorted(wanted.select(shown(store.rows(), with_memos)), key=lambda row: _ORDERS[sort](row._asdict()))
    groups = sorted(groups_of(rows, group_by), key=_ORDERS[sort]) if group_by else []
    if as_json:
        output.as_json(groups[:limit] if group_by else _entries_json(rows, limit))
        return
    if not rows:
        output.note(f"No {'entries' if wanted == Filter() else 'matching entries'} in {store.place}.")
        return
    if group_by:
        _print_groups(groups[:limit], group_by)
    else:
        print_rows(rows, store, sort, limit)
    # A script that reads the lines would take the total for an entry.
    if output.width() or sys.stdout.isatty():
        is_cut = limit is not None and limit < len(groups or rows)
        output.line(f"Total: {total_of(rows)}" + (f"; {limit:,} of {len(groups or rows):,} shown" if is_cut else ""))


def _entries_json(rows: list[IndexRow], limit: int | None) -> list[dict[str, Any]]:
    variants = variants_of(rows)
    return [row_json(row) | {"variant": variants.get(row.id, "")} for row in rows[:limit]]


def _print_groups(groups: list[dict[str, Any]], field: str) -> None:
    now = time.time()
    columns = [
        *group_columns(groups, field),
        Column("LAST USED", [format_age(now - each["last_used"]) for each in groups], worth=1),
    ]
    if field != "target":
        columns.append(Column("TARGETS", [",".join(each["targets"]) or "-" for each in groups], shrinks_to=12))
    output.headed_lines(fitted(columns, output.width()))
