"""Checking, filling, trimming and emptying a store."""

import os
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from kernelcache.entries.entry import Entry, as_stream, contents_of
from kernelcache.entries.index_row import IndexRow, decode_index, encode_index
from kernelcache.entries.record import Record
from kernelcache.entries.revoked import Revoked
from kernelcache.errors import BundleError, DamagedRecord, RefusedRecord
from kernelcache.events.counters import counters_for
from kernelcache.settings.folder import LIBRARY_FILES, remove_tree
from kernelcache.storage.bundle import Bundle
from kernelcache.storage.local import debts, lock_file, memo_files
from kernelcache.storage.local.connection import StoreFault
from kernelcache.storage.local.store import Store
from kernelcache.support.units import format_size


def verified(store: Store | Bundle, row: IndexRow) -> Entry | None:
    """Returns a row's entry, or None if it has just been removed. Raises DamagedRecord unless both are sound."""
    record = store.get(row.id)
    if record is None:
        return None
    # A large entry's files are unpacked only on demand.
    for content in contents_of(record.entry).values():
        deque(as_stream(content).chunks(), maxlen=0)
    if row != _row_for(record, row):
        # Another process may have replaced the entry since the row was listed.
        current = next(store.rows(row.id), None)
        if current is not None and current._replace(last_used=row.last_used) == row:
            raise DamagedRecord("its index row does not match its record")
    return record.entry


def import_bundles(
    bundles: list[Bundle],
    store: Store,
    limit: int,
    revoked: Revoked,
    progress: Callable[[Iterable[Any], str, int], Iterable[Any]],
) -> tuple[int, int, int]:
    """Checks all of the bundles, then stores their entries. Counts the added, the present and the revoked."""
    sizes = {row.id: row.bytes for bundle in bundles for row in bundle.rows()}
    check_room(sum(sizes.values()), limit)

    def records(description: str) -> Iterable[Record]:
        total = sum(len(bundle.ids()) for bundle in bundles)
        return progress((record for bundle in bundles for record in bundle.records()), description, total)

    try:
        for _ in records("Checking"):
            pass
    except BundleError as error:
        counters_for(store.folder).add(refused=isinstance(error.__cause__, RefusedRecord))
        raise
    good, added = set(), set()
    for record in records("Importing"):
        if not revoked.of(record.entry):
            good.add(record.entry.id)
            if store.put(record, limit, check=revoked.check).is_new:
                added.add(record.entry.id)
    return len(added), len(good - added), len(sizes) - len(good)


def check_room(size: int, limit: int) -> None:
    """Raises StoreFault if entries of this size could not all be kept."""
    if size > limit:
        raise StoreFault(f"the entries take {format_size(size)}, over KERNELCACHE_MAX_SIZE of {format_size(limit)}")


def sweep(store: Store) -> int:
    """Deletes what killed processes left behind, and returns how many files or rows that was."""
    lock_file.sweep(store.folder)
    debts.sweep(store)
    return store.sweep(delete=True)


def clear(store: Store) -> None:
    """Removes every entry and memo. The counters are kept."""
    store.discard()
    sweep(store)
    for kind in (memo_files.TOOLCHAINS, memo_files.PLANS, memo_files.MISSES, LIBRARY_FILES):
        remove_tree(os.path.join(store.folder.root, kind))


def _row_for(record: Record, listed: IndexRow) -> IndexRow:
    row = decode_index(encode_index(record.entry), record.entry.id, listed.bytes, listed.last_used)
    return row._replace(bundle=listed.bundle)
