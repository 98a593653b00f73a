"""Checking, filling, trimming and emptying a store."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from kernelcache.entries import record
from kernelcache.entries.entry import Entry
from kernelcache.entries.record import DamagedRecord, IndexRow, RefusedRecord
from kernelcache.errors import BundleError
from kernelcache.events.counters import counters_for
from kernelcache.settings.folder import remove_tree
from kernelcache.storage.bundle import Bundle
from kernelcache.storage.local import locks, memo_files
from kernelcache.storage.local.connection import StoreFault
from kernelcache.storage.local.store import Store
from kernelcache.support.units import format_size


def verified(store: Store | Bundle, row: IndexRow) -> Entry | None:
    """The entry, if its record is sound and its index row agrees with it. None if it has just been removed."""
    entry = store.get(row.id, touch=False)
    if entry is not None and row != _row_for(entry, row):
        # Another process may have replaced the entry since the row was listed.
        current = next(store.rows(row.id), None)
        if current is not None and current._replace(last_used=row.last_used) == row:
            raise DamagedRecord("its index row does not match its record")
    return entry


def import_bundles(
    bundles: list[Bundle], store: Store, limit: int, progress: Callable[[Iterable[Any], str, int], Iterable[Any]]
) -> tuple[int, int]:
    """Returns how many entries were added and how many were there. Nothing is stored until all have been checked."""
    sizes = {row.id: row.bytes for bundle in bundles for row in bundle.rows()}
    check_room(sum(sizes.values()), limit)

    def entries(description: str) -> Iterable[Entry]:
        total = sum(len(bundle.ids()) for bundle in bundles)
        return progress((entry for bundle in bundles for entry in bundle.entries()), description, total)

    try:
        for _ in entries("Checking"):
            pass
    except BundleError as error:
        counters_for(store.folder).add(refused=isinstance(error.__cause__, RefusedRecord))
        raise
    # Where a sound entry is already there, that one comes back instead.
    added = sum(store.put(entry, limit)[0] is entry for entry in entries("Importing"))
    return added, len(sizes) - added


def check_room(size: int, limit: int) -> None:
    if size > limit:
        raise StoreFault(f"the entries take {format_size(size)}, over KERNELCACHE_MAX_SIZE of {format_size(limit)}")


def sweep(store: Store) -> int:
    """Deletes what killed processes left behind, and returns how many files or rows that was."""
    locks.sweep(store.folder)
    return store.sweep(delete=True)


def clear(store: Store) -> None:
    """The counters stay."""
    store.discard()
    sweep(store)
    for kind in (memo_files.TOOLCHAINS, memo_files.PLANS):
        remove_tree(os.path.join(store.folder.root, kind))


def _row_for(entry: Entry, listed: IndexRow) -> IndexRow:
    return record.decode_index(record.encode_index(entry), entry.id, listed.bytes, listed.last_used)._replace(
        bundle=listed.bundle
    )
