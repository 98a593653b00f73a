"""The local store: checked records under a size limit.

A record lies in the partition of its own format version, where a kernelcache of that version finds it too. If two
partitions hold an id, the later version's record is the entry.
"""

import os
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from kernelcache.entries.entry import supersedes
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.key import HALF_ID
from kernelcache.entries.record import Record, decode
from kernelcache.entries.versions import FORMAT_VERSION, VERSIONS
from kernelcache.errors import DamagedRecord
from kernelcache.events.event import Events
from kernelcache.settings.folder import Folder
from kernelcache.storage.local import removals
from kernelcache.storage.local.connection import DamagedStore, StoreFault
from kernelcache.storage.local.database import Database
from kernelcache.storage.local.partition import Partition
from kernelcache.support.imports import late
from kernelcache.support.units import format_size

if TYPE_CHECKING:
    from kernelcache.entries import selection
else:
    selection = late("kernelcache.entries.selection")

T = TypeVar("T")

# Trimming two partitions together lists every entry, so it frees this share of the limit more than it must.
_SLACK = 0.05

# By format version and rowid.
KnownRows = dict[int, dict[int, IndexRow]]


class Stored(NamedTuple):
    """What came of a `put`."""

    # The record that the store now holds.
    record: Record
    is_new: bool
    evicted: int = 0


