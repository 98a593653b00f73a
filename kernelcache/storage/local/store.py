"""The local store: checked records under a size limit."""

import os
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from kernelcache.entries.entry import supersedes
from kernelcache.entries.index_row import IndexRow, decode_index, encode_index, start_of_index
from kernelcache.entries.key import HALF_ID
from kernelcache.entries.record import Check, Record, decode
from kernelcache.entries.run_entries import is_run_data
from kernelcache.errors import DamagedRecord
from kernelcache.events.event import Events
from kernelcache.settings.folder import Folder
from kernelcache.storage.local import eviction, removals, run_data
from kernelcache.storage.local.connection import Connection, DamagedStore, StoreFault
from kernelcache.storage.local.database import BATCH, BY_NAME, BY_NAME_AND_TARGET, OURS, Database
from kernelcache.storage.local.hints import Hints
from kernelcache.storage.local.record_files import IN_A_FILE, Draft, RecordFiles
from kernelcache.support.blob import Blob
from kernelcache.support.files import abandoned_drafts, draft_in
from kernelcache.support.imports import late
from kernelcache.support.units import format_size

if TYPE_CHECKING:
    from kernelcache.storage.local import leftovers
else:
    leftovers = late("kernelcache.storage.local.leftovers")

T = TypeVar("T")

# How many entries a miss is compared with, on each side of it.
_NAMESAKES, _ANY_NEARBY = 500, 100
_COLUMNS = "rowid, key, tag, CAST(IFNULL(size, 0) AS INTEGER), filename"

