"""verify, prune, rm and clear."""

import sys
from collections import Counter
from contextlib import suppress
from itertools import islice

import click

from kernelcache.cli import completion
from kernelcache.cli.formatting import output
from kernelcache.cli.formatting.entry_table import print_rows, row_json
from kernelcache.cli.options import (
    SIZE,
    bundle_option,
    filter_options,
    json_option,
    network_folder,
    note_if_on_network,
    open_cache,
    open_remote,
    remote_flag,
    remote_option,
)
from kernelcache.entries.entry import KERNEL, TUNING, Entry
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.key import Key
from kernelcache.entries.run_entries import is_run_data
from kernelcache.entries.selection import Filter, least_recently_used, resolve_id
from kernelcache.errors import CompileError, DamagedRecord, UnreadableRecord
from kernelcache.storage import upkeep
from kernelcache.storage.bundle_set import BundleSet
from kernelcache.storage.local import removals
from kernelcache.storage.local.connection import DamagedStore
from kernelcache.storage.local.store import Store
from kernelcache.support.log import printable
from kernelcache.support.units import counted, format_size
from kernelcache.workflows.prewarming.rebuild import CannotRebuild, compiles_to_the_same_bytes
from kernelcache.workflows.sharing.transfer import RemoteEntries

# Entries removed between two steps of the progress bar. Each step on a remote rewrites its log of removals.
_STEP, _REMOTE_STEP = 200, 2000


@click.command()
@click.option("--fix", is_flag=True, help="Remove what is damaged or left over. Jobs compile it again.")
@click.option("--recompile", is_flag=True, help="Also build each entry from its recipe and compare the bytes.")
@bundle_option("Check this bundle instead of the store.")
@json_option
def verify(fix: bool, recompile: bool, bundles: tuple[str, ...], as_json: bool) -> None:
    """Check every entry.

    Exits with 1 if it found damage, even if --fix removed it.
    """
    if fix and bundles:
        raise click.UsageError("a bundle is never changed, so --fix does not go with --bundle; make it again")
    settings, store = open_cache()
    opened = BundleSet(bundles, settings.signing_key)
    source = opened if bundles else store

    def find_pack(key: Key) -> Entry | None:
        # A damaged pack is reported as that, and not as damage to each kernel that needs it.
        with suppress(DamagedRecord):
            if record := source.get(key.id):
                return record.entry
        return None

    damaged: list[tuple[IndexRow, str]] = []
    not_rebuilt: Counter[str] = Counter()
    rows, leftovers, database_damage = list[IndexRow](), 0, None
    try:
        if bundles:
            # An entry that several hold is checked in each.
            rows = [row for bundle in opened.bundles.values() for row in bundle.rows()]
        else:
            store.check()
            rows = list(store.rows())
        for row in output.progress(rows, "Verifying"):
            try:
                entry = upkeep.verified(opened.bundles.get(row.bundle, store), row)
                if (
                    entry
                    and recompile
                    and entry.role in (KERNEL, TUNING)
                    and not compiles_to_the_same_bytes(entry, store.folder, find_pack)
                ):
                    damaged.append((row, "its recipe compiles to other bytes"))
            except UnreadableRecord as shortage:
                raise click.ClickException(
                    f"entry {row.id[:8]} was not checked, and nothing was removed: {shortage}"
                ) from None
            except (DamagedRecord, CompileError) as damage:
                damaged.append((row, str(damage)))
            except CannotRebuild as reason:
                not_rebuilt[str(reason)] += 1
        if fix:
            _remove(store, [row.id for row, _ in damaged], "verify")
        if not bundles:
            leftovers = upkeep.sweep(store) if fix else store.sweep(delete=False)
    except DamagedStore as damage:
        database_damage = str(damage)
        if fix:
            store.discard(damage)
    if as_json:
        problems = [row_json(row) | {"problem": problem, "bundle": row.bundle or None} for row, problem in damaged]
        output.as_json(
            {"checked": len(rows), "damaged": problems, "database": database_damage}
            | {"leftovers": leftovers, "not_rebuilt": not_rebuilt, "fixed": fix}
        )
    elif not bundles and not store.exists():
        output.line(f"There is no cache in {store.folder.path}.")
    elif database_damage:
        output.line(f"{database_damage}. {'It has been removed.' if fix else 'Run `kernelcache verify --fix`.'}")
    else:
        _print_findings(len(rows), damaged, not_rebuilt, leftovers, _next_step(fix, bundles))
    sys.exit(1 if damaged or database_damage else 0)


