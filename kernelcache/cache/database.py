"""diskcache, cut down to what is safe: bytes only, no stored settings, and an open that only reads."""

import os
import re
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import diskcache
from diskcache.core import DBNAME, MODE_BINARY

from kernelcache.cache.folder import Folder, is_real_folder, read_file
from kernelcache.cache.record import MAX_RECORD_BYTES, DamagedRecord

STORE_NAME = "store"
_RECORD_NAME = re.compile(r"[0-9a-f]{2}/[0-9a-f]{32}\.kce")


def database_path(folder: Folder) -> str:
    return os.path.join(folder.root, STORE_NAME, DBNAME)


class RecordFiles(diskcache.Disk):  # type: ignore[misc]
    """Keeps each record in a file of its own. Nothing is unpickled, and no other file is opened."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.directory = os.path.join(folder.root, STORE_NAME)
        self.last_written: str | None = None

    def path(self, name: object) -> str | None:
        if isinstance(name, str) and _RECORD_NAME.fullmatch(name) and is_real_folder(f"{self.directory}/{name[:2]}"):
            return f"{self.directory}/{name}"
        return None

    def put(self, key: str) -> tuple[str, bool]:
        return key, True

    def get(self, key: object, raw: bool) -> object:
        return key

    def store(self, value: bytes, read: bool, key: str = "") -> tuple[int, int, str, None]:
        name = self.last_written = f"{key[:2]}/{os.urandom(16).hex()}.kce"
        if not is_real_folder(shelf := f"{self.directory}/{key[:2]}"):
            with suppress(FileNotFoundError):
                os.unlink(shelf)
            os.mkdir(shelf)
            self._folder.share(shelf)
        with open(self._folder.open(f"{self.directory}/{name}"), "wb") as file:
            file.write(value)
        self._mark_used(f"{self.directory}/{name}")
        return len(value), MODE_BINARY, name, None

    def fetch(self, mode: object, filename: object, value: object, read: bool) -> bytes:
        """With `read`, the fetch counts as a use."""
        path = self.path(filename)
        if mode != MODE_BINARY or path is None:
            raise DamagedRecord("its row does not name a record file")
        try:
            record = read_file(path, MAX_RECORD_BYTES)
        except OSError as error:
            raise DamagedRecord(f"its file cannot be read ({error.strerror or error})") from error
        if read:
            self._mark_used(path)
        return record

    def remove(self, name: object) -> None:
        if path := self.path(name):
            with suppress(OSError):
                os.unlink(path)

    def last_used(self, name: object) -> float:
        try:
            return os.lstat(self.path(name) or "").st_mtime
        except OSError:
            return 0.0

    @staticmethod
    def _mark_used(path: str) -> None:
        """A use is kept as the file's time, so that a reader never needs the database's write lock."""
        try:
            os.utime(path, (time.time(),) * 2)
        except OSError:
            # Only the owner may name a time; a group member may ask for the kernel's coarser "now".
            with suppress(OSError):
                os.utime(path)


class Database(diskcache.Cache):  # type: ignore[misc]
    """One connection, which never waits. The caller keeps threads apart and does the waiting."""

    # diskcache would take these from the Settings table, which anyone who can write the file controls.
    statistics = 0
    cull_limit = 0
    eviction_policy = "none"

    def __init__(self, folder: Folder, access: str) -> None:
        """`access` is a query for SQLite's URI: mode=rw, mode=ro or immutable=1."""
        self.files = self._disk = RecordFiles(folder)
        self._txn_id = None
        path = database_path(folder)
        self._opened = {path: os.stat(path)}
        quoted = path.replace("%", "%25").replace("?", "%3f").replace("#", "%23")
        self._connection = sqlite3.connect(
            f"file://{quoted}?{access}", uri=True, timeout=0, isolation_level=None, check_same_thread=False
        )
        try:
            self._connection.text_factory = lambda data: data.decode(errors="replace")
            self.query("PRAGMA trusted_schema = OFF")
            self.query("PRAGMA synchronous = NORMAL")
            self.query("SELECT 1 FROM Cache LIMIT 1")
            with suppress(FileNotFoundError):
                self._opened[f"{path}-wal"] = os.stat(f"{path}-wal")
        except BaseException:
            self.close()
            raise

    @property
    def _con(self) -> sqlite3.Connection:
        return self._connection

    def is_stale(self) -> bool:
        """Writes to a removed database or log would succeed, into a file that nobody will see.

        Another process removes the log if ours has dropped SQLite's locks, as any plain read of the file does.
        """
        try:
            return not all(os.path.samestat(status, os.stat(path)) for path, status in self._opened.items())
        except OSError:
            return True

    def is_in_transaction(self) -> bool:
        return self._connection.in_transaction

    def query(self, statement: str, *parameters: object) -> list[Any]:
        return self._connection.execute(statement, parameters).fetchall()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A write transaction that leaves no new file behind when it fails."""
        self.files.last_written = None
        self._unnamed: list[object] = []
        try:
            with self.transact():
                yield
        except Exception as error:
            self.files.remove(self.files.last_written)
            if isinstance(error, diskcache.Timeout) and error.__context__:
                # diskcache calls every failure to begin a timeout; SQLite's own error tells them apart.
                raise error.__context__ from None
            raise
        for name in self._unnamed:
            self.files.remove(name)

    def drop(self, entry_id: str) -> None:
        for rowid, name in self.query("SELECT rowid, filename FROM Cache WHERE key = ?", entry_id):
            self.drop_row(rowid, name)

    def drop_row(self, rowid: int, name: object) -> None:
        """Only inside `writing`. The file goes once the transaction has committed."""
        self.query("DELETE FROM Cache WHERE rowid = ?", rowid)
        self._unnamed.append(name)

    def set_record(self, entry_id: str, record: bytes, index_row: bytes) -> None:
        """Only inside `writing`. diskcache's `set` alone forgets the old file when it is nested."""
        self.drop(entry_id)
        self.set(entry_id, record, tag=index_row)

    def check_integrity(self) -> None:
        ((finding,),) = self.query("PRAGMA integrity_check(1)")
        if finding != "ok":
            error = sqlite3.DatabaseError(finding)
            error.sqlite_errorcode = sqlite3.SQLITE_CORRUPT
            raise error

    def close(self) -> None:
        self._connection.close()


def create_database(directory: str) -> None:
    """Makes diskcache's own tables in a folder that no other process knows yet."""

    class Blank(diskcache.Cache):  # type: ignore[misc]
        # diskcache expands $VARS in the folder's name, so it never gets to see the real one.
        _directory = property(lambda _: directory, lambda _, __: None)

    blank = Blank(os.sep, sqlite_journal_mode="off", sqlite_synchronous=0, sqlite_mmap_size=0, cull_limit=0)
    try:
        # Lets the total size be counted without reading the index rows.
        blank._sql("CREATE INDEX Cache_size ON Cache (size)")
        # Only now, since a log of all the steps above would take many times the database's own space.
        blank.reset("sqlite_journal_mode", "wal")
    finally:
        blank.close()
    descriptor = os.open(os.path.join(directory, DBNAME), os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
