"""ls."""

import sys

import click

from kernelcache.cli.formatting import output
from kernelcache.cli.formatting.entry_table import group_json, print_groups, print_rows, row_json, sums_of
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
from kernelcache.entries.masked_entries import with_masked_names
from kernelcache.entries.selection import Filter, shown
from kernelcache.workflows.explaining.variants import variants_of
from kernelcache.workflows.queries import ENTRY_ORDERS, Group, groups_of


@click.command()
@filter_options
@click.option(
    "--sort",
    type=click.Choice(["age", "size", "compile-time", "name"], case_sensitive=False),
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
    rows = ENTRY_ORDERS[sort].of(wanted.select(shown(store.rows(), with_memos)))
    groups = groups_of(map(with_masked_names, rows), group_by, sort) if group_by else []
    if as_json and group_by:
        output.as_json([group_json(group, group_by, "last_used", "targets") for group in groups[:limit]])
    elif as_json:
        variants = variants_of(rows)
        output.as_json([row_json(row) | {"variant": variants.get(row.id, "")} for row in rows[:limit]])
    elif not rows:
        output.note(f"No {'entries' if wanted == Filter() else 'matching entries'} in {store.place}.")
    else:
        if group_by:
            print_groups(groups[:limit], group_by)
        else:
            print_rows(rows, store, sort, limit)
        # A script that reads the lines would take the total for an entry.
        if output.width() or sys.stdout.isatty():
            lines = len(groups or rows)
            cut = f"; {limit:,} of {lines:,} shown" if limit and limit < lines else ""
            output.line(f"Total: {sums_of(Group(rows))}{cut}")