def _next_step(fixed: bool, bundles: tuple[str, ...]) -> str:
    if bundles:
        return "Copy or make the bundle again."
    return "All removed." if fixed else "`kernelcache verify --fix` removes them."


def _print_findings(
    checked: int, damaged: list[tuple[IndexRow, str]], not_rebuilt: Counter[str], leftovers: int, next_step: str
) -> None:
    output.table(None, [(row.id[:8], row.name or "-", problem, row.bundle) for row, problem in damaged])
    for reason, count in not_rebuilt.items():
        output.line(f"Not compared ({count:,}): {reason}.")
    summary = f"Checked {counted(checked, 'entry')}: {len(damaged):,} damaged, {counted(leftovers, 'leftover')}."
    if damaged or leftovers:
        summary += f" {next_step}"
    output.line(summary)


@click.command()
@click.option("--max-size", type=SIZE, help="Remove the least recently used only until the store is this small.")
@filter_options
@click.option("--dry-run", is_flag=True, help="List what would be removed, and change nothing.")
@remote_option("Prune a remote instead of the store")
@json_option
def prune(max_size: int | None, wanted: Filter, dry_run: bool, remote: str | None, as_json: bool) -> None:
    """Remove the entries that match, or the least recently used.

    An entry must match all the options given. Leftovers of killed processes go too. With no option, it trims
    the store to KERNELCACHE_MAX_SIZE.
    """
    settings, store = open_cache()
    if remote is not None and max_size is None and wanted == Filter():
        raise click.UsageError("a remote has no size limit of its own; give --max-size or a filter")
    shared = None if remote is None else open_remote(remote)
    place = shared or store
    if shared:
        shared.check_exists()
    else:
        note_if_on_network()
    rows = shared.select(wanted) if shared else wanted.select(row for row in store.rows() if not is_run_data(row.id))
    if max_size is not None or wanted == Filter():
        rows = least_recently_used(rows, place.usage()[1] - (settings.max_size if max_size is None else max_size))
    if shared and (dry_run or as_json):
        rows = shared.described(rows)
    if not dry_run:
        _remove(place, [row.id for row in rows], "prune")
        if shared:
            shared.sweep()
        else:
            upkeep.sweep(store)
    if as_json:
        output.as_json([row_json(row) for row in rows])
        return
    if dry_run and rows:
        print_rows(rows, place)
    output.line(f"{'Would remove' if dry_run else 'Removed'} {_amount(len(rows), sum(row.bytes for row in rows))}.")


@click.command()
@click.argument("ids", metavar="ID...", nargs=-1, required=True, shell_complete=completion.ids)
@remote_flag("Remove them from KERNELCACHE_REMOTE instead of the store.")
def rm(ids: tuple[str, ...], remote: bool) -> None:
    """Remove entries by id.

    If any id is unknown or ambiguous, none is removed.
    """
    places: list[Store | RemoteEntries] = [open_remote()] if remote else [open_cache().store]
    if not remote and (network := network_folder()):
        places.append(network)
    resolved = {resolve_id(text, *places) for text in ids}
    for place in places:
        _remove(place, list(resolved), "rm")
    output.note(f"Removed {counted(len(resolved), 'entry')}.")


@click.command()
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
def clear(yes: bool) -> None:
    """Remove every entry.

    Nothing else in the folder is touched.
    """
    store = open_cache().store
    contents = "the damaged store"
    with suppress(DamagedStore):
        contents = _amount(*store.usage())
    contents += f" from {store.folder.path}"
    if network := network_folder():
        contents += f", and {_amount(*network.usage())} from {network.place}"
    if not yes and not click.confirm(printable(f"Remove {contents}?"), err=True):
        raise click.Abort
    upkeep.clear(store)
    if network:
        network.remove(network.ids(), by="clear")
        network.sweep()
    output.note(f"Removed {contents}.")


def _remove(store: Store | RemoteEntries, ids: list[str], command: str) -> None:
    pending = output.progress(ids, "Removing")
    while batch := list(islice(pending, _STEP if isinstance(store, Store) else _REMOTE_STEP)):
        if isinstance(store, Store):
            store.remove(batch)
            removals.note(store.folder, batch, is_eviction=False)
        else:
            store.remove(batch, by=command)


def _amount(count: int, size: int) -> str:
    return f"{counted(count, 'entry')} ({format_size(size)})"
