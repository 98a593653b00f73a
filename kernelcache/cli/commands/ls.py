"""ls."""

import sys

import click

from kernelcache.cli.formatting import output
from kernelcache.cli.formatting.entry_table import group_json, print_groups, print_rows, row_json, sums_of
from kernelcache.cli.options import (
    JOB,
    PIN_NAME,
    all_option,
    bundle_option,
    filter_options,
    json_option,
    note_if_on_network,
    open_entries,
    open_pins,
    open_remote,
    pin_named,
    remote_option,
    revoked_builds,
)
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.masked_entries import with_masked_names
from kernelcache.entries.selection import Filter, shown
from kernelcache.storage.bundle_set import BundleSet
from kernelcache.storage.local.store import Store
from kernelcache.support.units import counted
from kernelcache.workflows.explaining.variants import variants_of
from kernelcache.workflows.queries import ENTRY_ORDERS, Group, groups_of
from kernelcache.workflows.sharing.transfer import RemoteEntries


@click.command()
@filter_options
@click.option("--job", type=JOB, help="Only what this job has used. It lists the remote if there is one.")
@click.option("--pin", "pin_name", type=PIN_NAME, help="Only what this pin holds. It lists the remote if there is one.")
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
    job: str | None,
    pin_name: str | None,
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
    if job and pin_name:
        raise click.UsageError("choose one of --job and --pin")
    store, rows = _rows_of(job, pin_name, bundles, remote) if job or pin_name else _all_rows(bundles, remote)
    rows = ENTRY_ORDERS[sort].of(wanted.select(shown(rows, with_memos)))
    revoked = revoked_builds(store)
    told = {row.id: revocation.told() for row in rows if (revocation := revoked.of(row))}
    groups = groups_of(map(with_masked_names, rows), group_by, sort) if group_by else []
    if as_json and group_by:
        output.as_json([group_json(group, group_by, "last_used", "targets") for group in groups[:limit]])
    elif as_json:
        variants = variants_of(rows)
        output.as_json(
            [row_json(row) | {"variant": variants.get(row.id, ""), "revoked": told.get(row.id)} for row in rows[:limit]]
        )
    elif not rows:
        is_of_all = wanted == Filter() and not (job or pin_name)
        output.note(f"No {'entries' if is_of_all else 'matching entries'} in {store.place}.")
    else:
        if group_by:
            print_groups(groups[:limit], group_by)
        else:
            print_rows(rows, store, sort, limit, revoked=told)
        # A script that reads the lines would take the total for an entry.
        if output.width() or sys.stdout.isatty():
            lines = len(groups or rows)
            cut = f"; {limit:,} of {lines:,} shown" if limit and limit < lines else ""
            output.line(f"Total: {sums_of(Group(rows))}{cut}")


def _all_rows(bundles: tuple[str, ...], remote: str | None) -> tuple[Store | BundleSet | RemoteEntries, list[IndexRow]]:
    if not bundles and remote is None:
        note_if_on_network()
    store = open_entries(bundles) if remote is None else open_remote(remote)
    return store, list(store.rows())


def _rows_of(
    job: str | None, pin_name: str | None, bundles: tuple[str, ...], remote: str | None
) -> tuple[Store | BundleSet | RemoteEntries, list[IndexRow]]:
    """Lists a job's or a pin's entries, and says how many of them are not there."""
    place = open_pins(remote)
    if job:
        ids, expected, gap = place.usage.of_job(job)
    else:
        found = pin_named(pin_name or "", place)
        ids, expected, gap = set(found.ids), set(found.ids), str(found.fault(place.place) or "")
    store = open_entries(bundles) if bundles else place.entries
    rows = [row for row in store.rows() if row.id in ids] if bundles else place.rows(ids)
    if missing := expected.difference(row.id for row in rows):
        output.line(f"Missing from {store.place}: {counted(len(missing), 'entry')}.", err=True)
    if gap:
        output.line(f"There may be more: {gap}.", err=True)
    return store, rows
