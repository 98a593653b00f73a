"""The store's SQLite database, which has diskcache's tables. Opening it only reads."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from kernelcache.settings.folder import Folder
from kernelcache.storage.local.record_files import STORE_NAME, RecordFiles
from kernelcache.support.imports import late

if TYPE_CHECKING:
    from kernelcache.storage.local import writer
else:
    writer = late("kernelcache.storage.local.writer")


def database_path(folder: Folder) -> str:
    return os.path.join(folder.root, STORE_NAME, "cache.db")


class Database:
    """One connection, which never waits. The caller keeps threads apart and does the waiting."""

    def __init__(self, folder: Folder, access: str) -> None:
        """`access` is a query for SQLite's URI: mode=rw, mode=ro or immutable=1."""
        self.files = RecordFiles(folder)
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

    def get_record(self, entry_id: str, touch: bool) -> bytes | None:
        for mode, name in self.query("SELECT mode, filename FROM Cache WHERE key = ? AND raw = 1", entry_id):
            return self.files.fetch(mode, name, touch)
        return None

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A write transaction that leaves no new file behind when it fails."""
        self._writer = writer.Writer(self._connection, self.files)
        self.files.last_written = None
        self._unnamed: list[object] = []
        try:
            with self._writer.transaction():
                yield
        except Exception:
            self.files.remove(self.files.last_written)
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
        self._writer.set(entry_id, record, tag=index_row)

    def check_integrity(self) -> None:
        ((finding,),) = self.query("PRAGMA integrity_check(1)")
        if finding != "ok":
            error = sqlite3.DatabaseError(finding)
            error.sqlite_errorcode = sqlite3.SQLITE_CORRUPT
            raise error

    def close(self) -> None:
        self._connection.close()