class Store:
    """The entries of one cache folder. Any method may raise StoreFault, and only `put` creates anything."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.place = folder.path
        self.partitions = {version: Partition(folder.of_version(version)) for version in VERSIONS}
        # The caches that have it open.
        self.users: weakref.WeakSet[object] = weakref.WeakSet()

    def exists(self) -> bool:
        """Whether anything has ever been put in the folder."""
        return any(os.path.isdir(partition.folder.root) for partition in self.partitions.values())

    def get(self, entry_id: str, *, use: bool = False) -> Record | None:
        """Returns exactly what was stored under an id, or raises DamagedRecord. With `use`, it counts as used."""
        for partition in self.partitions.values():
            if (data := partition.read(entry_id, use=use)) is not None:
                return decode(data, entry_id)
        return None

    def mark_used(self, entry_ids: Collection[str]) -> None:
        """Counts those of these entries that are there as used. It unpacks none."""
        for entry_id in entry_ids:
            with suppress(DamagedRecord):
                self.partitions[FORMAT_VERSION].read(entry_id, use=True)

    def put(self, record: Record, limit: int, *, replace: bool = False) -> Stored:
        """Stores a record. A sound one with its id stays instead, unless this one is to replace or supersedes it."""
        entry, partition = record.entry, self.partitions[record.version]
        if len(record.data) > limit:
            raise StoreFault(
                f"{entry.name or entry.id[:8]} takes {format_size(len(record.data))}, over the limit of "
                f"{format_size(limit)} (KERNELCACHE_MAX_SIZE)"
            )
        seen = None if replace else partition.file_names(entry.id)
        if not replace and (earlier := self._kept_instead_of(record)):
            return Stored(earlier, is_new=False)
        is_alone = not any(self._holds_any(other) for other in self.partitions.values() if other is not partition)
        evicted = partition.write(record, limit if is_alone else sys.maxsize, unless_changed_from=seen)
        if evicted is None:
            earlier = self._kept_instead_of(record)
            return Stored(earlier, is_new=False) if earlier else self.put(record, limit, replace=True)
        if not is_alone:
            # What a later partition has under this id is unusable, and would hide the record.
            for version in VERSIONS[: VERSIONS.index(record.version)]:
                self.partitions[version].remove([entry.id])
            evicted += self._trim_together(limit, keep=entry.id)
        return Stored(record, True, evicted)

    def put_beside(self, record: Record, limit: int) -> Stored:
        """Stores a record of an earlier version for that version's readers, and keeps the later one."""
        evicted = self.partitions[record.version].write(record, sys.maxsize, unless_changed_from=None) or 0
        return Stored(record, True, evicted + self._trim_together(limit, keep=record.entry.id))

    def ids(self, prefix: str = "") -> list[str]:
        """Lists the ids that start with `prefix`, in order."""
        return sorted({entry_id for partition in self.partitions.values() for entry_id in partition.ids(prefix)})

    def rows(self, prefix: str = "") -> Iterator[IndexRow]:
        """Lists entries without opening any record."""
        listed: set[str] = set()
        for partition in self.partitions.values():
            for row in partition.rows(prefix):
                if row.id not in listed:
                    listed.add(row.id)
                    yield row

    def rows_like(self, wanted: IndexRow, known: KnownRows | None = None) -> list[IndexRow]:
        """Lists entries to compare a miss with, in a time that does not grow with the store. None has its last use.

        A caller with many misses passes one `known` for all, so that no row is decoded twice.
        """
        rows = list(self.rows(wanted.id[:HALF_ID]))
        for version, partition in self.partitions.items():
            rows += partition.rows_like(wanted, {} if known is None else known.setdefault(version, {}))
        return list({row.id: row for row in reversed(rows)}.values())

    def usage(self) -> tuple[int, int]:
        """Counts the entries, and the bytes of their records."""
        counts, sizes = zip(*(partition.usage() for partition in self.partitions.values()))
        return len(self.ids()) if all(counts) else sum(counts), sum(sizes)

    def remove(self, entry_ids: Collection[str]) -> None:
        """Removes those of these entries that are there."""
        for partition in self.partitions.values():
            partition.remove(entry_ids)

    def check(self) -> None:
        """Raises DamagedStore if SQLite finds a database itself unsound."""
        for partition in self.partitions.values():
            partition.connection.read(Database.check_integrity, None)

    def sweep(self, *, delete: bool) -> int:
        """Counts, and may delete, what belongs to no entry."""
        return sum(partition.sweep(delete=delete) for partition in self.partitions.values())

    def discard(self, damaged: DamagedStore | None = None) -> None:
        """Deletes every entry, or only the damaged database with its entries."""
        for partition in self.partitions.values():
            partition.connection.discard(damaged)
        removals.forget(self.folder)

    def mending(self, action: Callable[[], T], events: Events) -> T:
        """Runs `action`. If a database is ruined, it reports that, and runs it again with a new one."""
        try:
            return action()
        except DamagedStore as damage:
            events.fault("damage", f"{damage}. Starting a new one.")
            self.discard(damage)
            return action()

    def close(self) -> None:
        """Closes the databases until their next use."""
        for partition in self.partitions.values():
            partition.connection.close()

    def _kept_instead_of(self, record: Record) -> Record | None:
        with suppress(DamagedRecord):
            earlier = self.get(record.entry.id, use=True)
            if earlier and not supersedes(record.entry, earlier.entry):
                return earlier
        return None

    @staticmethod
    def _holds_any(partition: Partition) -> bool:
        return bool(partition.connection.read(lambda database: database.query("SELECT 1 FROM Cache LIMIT 1"), []))

    def _trim_together(self, limit: int, keep: str) -> int:
        """Holds the partitions' sum to the limit, and returns how many entries went."""
        excess = sum(partition.usage()[1] for partition in self.partitions.values()) - limit
        if excess <= 0:
            return 0
        rows = [
            row._replace(format=version)
            for version, partition in self.partitions.items()
            for row in partition.rows()
            if row.id != keep
        ]
        oldest = selection.least_recently_used(rows, excess + int(limit * _SLACK))
        for version, partition in self.partitions.items():
            partition.remove([row.id for row in oldest if row.format == version])
        removals.note(self.folder, [row.id for row in oldest], is_eviction=True)
        return len(oldest)


_stores: dict[Folder, Store] = {}
_maybe_open: set[Store] = set()


def store_in(folder: Folder, user: object = None) -> Store:
    """Returns the folder's one Store, since a process must keep a single connection to each database.

    It stays open while `user` lives. Other stores that have no user left are closed now.
    """
    store = _stores.get(folder) or _stores.setdefault(folder, Store(folder))
    if user is not None:
        store.users.add(user)
    for other in list(_maybe_open):
        if other is not store and not other.users:
            _maybe_open.discard(other)
            other.close()
    _maybe_open.add(store)
    return store
