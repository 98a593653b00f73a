"""A store's one connection in this process: made on demand, reopened when stale, never waited on for long."""

import atexit
import errno
import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from kernelcache.entries.versions import FORMAT_VERSION
from kernelcache.errors import DamagedRecord, KernelCacheError
from kernelcache.settings.folder import Folder, can_write, remove_tree
from kernelcache.storage.local.database import BY_NAME, BY_NAME_AND_TARGET, Database, database_path
from kernelcache.storage.local.record_files import STORE_NAME
from kernelcache.support import forks
from kernelcache.support.imports import late
from kernelcache.support.limits import descriptor_shortage
from kernelcache.support.locks import Lock

if TYPE_CHECKING:
    from kernelcache.storage.local import writer
else:
    writer = late("kernelcache.storage.local.writer")

T = TypeVar("T")

# A healthy writer holds the database for a millisecond, so one that holds it this long is stopped.
BUSY_SECONDS = 3.0
# Another process may evict an entry, or clear the store, under any call. A real fault comes back each time.
_TRIES = 4
_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CONSTRAINT, sqlite3.SQLITE_MISMATCH)
# SQLite has one code for all other errors. Only these among them say that the database is not ours.
_WRONG_SCHEMA = ("no such table", "no such column", "has no column", "cannot modify", "unsupported file format")
_READ_WRITE, _READ_ONLY, _SNAPSHOT = "mode=rw", "mode=ro", "immutable=1"


class StoreFault(KernelCacheError):
    """The store cannot do what was asked. The message names the cause."""


class DamagedStore(StoreFault):
    """The database is beyond use. `identity` tells that file from one that has since replaced it."""

    def __init__(self, message: str, identity: object) -> None:
        super().__init__(message)
        self.identity = identity


