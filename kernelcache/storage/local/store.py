"""The local store: checksummed records under a size limit."""

import os
import re
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from kernelcache.entries import record
from kernelcache.entries.entry import Entry
from kernelcache.entries.record import DamagedRecord, IndexRow
from kernelcache.settings.folder import ABANDONED_SECONDS, Folder, remove_tree
from kernelcache.storage.local.connection import Connection, DamagedStore, StoreFault
from kernelcache.storage.local.database import Database
from kernelcache.storage.local.record_files import RecordFiles
from kernelcache.support.units import format_size

# Rows per query or transaction in long work, so that no job waits behind it.
_BATCH = 200
_DRAFT_NAME = r"(?:new|old)-[0-9a-f]{16}"
# True of every row that kernelcache wrote.
_OURS = "(typeof(key) = 'text' AND length(key) = 64 AND key NOT GLOB '*[^0-9a-f]*' AND raw IS 1)"


class Store:
    """Any method may raise StoreFault. Only `put` creates anything."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.place = folder.path
        self._connection = Connection(folder)
        self._swept_shelves: set[str] = set()
        self._recounted = False

    def get(self, entry_id: str, *, touch: bool = True) -> Entry | None:
        """Raises DamagedRecord rather than return anything but what was stored under this id."""
        data = self.read(entry_id, touch=touch)
        return None if data is None else record.decode(data, entry_id)

    def read(self, entry_id: str, *, touch: bool) -> bytes | None:
        """The record, unchecked."""
        return self._connection.read(lambda database: database.get_record(entry_id, touch), None)

    def put(self, entry: Entry, limit: int, *, replace: bool = False, data: bytes = b"") -> tuple[Entry, int]:
        """Returns the entry that the store now holds, and how many others it evicted.

        Unless told to replace it, a sound entry that is already there wins. `data` is the record that the entry
        came in, where its signature is to be kept.
        """
        data = data or record.encode(entry)
        if len(data) > min(limit, record.MAX_RECORD_BYTES):
            raise StoreFault(
                f"{entry.name or entry.id[:8]} takes {format_size(len(data))}, over the limit of "
                f"{format_size(min(limit, record.MAX_RECORD_BYTES))} (KERNELCACHE_MAX_SIZE)"
            )

        def put(database: Database) -> tuple[Entry, tuple[int, bool]]:
            with suppress(DamagedRecord):
                if not replace and (existing := database.get_record(entry.id, touch=True)):
                    return record.decode(existing, entry.id), (0, False)
            if entry.id[:2] not in self._swept_shelves:
                self._swept_shelves.add(entry.id[:2])
                _remove_files(_orphans(database, entry.id[:2]))
            database.set_record(entry.id, data, record.encode_index(entry))
            return entry, self._evict(database, limit, keep=entry.id)

        held, (evicted, unfinished) = self._connection.write(put)
        while unfinished:
            more, unfinished = self._connection.write(lambda database: self._evict(database, limit, keep=entry.id))
            evicted += more
        return held, evicted

    def ids(self, prefix: str = "") -> list[str]:
        query = f"SELECT key FROM Cache WHERE key >= ? AND key < ? AND {_OURS} ORDER BY key"
        found = self._connection.read(lambda database: database.query(query, prefix, prefix + "g"), list[Any]())
        return [entry_id for (entry_id,) in found]

    def rows(self, prefix: str = "") -> Iterator[IndexRow]:
        """Lists entries without opening any record."""
        # With no prefix the table is read straight through. With one, the + makes SQLite use the index on keys.
        position, among = ("+rowid", "key >= ? AND key < ?") if prefix else ("rowid", "TRUE")
        bounds = (prefix, prefix + "g") if prefix else ()
        query = (
            "SELECT rowid, key, tag, CAST(IFNULL(size, 0) AS INTEGER), filename FROM Cache "
            f"WHERE {position} > ? AND {among} AND {_OURS} ORDER BY {position} LIMIT {_BATCH}"
        )

        def batch(after: int) -> list[Any]:
            return self._connection.read(lambda database: database.query(query, after, *bounds), list[Any]())

        files, found = RecordFiles(self.folder), batch(0)
        while found:
            for _, key, tag, size, name in found:
                yield record.decode_index(tag, key, size, files.last_used(name))
            found = batch(found[-1][0]) if len(found) == _BATCH else []

    def usage(self) -> tuple[int, int]:
        """How many entries there are, and the bytes of their records."""
        return self._connection.read(_usage, (0, 0))

    def remove(self, entry_ids: Collection[str]) -> None:
        ids = list(entry_ids)
        for start in range(0, len(ids), _BATCH):
            self._remove_batch(ids[start : start + _BATCH])

    def check(self) -> None:
        """Raises DamagedStore if SQLite finds the database itself unsound."""
        self._connection.read(Database.check_integrity, None)

    def sweep(self, *, delete: bool) -> int:
        """Counts, and may delete, what belongs to no entry: unnamed files, abandoned drafts, foreign rows."""
        if not os.path.isdir(self.folder.root):
            return 0
        foreign = f"FROM Cache WHERE NOT {_OURS}"
        found = len(self._connection.read(lambda database: database.query(f"SELECT 1 {foreign}"), []))
        if found and delete:
            self._connection.write(lambda database: database.query(f"DELETE {foreign}"))
        for name in os.listdir(self.folder.root):
            path = os.path.join(self.folder.root, name)
            with suppress(FileNotFoundError):
                if re.fullmatch(_DRAFT_NAME, name) and os.lstat(path).st_mtime < time.time() - ABANDONED_SECONDS:
                    found += 1
                    if delete:
                        remove_tree(path)
        return found + sum(self._sweep_shelf(f"{shelf:02x}", delete) for shelf in range(256))

    def discard(self, damaged: DamagedStore | None = None) -> None:
        self._connection.discard(damaged)

    def _sweep_shelf(self, shelf: str, delete: bool) -> int:
        orphans = self._connection.read(lambda database: _orphans(database, shelf), list[str]())
        if not orphans or not delete:
            return len(orphans)
        # Writers make a file only while they hold the write lock, so under it an unnamed file is dead.
        return self._connection.write(lambda database: _remove_files(_orphans(database, shelf)))

    def _remove_batch(self, ids: list[str]) -> None:
        def delete_rows(database: Database) -> None:
            for entry_id in ids:
                database.drop(entry_id)

        def delete_files(database: Database) -> None:
            for entry_id in ids:
                for (name,) in database.query("SELECT filename FROM Cache WHERE key = ?", entry_id):
                    database.files.remove(name)

        try:
            self._connection.write(delete_rows)
        except StoreFault:
            if not self.folder.is_full():
                raise
            # Even deleting a row needs room for the log, so the files go first.
            self._connection.read(delete_files, None)
            self._connection.write(delete_rows)

    def _evict(self, database: Database, limit: int, keep: str) -> tuple[int, bool]:
        """Returns how many entries went, and whether another transaction must go on from here."""
        # diskcache's triggers keep a running total. It only says when to count: a row can be edited.
        running = database.query("SELECT value FROM Settings WHERE key = 'size' AND value BETWEEN 0 AND ?", limit)
        if running and self._recounted:
            return 0, False
        _, size = _usage(database)
        database.query("UPDATE Settings SET value = ? WHERE key = 'size'", size)
        self._recounted = True
        evicted = 0
        for _ in range(_BATCH):
            oldest = size > limit and database.query(
                "SELECT rowid, CAST(IFNULL(store_time, 0) AS REAL), CAST(IFNULL(size, 0) AS INTEGER), filename "
                "FROM Cache WHERE key IS NOT ? ORDER BY store_time LIMIT 1",
                keep,
            )
            if not oldest:
                return evicted, False
            ((rowid, placed, row_size, name),) = oldest
            # A time in the future, from a clock that was set back, is no use to go by.
            if placed < (used := database.files.last_used(name)) <= time.time():
                # It was read since it took its place in the queue, so it moves back to where it belongs.
                database.query("UPDATE Cache SET store_time = ? WHERE rowid = ?", used, rowid)
            else:
                database.drop_row(rowid, name)
                size -= row_size
                evicted += 1
        return evicted, True


_stores: dict[Folder, Store] = {}


def store_in(folder: Folder) -> Store:
    """One Store for each folder, since a process must keep a single connection to each database."""
    return _stores.get(folder) or _stores.setdefault(folder, Store(folder))


def _usage(database: Database) -> tuple[int, int]:
    ((count, size),) = database.query("SELECT COUNT(*), TOTAL(size) FROM Cache")
    return count, int(size)


def _orphans(database: Database, shelf: str) -> list[str]:
    try:
        names = {f"{shelf}/{name}" for name in os.listdir(f"{database.files.directory}/{shelf}")}
    except (FileNotFoundError, NotADirectoryError):
        return []
    named = database.query("SELECT filename FROM Cache WHERE key >= ? AND key < ?", shelf, shelf + "g")
    return [path for name in names - {name for (name,) in named} if (path := database.files.path(name))]


def _remove_files(paths: list[str]) -> int:
    for path in paths:
        with suppress(OSError):
            os.unlink(path)
    return len(paths)
