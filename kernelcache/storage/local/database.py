"""The store's SQLite database, which has diskcache's tables. Opening it only reads."""

import os
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from kernelcache.entries.run_entries import PIN_PREFIX, ROLES_BY_PREFIX
from kernelcache.settings.folder import Folder
from kernelcache.storage.local.hints import Hints
from kernelcache.storage.local.record_files import STORE_NAME, Draft, RecordFiles
from kernelcache.support.blob import Blob
from kernelcache.support.imports import late

if TYPE_CHECKING:
    from kernelcache.storage.local import writer
else:
    writer = late("kernelcache.storage.local.writer")

T = TypeVar("T")

# Expressions that the database has an index on: an index row's first bytes, up to its "target" or its "toolchain".
BY_NAME = "substr(tag, 2, instr(tag, x'a6746172676574') - 2)"
BY_NAME_AND_TARGET = "substr(tag, 2, instr(tag, x'a9746f6f6c636861696e') - 2)"
# True of every row that kernelcache wrote.
OURS = "(typeof(key) = 'text' AND length(key) = 64 AND key NOT GLOB '*[^0-9a-f]*' AND raw IS 1)"
# True of the rows of run data, which the index on keys finds.
RUN_DATA = "({})".format(" OR ".join(f"key BETWEEN '{prefix}' AND '{prefix}g'" for prefix in ROLES_BY_PREFIX))
# Rows for each query or transaction in long work, so that no job waits behind it.
BATCH = 200
# The `store_time` of a row that eviction has found to be pinned, which puts it behind the whole queue.
PARKED = 1e18
_SUMS = "SELECT COUNT(*) AS count, TOTAL(size) AS size FROM Cache"


def database_path(folder: Folder) -> str:
    """Returns the path of a folder's database."""
    return os.path.join(folder.root, STORE_NAME, "cache.db")


class Database:
    """One connection, which never waits. The caller keeps threads apart and does the waiting."""

    def __init__(self, folder: Folder, access: str) -> None:
        """`access` is a query for SQLite's URI: mode=rw, mode=ro or immutable=1."""
        self.files = RecordFiles(folder)
        self._hints = Hints(folder)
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
        """Whether the database or its log has been removed. Writes would then go into a file that nobody will see.

        Another process removes the log if ours has dropped SQLite's locks, as any plain read of the file does.
        """
        try:
            return not all(os.path.samestat(status, os.stat(path)) for path, status in self._opened.items())
        except OSError:
            return True

    def is_in_transaction(self) -> bool:
        """Whether a transaction has begun and not ended."""
        return self._connection.in_transaction

    def query(self, statement: str, *parameters: object) -> list[Any]:
        """Runs a statement, and returns all of its rows."""
        return self._connection.execute(statement, parameters).fetchall()

    def cursor(self, statement: str, *parameters: object) -> sqlite3.Cursor:
        """Runs a statement whose rows may not all be needed. The caller closes the cursor."""
        return self._connection.execute(statement, parameters)

    def get_record(self, entry_id: str, use: bool) -> Blob | None:
        """Returns an entry's record, unchecked. With `use`, it counts as recently used, and gets a hint."""
        for mode, name in self.query("SELECT mode, filename FROM Cache WHERE key = ? AND raw = 1", entry_id):
            record = self.files.fetch(mode, name, use)
            if use:
                self._hints.note(entry_id, name)
            return record
        return None

    def file_names(self, entry_id: str) -> list[object]:
        """Lists the file name of an entry, if it is there. Each write of it has another."""
        return [name for (name,) in self.query("SELECT filename FROM Cache WHERE key = ?", entry_id)]

    def usage(self) -> tuple[int, int]:
        """Counts the entries but for run data, and the bytes of their records."""
        ((count, size),) = self.query(
            "SELECT whole.count - runs.count, whole.size - runs.size "
            f"FROM ({_SUMS}) AS whole, ({_SUMS} WHERE {RUN_DATA}) AS runs"
        )
        return count, int(size)

    def write(self, action: Callable[["Database"], T]) -> T:
        """Runs `action` in a write transaction, which leaves no new file in the store when it fails."""
        self._writer = writer.Writer(self._connection, self.files)
        self.files.moved = None
        self._unnamed: list[object] = []
        try:
            with self._writer.transaction():
                result = action(self)
        except Exception:
            self.files.move_back()
            raise
        for name in self._unnamed:
            self.files.remove(name)
        return result

    def drop(self, entry_id: str) -> None:
        """Inside `write`, removes an entry."""
        for rowid, name in self.query("SELECT rowid, filename FROM Cache WHERE key = ?", entry_id):
            self.drop_row(rowid, entry_id, name)
            if entry_id.startswith(PIN_PREFIX):
                # Eviction parks again those that another pin holds, and places the others by their last use.
                self.query("UPDATE Cache SET store_time = 0 WHERE store_time = ?", PARKED)

    def drop_row(self, rowid: int, entry_id: str, name: object) -> None:
        """Inside `write`, removes a row. Its file goes once the transaction has committed."""
        self._hints.forget(entry_id)
        self.query("DELETE FROM Cache WHERE rowid = ?", rowid)
        self._unnamed.append(name)

    def set_record(self, entry_id: str, draft: Draft, index_row: bytes) -> None:
        """Inside `write`, adds or replaces an entry."""
        # diskcache's `set` alone forgets the old file when it is nested.
        self.drop(entry_id)
        self._writer.set(entry_id, draft, tag=index_row)

    def check_integrity(self) -> None:
        """Raises sqlite3.DatabaseError if SQLite finds the database unsound."""
        ((finding,),) = self.query("PRAGMA integrity_check(1)")
        if finding != "ok":
            error = sqlite3.DatabaseError(finding)
            error.sqlite_errorcode = sqlite3.SQLITE_CORRUPT
            raise error

    def close(self) -> None:
        """Closes the connection, which rolls back any open transaction."""
        self._connection.close()