class Connection:
    """Runs reads and writes on one database, for any thread. Each may raise StoreFault."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._path = database_path(folder)
        self._directory = os.path.dirname(self._path)
        self._database: Database | None = None
        self._access = _READ_WRITE
        self._mutex = Lock()
        self._in_use = False
        # For reading and for writing: after one wait has run out, no other is begun until that works again.
        self._gave_up = {False: False, True: False}

    def read(self, action: Callable[[Database], T], absent: T) -> T:
        """Runs `action`. Where there is no store yet it returns `absent`, and creates nothing."""

        def attempt() -> T:
            database = self._open(writing=False)
            return absent if database is None else action(database)

        return self._run(attempt, writing=False)

    def write(self, action: Callable[[Database], T]) -> T:
        """Runs `action` in one transaction. It may run more than once."""

        def attempt() -> T:
            database = self._open(writing=True)
            if database is None:
                raise FileNotFoundError(errno.ENOENT, "it was removed")
            return database.write(action)

        return self._run(attempt, writing=True)

    def discard(self, damaged: DamagedStore | None = None) -> None:
        """Deletes the store, or only the damaged one. It needs no database and no free space."""
        doomed = os.path.join(self.folder.root, f"old-{os.urandom(8).hex()}")

        def move_aside() -> None:
            self._close()
            if damaged is None or damaged.identity == self._identity():
                self.folder.check_owner()
                os.rename(self._directory, doomed)

        try:
            self._exclusively(move_aside)
        except FileNotFoundError:
            return
        except OSError as error:
            raise self.fault(error) from error
        remove_tree(doomed)
        if os.path.lexists(doomed) and not damaged:
            raise StoreFault(f"the entries are gone, but this user cannot delete all of {doomed}")

    def close(self) -> None:
        """Closes the database until its next use. That folds its log into it, so that a copy of the folder is whole."""
        with forks.no_fork():
            taken: list[bool] = []
            try:
                # Through `map`, no interrupt can land between taking the lock and noting that.
                taken += map(self._mutex.acquire, [True], [BUSY_SECONDS])
                if taken[0] and not self._in_use:
                    self._close()
            finally:
                if taken == [True]:
                    self._mutex.release()

    def _exclusively(self, action: Callable[[], T]) -> T:
        # Not a context manager: a KeyboardInterrupt can land inside one that is written in Python, and skip its exit.
        with forks.no_fork(), self._mutex:
            if self._in_use:
                raise StoreFault("a signal handler used the cache while the code that it interrupted was using it")
            try:
                self._in_use = True
                return action()
            finally:
                self._in_use = False
                # Ctrl-C can land between the start of a transaction and the code that would end it.
                if self._access == _SNAPSHOT or (self._database is not None and self._database.is_in_transaction()):
                    self._close()

    def _run(self, attempt: Callable[[], T], writing: bool) -> T:
        deadline = time.monotonic() + (0 if self._gave_up[writing] else BUSY_SECONDS)
        pause, tries = 0.0005, _TRIES
        while True:
            try:
                result = self._exclusively(attempt)
                self._gave_up[writing] = False
                return result
            except DamagedRecord:
                if not (tries := tries - 1):
                    raise
                continue
            except (OSError, sqlite3.Error) as error:
                if _code(error) not in _BUSY:
                    self._exclusively(self._close)
                    if not (tries := tries - 1):
                        raise self.fault(error) from error
                    continue
            if time.monotonic() >= deadline:
                self._gave_up[writing] = True
                raise StoreFault(
                    f"the store in {self.folder.path} has been locked for {BUSY_SECONDS:g} s, "
                    "probably by a stopped process"
                )
            # Sleeping outside the mutex lets this process's other threads read meanwhile.
            time.sleep(pause)
            pause = min(pause * 2, 0.02)

    def _open(self, writing: bool) -> Database | None:
        if self._is_stale() or (writing and self._access != _READ_WRITE):
            self._close()
        if self._database is not None:
            return self._database
        self.folder.check_owner()
        try:
            os.lstat(self._directory)
        except FileNotFoundError:
            # A store of the old layout is only ever emptied.
            if not writing or self.folder.layout != FORMAT_VERSION:
                return None
            self._create()
        writable = can_write(self._directory) and os.access(self._path, os.W_OK)
        if writing and not writable and os.path.isfile(self._path):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        accesses = [_READ_WRITE if writable else _READ_ONLY]
        if not writing:
            # A full or read-only disk has no room for SQLite's shared memory. A snapshot needs none.
            accesses.append(_SNAPSHOT)
            if not writable and not os.path.exists(self._path + "-wal"):
                del accesses[0]
        for access in accesses:
            self._access = access
            try:
                _opened.add(self)
                self._database = Database(self.folder, access)
                break
            except sqlite3.Error as error:
                if access == accesses[-1] or _code(error) in _BUSY or _is_damage(error):
                    raise
        if self._is_stale():
            # It was replaced while SQLite opened its three files, so they may not belong together.
            raise FileNotFoundError(errno.ENOENT, "it was removed")
        return self._database

    def _create(self) -> None:
        """Makes the store. Of any number of racing processes one rename wins, and all open a finished database."""
        draft = self.folder.make(f"new-{os.urandom(8).hex()}")
        try:
            writer.create_database(draft, (BY_NAME, BY_NAME_AND_TARGET))
            self.folder.share(os.path.join(draft, os.path.basename(self._path)))
            os.rename(draft, os.path.join(self.folder.root, STORE_NAME))
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        finally:
            remove_tree(draft)

    def _is_stale(self) -> bool:
        return self._database is not None and self._database.is_stale()

    def _identity(self) -> object:
        try:
            status = os.lstat(self._path)
        except OSError:
            return None
        return self._path, status.st_ino, status.st_mtime_ns

    def fault(self, error: Exception) -> StoreFault:
        """Names the cause of an error from the disk or from SQLite."""
        if not _is_damage(error) and (shortage := descriptor_shortage(error)):
            return StoreFault(f"the store in {self.folder.path} cannot be used: {shortage}")
        cause = getattr(error, "strerror", None) or error
        if not _is_damage(error) and self.folder.is_full():
            return StoreFault(f"the disk that holds {self.folder.path} is full ({cause})")
        if getattr(error, "errno", None) in (errno.EACCES, errno.EPERM, errno.EROFS):
            return StoreFault(f"the store in {self.folder.path} is read-only or closed to this user ({cause})")
        identity = self._identity()
        lost = not isinstance(error, PermissionError) and not os.path.isfile(self._path)
        # A snapshot can see another process's half-finished write, which is no damage.
        corrupt = _is_damage(error) and (self._access != _SNAPSHOT or not can_write(self._directory))
        if corrupt or (lost and os.path.lexists(self._directory)):
            return DamagedStore(f"the database in {self.folder.path} is damaged ({cause})", identity)
        return StoreFault(f"the store in {self.folder.path} cannot be used: {cause}")

    def _close(self) -> None:
        database, self._database = self._database, None
        if database is not None:
            with suppress(sqlite3.Error):
                database.close()
        _opened.discard(self)


def _close_before_fork() -> None:
    """Closes every database, as a connection that crosses a fork loses writes silently."""
    for connection in list(_opened):
        connection._close()


def _close_at_exit() -> None:
    for connection in list(_opened):
        connection.close()


_opened: set[Connection] = set()
forks.no_fork.when_empty.append(_close_before_fork)
atexit.register(_close_at_exit)


def _is_damage(error: Exception) -> bool:
    if _code(error) == sqlite3.SQLITE_ERROR:
        return any(words in str(error) for words in _WRONG_SCHEMA)
    return _code(error) in _DAMAGED


def _code(error: Exception) -> int:
    """Returns SQLite's primary result code, or 0 for any other error."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
