"""The part of a store that holds the records of one format version: a database and its files."""

import os
import re
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from kernelcache.entries.index_row import IndexRow, decode_index, encode_index, start_of_index
from kernelcache.entries.record import Record
from kernelcache.settings.folder import Folder, remove_tree
from kernelcache.storage.local import eviction, removals
from kernelcache.storage.local.connection import Connection, StoreFault
from kernelcache.storage.local.database import BY_NAME, BY_NAME_AND_TARGET, Database
from kernelcache.storage.local.record_files import Draft, RecordFiles
from kernelcache.support.blob import Blob
from kernelcache.support.files import ABANDONED_SECONDS, abandoned_drafts, draft_in

# Rows for each query or transaction in long work, so that no job waits behind it.
_BATCH = 200
# How many entries a miss is compared with, on each side of it.
_NAMESAKES, _ANY_NEARBY = 500, 100
_COLUMNS = "rowid, key, tag, CAST(IFNULL(size, 0) AS INTEGER), filename"
_UNFINISHED_STORE = r"(?:new|old)-[0-9a-f]{16}"
# True of every row that kernelcache wrote.
_OURS = "(typeof(key) = 'text' AND length(key) = 64 AND key NOT GLOB '*[^0-9a-f]*' AND raw IS 1)"


class Partition:
    """Unchecked records by id. Any method may raise StoreFault, and only `write` creates anything."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.connection = Connection(folder)
        self._swept_shards: set[str] = set()
        self._has_counted = False

    def read(self, entry_id: str, *, use: bool) -> Blob | None:
        """Returns a record. With `use`, it counts as recently used."""
        return self.connection.read(lambda database: database.get_record(entry_id, use), None)

    def file_names(self, entry_id: str) -> list[object]:
        """Returns what tells this write of an entry from any other. It is empty if the entry is not there."""
        return self.connection.read(lambda database: database.file_names(entry_id), list[object]())

    def write(self, record: Record, limit: int, unless_changed_from: list[object] | None) -> int | None:
        """Stores a record, and returns how many others that evicted.

        Given the entry's `file_names`, it returns None instead if another writer has stored the entry since.
        """
        entry_id, index_row = record.entry.id, encode_index(record.entry, record.version)

        def add_row(database: Database) -> tuple[list[str], bool] | None:
            if unless_changed_from is not None and database.file_names(entry_id) not in ([], unless_changed_from):
                return None
            if entry_id[:2] not in self._swept_shards:
                self._swept_shards.add(entry_id[:2])
                _remove_files(_orphans(database, entry_id[:2]))
            database.set_record(entry_id, Draft(path, len(record.data)), index_row)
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
        while is_unfinished:
            more, is_unfinished = self.connection.write(lambda database: eviction.evict(database, limit, entry_id))
            evicted += more
        removals.note(self.folder, evicted, is_eviction=True)
        return len(evicted)

    def ids(self, prefix: str = "") -> list[str]:
        """Lists the ids that start with `prefix`, in order."""
        query = f"SELECT key FROM Cache WHERE key >= ? AND key < ? AND {_OURS} ORDER BY key"
        found = self.connection.read(lambda database: database.query(query, prefix, prefix + "g"), list[Any]())
        return [entry_id for (entry_id,) in found]

    def rows(self, prefix: str = "") -> Iterator[IndexRow]:
        """Lists entries without opening any record."""
        # With no prefix the table is read straight through. With one, the + makes SQLite use the index on keys.
        position, among = ("+rowid", "key >= ? AND key < ?") if prefix else ("rowid", "TRUE")
        bounds = (prefix, prefix + "g") if prefix else ()
        query = (
            f"SELECT {_COLUMNS} FROM Cache "
            f"WHERE {position} > ? AND {among} AND {_OURS} ORDER BY {position} LIMIT {_BATCH}"
        )

        def batch(after: int) -> list[Any]:
            return self.connection.read(lambda database: database.query(query, after, *bounds), list[Any]())

        files, found = RecordFiles(self.folder), batch(0)
        while found:
            for _, key, tag, size, name in found:
                yield decode_index(tag, key, size, files.last_used(name))
            found = batch(found[-1][0]) if len(found) == _BATCH else []

    def rows_like(self, wanted: IndexRow, known: dict[int, IndexRow]) -> list[IndexRow]:
        """Lists the entries that were stored just before and after a row: of its name and target, its name, and any.

        Their number is bounded, and indexes find them. `known` holds rows that are decoded already, by their rowid.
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
        query = f"SELECT {_COLUMNS} FROM Cache WHERE rowid IN ({', '.join(map(str, found - known.keys()))}) AND {_OURS}"
        for rowid, key, tag, size, _ in self.connection.read(lambda database: database.query(query), list[Any]()):
            known[rowid] = decode_index(tag, key, size, 0.0)
        return [known[rowid] for rowid in found if rowid in known]

    def usage(self) -> tuple[int, int]:
        """Counts the entries, and the bytes of their records."""
        return self.connection.read(Database.usage, (0, 0))

    def remove(self, entry_ids: Collection[str]) -> None:
        """Removes those of these entries that are there."""
        ids = [entry_id for entry_id in entry_ids if self.file_names(entry_id)]
        for start in range(0, len(ids), _BATCH):
            self._remove_batch(ids[start : start + _BATCH])

    def sweep(self, *, delete: bool) -> int:
        """Counts, and may delete, what belongs to no entry: unnamed files, abandoned drafts, foreign rows."""
        if not os.path.isdir(self.folder.root):
            return 0
        foreign = f"FROM Cache WHERE NOT {_OURS}"
        found = len(self.connection.read(lambda database: database.query(f"SELECT 1 {foreign}"), []))
        if found and delete:
            self.connection.write(lambda database: database.query(f"DELETE {foreign}"))
        for name in os.listdir(self.folder.root):
            path = os.path.join(self.folder.root, name)
            with suppress(FileNotFoundError):
                if re.fullmatch(_UNFINISHED_STORE, name) and os.lstat(path).st_mtime < time.time() - ABANDONED_SECONDS:
                    found += 1
                    if delete:
                        remove_tree(path)
        found += abandoned_drafts(self.folder.root, delete=delete)
        return found + sum(self._sweep_shard(f"{shard:02x}", delete) for shard in range(256))

    def _sweep_shard(self, shard: str, delete: bool) -> int:
        orphans = self.connection.read(lambda database: _orphans(database, shard), list[str]())
        if not orphans or not delete:
            return len(orphans)
        # Writers move a file in only while they hold the write lock, so under it an unnamed file is dead.
        return self.connection.write(lambda database: _remove_files(_orphans(database, shard)))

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


def _orphans(database: Database, shard: str) -> list[str]:
    try:
        names = {f"{shard}/{name}" for name in os.listdir(f"{database.files.directory}/{shard}")}
    except (FileNotFoundError, NotADirectoryError):
        return []
    named = database.query("SELECT filename FROM Cache WHERE key >= ? AND key < ?", shard, shard + "g")
    return [path for name in names - {name for (name,) in named} if (path := database.files.path(name))]


def _remove_files(paths: list[str]) -> int:
    for path in paths:
        with suppress(OSError):
            os.unlink(path)
    return len(paths)
