"""ls."""

from collections.abc import Callable
from typing import Any

import click

from kernelcache.cli import output
from kernelcache.cli.entry_table import print_rows, row_json, shown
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
from kernelcache.entries.selection import Filter
from kernelcache.workflows.describe import variants_of

_ORDERS: dict[str, Callable[[IndexRow], Any]] = {
    "age": lambda row: -row.last_used,
    "size": lambda row: -row.bytes,
    "compile-time": lambda row: -row.compile_seconds,
    "name": lambda row: (row.name, row.target),
}


@click.command()
@filter_options
@click.option(
    "--sort",
    type=click.Choice(list(_ORDERS), case_sensitive=False),
    default="age",
    help="The latest used (the default), largest or slowest first, or by name.",
)
@bundle_option
@remote_option("List a remote instead of the store")
@all_option
@json_option
def ls(wanted: Filter, sort: str, bundle: str | None, remote: str | None, with_memos: bool, as_json: bool) -> None:
    """List entries."""
    if bundle is not None and remote is not None:
        raise click.UsageError("choose one of --bundle and --remote")
    if bundle is None and remote is None:
        note_if_on_network()
    store = open_entries(bundle) if remote is None else open_remote(remote)
    rows = sorted(wanted.select(shown(store.rows(), with_memos)), key=_ORDERS[sort])
    if as_json:
        variants = variants_of(rows)
        output.as_json([row_json(row) | {"variant": variants.get(row.id, "")} for row in rows])
    elif rows:
        print_rows(rows, store)
    else:
        output.note(f"No {'entries' if wanted == Filter() else 'matching entries'} in {store.place}.")