# By rowid.
KnownRows = dict[int, IndexRow]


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
        self.connection = Connection(folder)
        # Why entries of kernelcache 0.2 are still in their old place, if any are.
        self.unmoved_because = ""
        # The caches that have it open.
        self.users: weakref.WeakSet[object] = weakref.WeakSet()
        self._files, self._hints = RecordFiles(folder), Hints(folder)
        self._swept_shards: set[str] = set()
        self._has_counted = False
        self._room = run_data.RunDataRoom()

    def exists(self) -> bool:
        """Whether anything has ever been put in the folder."""
        return os.path.isdir(self.folder.root)

    def read(self, entry_id: str, *, use: bool) -> Blob | None:
        """Opens a record, and neither reads nor checks it. With `use`, it counts as recently used."""
        return self.connection.read(lambda database: database.get_record(entry_id, use), None)

    def get(self, entry_id: str, *, use: bool = False) -> Record | None:
        """Returns exactly what was stored under an id, or raises DamagedRecord. With `use`, it counts as used."""
        data = self.read(entry_id, use=use)
        return None if data is None else decode(data, entry_id)

    def get_by_hint(self, entry_id: str) -> Record | None:
        """As `get` with `use`, but it needs no database and raises nothing. None only means that `get` must tell."""
        try:
            name = self._hints.name_of(entry_id)
            return decode(self._files.fetch(IN_A_FILE, name, True), entry_id) if name else None
        except (DamagedRecord, OSError):
            return None

    def mark_used(self, entry_ids: Collection[str]) -> None:
        """Counts those of these entries that are there as used. It reads none."""
        for entry_id in entry_ids:
            with suppress(DamagedRecord):
                self.read(entry_id, use=True)

    def put(self, record: Record, limit: int, *, replace: bool = False, check: Check | None = None) -> Stored:
        """Stores a record. A sound one with its id stays instead, unless this one is to replace or supersedes it.

        One for which `check` raises DamagedRecord does not count as sound.
        """
        entry = record.entry
        if len(record.data) > limit:
            raise StoreFault(
                f"{entry.name or entry.id[:8]} takes {format_size(len(record.data))}, over the limit of "
                f"{format_size(limit)} (KERNELCACHE_MAX_SIZE)"
            )
        if is_run_data(entry.id) and len(record.data) > (bound := run_data.bound_on(entry.id, limit).bytes):
            raise StoreFault(
                f"a {entry.role} of {format_size(len(record.data))} is over the limit of {format_size(bound)}"
            )
        seen = None if replace else self._file_names(entry.id)
        if not replace and (earlier := self._kept_instead_of(record, check)):
            return Stored(earlier, is_new=False)
        if (evicted := self._write(record, limit, unless_changed_from=seen)) is not None:
            return Stored(record, True, evicted)
        earlier = self._kept_instead_of(record, check)
        return Stored(earlier, is_new=False) if earlier else self.put(record, limit, replace=True)

    def ids(self, prefix: str = "") -> list[str]:
        """Lists the ids that start with `prefix`, in order."""
        query = f"SELECT key FROM Cache WHERE key >= ? AND key < ? AND {OURS} ORDER BY key"
        found = self.connection.read(lambda database: database.query(query, prefix, prefix + "g"), list[Any]())
        return [entry_id for (entry_id,) in found]

    def write_times(self, prefix: str) -> dict[str, float]:
        """Returns when each entry of one kind of run data was last written, by its id."""
        query = f"SELECT key, CAST(IFNULL(store_time, 0) AS REAL) FROM Cache WHERE key >= ? AND key < ? AND {OURS}"
        return dict(self.connection.read(lambda database: database.query(query, prefix, prefix + "g"), list[Any]()))

    def rows(self, prefix: str = "") -> Iterator[IndexRow]:
        """Lists entries without opening any record."""
        # With no prefix the table is read straight through. With one, the + makes SQLite use the index on keys.
        position, among = ("+rowid", "key >= ? AND key < ?") if prefix else ("rowid", "TRUE")
        bounds = (prefix, prefix + "g") if prefix else ()
        query = (
            f"SELECT {_COLUMNS} FROM Cache "
            f"WHERE {position} > ? AND {among} AND {OURS} ORDER BY {position} LIMIT {BATCH}"
        )

        def batch(after: int) -> list[Any]:
            return self.connection.read(lambda database: database.query(query, after, *bounds), list[Any]())

        found = batch(0)
        while found:
            for _, key, tag, size, name in found:
                yield decode_index(tag, key, size, self._files.last_used(name))
            found = batch(found[-1][0]) if len(found) == BATCH else []

    def rows_like(self, wanted: IndexRow, known: KnownRows | None = None) -> list[IndexRow]:
        """Lists entries to compare a miss with, in a time that does not grow with the store. None has its last use.

        A caller with many misses passes one `known` for all, so that no row is decoded twice.
        """
        rows = [*self.rows(wanted.id[:HALF_ID]), *self._rows_around(wanted, {} if known is None else known)]
        return list({row.id: row for row in reversed(rows)}.values())

    def usage(self) -> tuple[int, int]:
        """Counts the entries but for run data, and the bytes of their records."""
        return self.connection.read(Database.usage, (0, 0))

    def remove(self, entry_ids: Collection[str]) -> None:
        """Removes those of these entries that are there."""
        ids = [entry_id for entry_id in entry_ids if self._file_names(entry_id)]
        for start in range(0, len(ids), BATCH):
            self._remove_batch(ids[start : start + BATCH])

    def check(self) -> None:
        """Raises DamagedStore if SQLite finds the database itself unsound."""
        self.connection.read(Database.check_integrity, None)

    def sweep(self, *, delete: bool) -> int:
        """Counts, and may delete, what belongs to no entry."""
        return leftovers.sweep(self.connection, delete=delete)

    def discard(self, damaged: DamagedStore | None = None) -> None:
        """Deletes every entry. Given a damaged database, it does so only if that has not been replaced since."""
        self.connection.discard(damaged)
        removals.forget(self.folder)

    def mending(self, action: Callable[[], T], events: Events) -> T:
        """Runs `action`. If the database is ruined, it reports that, and runs it again with a new one."""
        try:
            return action()
        except DamagedStore as damage:
            events.fault("damage", f"{damage}. Starting a new one.")
            self.discard(damage)
            return action()

    def close(self) -> None:
        """Closes the database until its next use."""
        self.connection.close()

    def _kept_instead_of(self, record: Record, check: Check | None) -> Record | None:
        with suppress(DamagedRecord):
            earlier = self.get(record.entry.id, use=True)
            if earlier and not supersedes(record.entry, earlier.entry):
                return check(earlier) if check else earlier
        return None

    def _file_names(self, entry_id: str) -> list[object]:
        """Returns what tells this write of an entry from any other. It is empty if the entry is not there."""
        return self.connection.read(lambda database: database.file_names(entry_id), list[object]())

    def _write(self, record: Record, limit: int, unless_changed_from: list[object] | None) -> int | None:
        """Stores a record, and returns how many others that evicted.

        Given the entry's `_file_names`, it returns None instead if another writer has stored the entry since.
        """
        entry_id, index_row = record.entry.id, encode_index(record.entry)
        names: list[object] = []

        def add_row(database: Database) -> tuple[list[str], bool] | None:
            if unless_changed_from is not None and database.file_names(entry_id) not in ([], unless_changed_from):
                return None
            if entry_id[:2] not in self._swept_shards:
                self._swept_shards.add(entry_id[:2])
                leftovers.remove_orphans(database, entry_id[:2])
            database.set_record(entry_id, Draft(path, len(record.data)), index_row)
            if is_run_data(entry_id):
                self._room.make_for(database, entry_id, len(record.data), limit)
                return [], False
            names[:] = database.file_names(entry_id)
            if self._has_counted and eviction.seems_within(database, limit):
                return [], False
            self._has_counted = True
            return eviction.evict(database, limit, keep=entry_id)

        try:
            root = self.folder.make()
            if not self._swept_shards:
                abandoned_drafts(root, delete=True)
            # The bytes are written first, so that no other process waits for the write lock meanwhile.
            with draft_in(root) as (file, path):
                self.folder.share(path)
                record.data.write_to(file)
                outcome = self.connection.write(add_row)
        except OSError as error:
            raise self.connection.fault(error) from error
        if outcome is None:
            return None
        evicted, is_unfinished = outcome
        for name in names:
            self._hints.note(entry_id, str(name))
        while is_unfinished:
            more, is_unfinished = self.connection.write(lambda database: eviction.evict(database, limit, entry_id))
            evicted += more
        removals.note(self.folder, evicted, is_eviction=True)
        if entry_id in evicted:
            raise StoreFault(self.connection.read(lambda database: eviction.why_turned_away(database, limit), ""))
        return len(evicted)

    def _rows_around(self, wanted: IndexRow, known: KnownRows) -> list[IndexRow]:
        """Lists the entries that were stored just before and after a row: of its name and target, its name, and any.

        Their number is bounded, and indexes find them.
        """

        def rowids(database: Database) -> set[int]:
            (anchor,), *_ = *database.query("SELECT rowid FROM Cache WHERE key = ?", wanted.id), (sys.maxsize,)
            searches: list[tuple[str, object, int]] = [("1 = ?", 1, _ANY_NEARBY)]
            if wanted.name:
                searches.append((f"{BY_NAME} = ?", start_of_index(wanted.name), _NAMESAKES))
                searches.append((f"{BY_NAME_AND_TARGET} = ?", start_of_index(wanted.name, wanted.target), _NAMESAKES))
            return {
                rowid
                for condition, value, limit in searches
                for side in ("< ? ORDER BY rowid DESC", "> ? ORDER BY rowid")
                for (rowid,) in database.query(
                    f"SELECT rowid FROM Cache WHERE {condition} AND rowid {side} LIMIT {limit}", value, anchor
                )
            }

        found = self.connection.read(rowids, set[int]())
        query = f"SELECT {_COLUMNS} FROM Cache WHERE rowid IN ({', '.join(map(str, found - known.keys()))}) AND {OURS}"
        for rowid, key, tag, size, _ in self.connection.read(lambda database: database.query(query), list[Any]()):
            known[rowid] = decode_index(tag, key, size, 0.0)
        return [known[rowid] for rowid in found if rowid in known]

    def _remove_batch(self, ids: list[str]) -> None:
        def delete_rows(database: Database) -> None:
            for entry_id in ids:
                database.drop(entry_id)

        def delete_files(database: Database) -> None:
            for entry_id in ids:
                for name in database.file_names(entry_id):
                    database.files.remove(name)

        try:
            self.connection.write(delete_rows)
        except StoreFault:
            if not self.folder.is_full():
                raise
            # Even deleting a row needs room for the log, so the files go first.
            self.connection.read(delete_files, None)
            self.connection.write(delete_rows)
