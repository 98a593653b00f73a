"""Moves a store of kernelcache 0.2 into the current layout. Where that cannot be done, it is read where it is.

A record's file is linked into the new store, whose row is committed before the old one is deleted. So at every moment
each entry is in one store or both, any process can finish what another began, and no record is written anew.
"""

import os
import re
import stat
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.record import is_sound
from kernelcache.errors import UnreadableRecord
from kernelcache.events.slots import COUNTERS_NAME
from kernelcache.settings.folder import Folder, is_real_folder, remove_tree
from kernelcache.storage.local.connection import Connection, DamagedStore, StoreFault
from kernelcache.storage.local.database import BATCH, OURS, Database
from kernelcache.storage.local.record_files import RecordFiles
from kernelcache.storage.local.store import KnownRows, Store
from kernelcache.support.blob import Blob
from kernelcache.support.files import ABANDONED_SECONDS, age_of

# What the old folder has besides its store, its counters and `shared`, which holds the records of a remote.
_DISPOSABLE = r"locks|toolchains|plans|unpacked|old-[0-9a-f]{16}"
# A store or a record that is being written, unless it is abandoned.
_UNFINISHED = r"new-[0-9a-f]{16}|\.kernelcache-[-0-9a-f]+"


class _Row(NamedTuple):
    """The columns that make an entry. All are kept as they are."""

    key: str
    filename: object
    mode: object
    size: object
    tag: object
    store_time: object


_COLUMNS = ", ".join(_Row._fields)


def migrated(folder: Folder) -> Store:
    """Moves what 0.2 left in a folder, as far as that can be done, and returns a store that has every entry."""
    old_folder, cause = folder.old_layout(), ""
    old_store = RecordFiles(old_folder).directory
    with closing(Connection(old_folder)) as old, closing(Connection(folder)) as new:
        try:
            # The old store's write lock keeps out both 0.2 and the other processes that are migrating it.
            while os.path.lexists(old_store) and old.write(partial(_move_some, new)):
                pass
        except (StoreFault, UnreadableRecord) as fault:
            cause = str(fault)
    with suppress(OSError):
        _clear_away(old_folder, folder)
    return _WithUnmoved(folder, cause) if cause and os.path.lexists(old_store) else Store(folder)


def _move_some(new: Connection, old: Database) -> bool:
    """Moves the next rows, and returns True. With none left, it sets the empty store aside instead."""
    rows = [*map(_Row._make, old.query(f"SELECT {_COLUMNS} FROM Cache WHERE {OURS} ORDER BY rowid LIMIT {BATCH}"))]
    if not rows:
        # If another process has set it aside already, the one in its place is new, and may have entries.
        if old.is_stale():
            return True
        directory = old.files.directory
        os.rename(directory, os.path.join(os.path.dirname(directory), f"old-{os.urandom(8).hex()}"))
        return False
    new.write(partial(_take_over, rows, old))
    for row in rows:
        old.drop(row.key)
    return True


def _take_over(rows: list[_Row], old: Database, new: Database) -> None:
    """Adds rows with their files. A damaged record comes too, and is then found and replaced as any other is."""
    for row in rows:
        if (source := old.files.path(row.filename)) is None or not _is_file(source):
            continue
        if new.file_names(row.key) and (_holds_sound(new, row.key) or not _holds_sound(old, row.key)):
            continue
        new.files.link(source, str(row.filename))
        new.query("DELETE FROM Cache WHERE key = ?", row.key)
        new.query(f"INSERT INTO Cache (raw, {_COLUMNS}) VALUES (1{', ?' * len(row)})", *row)


def _is_file(path: str) -> bool:
    """Raises OSError if that cannot be told, as the row of a file that is taken for lost is dropped."""
    with suppress(FileNotFoundError):
        return stat.S_ISREG(os.lstat(path).st_mode)
    return False


def _holds_sound(database: Database, entry_id: str) -> bool:
    return is_sound(lambda: database.get_record(entry_id, use=False), entry_id)


def _clear_away(old: Folder, new: Folder) -> None:
    """Takes over the counters, and removes what else is left. The old folder goes once it is empty."""
    new.check_owner()
    if not is_real_folder(old.root):
        return
    for name in os.listdir(old.root):
        path = os.path.join(old.root, name)
        if name == COUNTERS_NAME:
            # Unlike adding them up, a rename counts them exactly once, whoever is killed.
            with suppress(OSError):
                os.rename(path, os.path.join(new.make(), f"{name}-{os.urandom(8).hex()}"))
        elif re.fullmatch(_DISPOSABLE, name) or (re.fullmatch(_UNFINISHED, name) and age_of(path) > ABANDONED_SECONDS):
            remove_tree(path)
    os.rmdir(old.root)


class _WithUnmoved(Store):
    """A store with the entries that could not be moved into it, as on a disk that is read-only or full.

    Another process may be moving them meanwhile. So each method comes to the new store after the old one.
    """

    def __init__(self, folder: Folder, cause: str) -> None:
        super().__init__(folder)
        self.unmoved_because = cause
        self._old = Store(folder.old_layout())

    def exists(self) -> bool:
        return True

    def read(self, entry_id: str, *, use: bool) -> Blob | None:
        for read in (super().read, self._old.read, super().read):
            if (data := read(entry_id, use=use)) is not None:
                return data
        return None

    def ids(self, prefix: str = "") -> list[str]:
        return sorted({*self._old.ids(prefix), *super().ids(prefix)})

    def rows(self, prefix: str = "") -> Iterator[IndexRow]:
        return iter({row.id: row for row in (*self._old.rows(prefix), *super().rows(prefix))}.values())

    def rows_like(self, wanted: IndexRow, known: KnownRows | None = None) -> list[IndexRow]:
        return list({row.id: row for row in (*self._old.rows_like(wanted), *super().rows_like(wanted, known))}.values())

    def usage(self) -> tuple[int, int]:
        sizes = [row.bytes for row in self.rows()]
        return len(sizes), sum(sizes)

    def remove(self, entry_ids: Collection[str]) -> None:
        self._old.remove(entry_ids)
        super().remove(entry_ids)

    def check(self) -> None:
        self._old.check()
        super().check()

    def discard(self, damaged: DamagedStore | None = None) -> None:
        self._old.discard(damaged)
        super().discard(damaged)

    def close(self) -> None:
        self._old.close()
        super().close()
