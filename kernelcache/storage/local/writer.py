"""diskcache, cut down to what is safe: bytes only, and no stored settings. A warm start never imports it."""

import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import diskcache
from diskcache.core import DBNAME

from kernelcache.storage.local.record_files import RecordFiles


class Writer(diskcache.Cache):  # type: ignore[misc]
    """diskcache on a connection that is open already, since its own way of opening one writes and waits."""

    # diskcache would take these from the Settings table, which anyone who can write the file controls.
    statistics = 0
    cull_limit = 0
    eviction_policy = "none"

    def __init__(self, connection: sqlite3.Connection, files: RecordFiles) -> None:
        self._connection = connection
        self._disk = files
        self._txn_id = None

    @property
    def _con(self) -> sqlite3.Connection:
        return self._connection

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Holds SQLite's write lock, and commits at the end of the block."""
        try:
            with self.transact():
                yield
        except diskcache.Timeout as timeout:
            # diskcache calls every failure to begin a timeout; SQLite's own error tells them apart.
            raise timeout.__context__ or timeout from None


def create_database(directory: str, indexed: Iterable[str]) -> None:
    """Makes diskcache's own tables in a folder that no other process knows yet, with an index on each expression."""

    class Blank(diskcache.Cache):  # type: ignore[misc]
        # diskcache expands $VARS in the folder's name, so it never gets to see the real one.
        _directory = property(lambda _: directory, lambda _, __: None)

    blank = Blank(os.sep, sqlite_journal_mode="off", sqlite_synchronous=0, sqlite_mmap_size=0, cull_limit=0)
    try:
        # Lets the total size be counted without reading the index rows.
        blank._sql("CREATE INDEX Cache_size ON Cache (size)")
        for number, expression in enumerate(indexed):
            blank._sql(f"CREATE INDEX Cache_expression_{number} ON Cache ({expression})")
        # Only now, since a log of all the steps above would take many times the database's own space.
        blank.reset("sqlite_journal_mode", "wal")
    finally:
        blank.close()
    descriptor = os.open(os.path.join(directory, DBNAME), os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
