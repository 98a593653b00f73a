"""prune, rm and clear."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import islice

import click

from kernelcache.cli import completion
from kernelcache.cli.formatting import output
from kernelcache.cli.formatting.entry_table import counted_entries, print_rows, row_json
from kernelcache.cli.options import (
    SIZE,
    filter_options,
    json_option,
    network_folder,
    note_if_on_network,
    open_cache,
    open_remote,
    remote_flag,
    remote_option,
)
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.pin_parts import UnreadablePin
from kernelcache.entries.run_entries import is_run_data
from kernelcache.entries.selection import Filter, least_recently_used, resolve_id
from kernelcache.storage import upkeep
from kernelcache.storage.local import removals
from kernelcache.storage.local.connection import DamagedStore
from kernelcache.storage.local.store import Store
from kernelcache.storage.remote.pins import Pin, Pins
from kernelcache.support.log import printable
from kernelcache.support.units import counted
from kernelcache.workflows.sharing.pinning import PinPlace
from kernelcache.workflows.sharing.transfer import RemoteEntries

# Entries removed between two steps of the progress bar. Each step on a remote rewrites its log of removals.
_STEP, _REMOTE_STEP = 200, 2000


@click.command()
@click.option("--max-size", type=SIZE, help="Remove the least recently used only until the store is this small.")
@filter_options
@click.option("--dry-run", is_flag=True, help="List what would be removed, and change nothing.")
@remote_option("Prune a remote instead of the store")
@json_option
def prune(max_size: int | None, wanted: Filter, dry_run: bool, remote: str | None, as_json: bool) -> None:
    """Remove the entries that match, or the least recently used.

    An entry must match all the options given, and one that is pinned stays. Leftovers of killed processes go too.
    With no option, it trims the store to KERNELCACHE_MAX_SIZE.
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
    pins = PinPlace(shared, store, settings).pins
    try:
        pinned = pins.ids()
    except UnreadablePin as fault:
        raise click.ClickException(f"nothing is pruned, as {fault}") from None
    due, rows = rows, [row for row in rows if row.id not in pinned]
    if max_size is not None or wanted == Filter():
        excess = place.usage()[1] - (settings.max_size if max_size is None else max_size)
        due, rows = least_recently_used(due, excess), least_recently_used(rows, excess)
    spared = [row for row in due if row.id in pinned]
    if shared and (dry_run or as_json):
        rows = shared.described(rows)
    if not dry_run:
        just_pinned = remove(place, [row.id for row in rows], "prune", sparing=pins)
        spared += [row for row in rows if row.id in just_pinned]
        rows = [row for row in rows if row.id not in just_pinned]
        if shared:
            shared.sweep()
        else:
            upkeep.sweep(store)
    if as_json:
        output.as_json([row_json(row) for row in rows])
    else:
        if dry_run and rows:
            print_rows(rows, place)
        output.line(f"{'Would remove' if dry_run else 'Removed'} {_amount_in(rows)}.")
    if spared:
        output.line(f"{'Would spare' if dry_run else 'Spared'} {_amount_in(spared)} as pinned.", err=as_json)


@click.command()
@click.argument("ids", metavar="ID...", nargs=-1, required=True, shell_complete=completion.ids)
@remote_flag("Remove them from KERNELCACHE_REMOTE instead of the store.")
def rm(ids: tuple[str, ...], remote: bool) -> None:
    """Remove entries by id.

    If any id is unknown or ambiguous, none is removed. One that is pinned goes too, and its next build is kept.
    """
    places: list[Store | RemoteEntries] = [open_remote()] if remote else [open_cache().store]
    if not remote and (network := network_folder()):
        places.append(network)
    resolved = {resolve_id(text, *places) for text in ids}
    for place in places:
        remove(place, list(resolved), "rm")
        note_pinned(_pins_of(place).all(), resolved)
    output.note(f"Removed {counted(len(resolved), 'entry')}.")


@click.command()
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
def clear(yes: bool) -> None:
    """Remove every entry, and every pin.

    Nothing else in the folder is touched.
    """
    store = open_cache().store
    contents = "the damaged store"
    with suppress(DamagedStore):
        contents = _all_of(store)
    contents += f" from {store.folder.path}"
    if network := network_folder():
        contents += f", and {_all_of(network)} from {network.place}"
    if not yes and not click.confirm(printable(f"Remove {contents}?"), err=True):
        raise click.Abort
    upkeep.clear(store)
    if network:
        network.remove(network.ids(), by="clear")
        for pin in (pins := _pins_of(network)).all():
            pins.remove(pin)
        network.sweep()
    output.note(f"Removed {contents}.")


def remove(store: Store | RemoteEntries, ids: list[str], command: str, *, sparing: Pins | None = None) -> set[str]:
    """Removes entries. Returns those that it left, as someone has pinned them while it worked."""
    pending, spared = output.progress(ids, "Removing"), set[str]()
    while batch := list(islice(pending, _STEP if isinstance(store, Store) else _REMOTE_STEP)):
        if sparing:
            spared |= sparing.ids().intersection(batch)
            batch = [entry_id for entry_id in batch if entry_id not in spared]
        if isinstance(store, Store):
            store.remove(batch)
            removals.note(store.folder, batch, is_eviction=False)
        else:
            store.remove(batch, by=command)
    return spared


def note_pinned(pins: Iterable[Pin], removed: Collection[str]) -> None:
    """Says which pins have just lost entries."""
    for pin in pins:
        if lost := pin.ids.intersection(removed):
            output.line(f"The pin {pin.name} has lost {counted(len(lost), 'entry')}, until compiled again.", err=True)


def _pins_of(place: Store | RemoteEntries) -> Pins:
    settings, store = open_cache()
    return PinPlace(None if isinstance(place, Store) else place, store, settings).pins


def _all_of(place: Store | RemoteEntries) -> str:
    pins = _pins_of(place).all()
    return counted_entries(*place.usage()) + (f" and {counted(len(pins), 'pin')}" if pins else "")


def _amount_in(rows: list[IndexRow]) -> str:
    return counted_entries(len(rows), sum(row.bytes for row in rows))
