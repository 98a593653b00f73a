"""A remote as the command line sees it: listed, and copied to and from in parallel. Faults raise."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from kernelcache.entries.entry import TUNING, Entry, supersedes
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.record import Record, decode
from kernelcache.entries.selection import Filter
from kernelcache.errors import ArgumentError, DamagedRecord, RefusedRecord, UnreadableRecord
from kernelcache.events.counters import counters_for
from kernelcache.settings.address import FOLDER, Address
from kernelcache.settings.settings import Settings
from kernelcache.storage.local.store import Store
from kernelcache.storage.remote.backend import Listed, Refusal, RemoteFault, open_remote
from kernelcache.storage.upkeep import check_room
from kernelcache.workflows.needs import ids_needed

T = TypeVar("T")
R = TypeVar("R")
Progress = Callable[[Iterable[Any], str, int], Iterable[Any]]

# Transfers wait on the network, so the number of cores does not matter.
DEFAULT_JOBS = 8
# Headers are small, so more of them are read at once.
_HEADER_READERS = 32


class Copied(NamedTuple):
    """How many entries were copied, how many were there already, and which failed."""

    copied: int
    present: int
    # The id and the cause.
    failed: list[tuple[str, str]]


class RemoteEntries:
    """The entries of one remote, listed once."""

    def __init__(self, address: Address, settings: Settings, progress: Progress, jobs: int = DEFAULT_JOBS) -> None:
        self.place = str(address)
        # The token is for KERNELCACHE_REMOTE's host, if that is set, and no other gets to see it.
        if settings.remote is None or settings.remote[:2] == address[:2]:
            address = address.with_token(settings.remote_token)
        self._remote = open_remote(address, settings.remote_timeout)
        self._settings = settings
        self._progress = progress
        self._jobs = jobs

    @property
    def knows_uses(self) -> bool:
        """Whether a row's time is that of its last use, as at the service. Elsewhere it is that of its upload."""
        return any(each.index_row is not None for each in self._listed.values())

    def ids(self, prefix: str = "") -> list[str]:
        """Lists the ids that start with `prefix`."""
        return [entry_id for entry_id in self._listed if entry_id.startswith(prefix)]

    def usage(self) -> tuple[int, int]:
        """Counts the entries, and the bytes of their records."""
        return len(self._listed), sum(each.bytes for each in self._listed.values())

    def rows(self) -> list[IndexRow]:
        """Describes every entry, which may read its header."""
        return self.described(self.select(Filter()))

    def get(self, entry_id: str) -> Record | None:
        """Fetches one checked record, or raises DamagedRecord."""
        data = self._remote.get(entry_id, use=False)
        return None if data is None else decode(data, entry_id, self._settings.signing_key)

    def describe(self, row: IndexRow) -> Entry | None:
        """Returns the entry of one of its rows, with no files."""
        return self._remote.describe(row.id, row.format)

    def select(self, wanted: Filter) -> list[IndexRow]:
        """Lists the entries that match. The rows may be blank, unless the filter needed their headers."""
        by_age = Filter(older_than=wanted.older_than, newer_than=wanted.newer_than)
        rows = by_age.select(self._remote.row(each, fetch=False) for each in self._listed.values())
        return rows if wanted == by_age else wanted.select(self.described(rows))

    def described(self, rows: list[IndexRow]) -> list[IndexRow]:
        """Fills in the rows that are blank."""

        def filled(row: IndexRow) -> IndexRow:
            return row if row.created else self._remote.row(self._listed[row.id])

        return self._each(filled, rows, "Reading", max(self._jobs, _HEADER_READERS))

    def check_exists(self) -> None:
        """Raises RemoteFault for a missing folder, so that a mistyped one does not pass for an empty remote."""
        if self._remote.address.scheme == FOLDER and not os.path.isdir(self.place):
            raise RemoteFault(f"there is no folder {self.place}")

    def check_writable(self) -> None:
        """Raises ArgumentError if the settings forbid changing the remote."""
        if self._settings.remote_read_only:
            raise ArgumentError(f"KERNELCACHE_REMOTE_READ_ONLY is set, so {self.place} is not changed")

    def remove(self, entry_ids: Collection[str]) -> None:
        """Removes entries."""
        self.check_writable()
        self._remote.remove(entry_ids)

    def sweep(self) -> None:
        """Deletes what killed writers left behind."""
        self.check_writable()
        self._remote.sweep()

    def push(self, store: Store, ids: list[str], read: Callable[[str], Record | None] | None = None) -> Copied:
        """Uploads entries of the store, or of `read`. What is there is checked, and replaced if bad or superseded."""
        self.check_writable()
        self._remote.probe()
        signing_key = self._settings.signing_key

        def send(entry_id: str) -> bool:
            there, is_bad = None, False
            try:
                if (data := self._remote.get(entry_id, use=False, scratch=store.folder.scratch)) is not None:
                    there = decode(data, entry_id, signing_key).entry
            except UnreadableRecord:
                raise
            except DamagedRecord:
                is_bad = True
            if there and there.role != TUNING:
                return False
            if (record := (read or store.get)(entry_id)) is None:
                raise DamagedRecord("it has just been removed")
            if there and not supersedes(record.entry, there):
                return False
            sent = self._remote.upload(record, signing_key, replace=is_bad or there is not None)
            if is_bad and not sent:
                raise Refusal("the service keeps a copy that is not signed with this key; give it the key too")
            counters_for(store.folder).add(uploads=sent)
            return sent

        return self._copy(send, ids, "Pushing")

    def pull(self, store: Store, wanted: Filter) -> Copied:
        """Copies the entries that match into the store, and then those that their recipes need."""
        self.check_exists()
        rows, limit, counters = self.select(wanted), self._settings.max_size, counters_for(store.folder)
        check_room(sum(row.bytes for row in rows), limit)

        labels: list[Mapping[str, str]] = []

        def fetch(entry_id: str) -> bool:
            with suppress(DamagedRecord):
                if (held := store.get(entry_id, use=True)) and held.entry.role != TUNING:
                    labels.append(held.entry.labels)
                    return False
            if (data := self._remote.get(entry_id, use=False, scratch=store.folder.scratch)) is None:
                raise DamagedRecord("it is damaged, or has just been removed")
            try:
                record = decode(data, entry_id, self._settings.signing_key)
            except RefusedRecord:
                counters.add(refused=1)
                raise
            labels.append(record.entry.labels)
            stored = store.put(record, limit)
            counters.add(evictions=stored.evicted)
            return stored.is_new

        ids = [row.id for row in rows]
        first = self._copy(fetch, ids, "Pulling")
        if not (needed := sorted(ids_needed(labels).intersection(self._listed).difference(ids))):
            return first
        second = self._copy(fetch, needed, "Pulling headers")
        return Copied(first.copied + second.copied, first.present + second.present, first.failed + second.failed)

    @cached_property
    def _listed(self) -> dict[str, Listed]:
        return self._remote.entries()

    def _copy(self, copy: Callable[[str], bool], ids: list[str], description: str) -> Copied:
        """Copies each entry. It goes on past a bad one, but not past a remote that is gone."""

        def attempt(entry_id: str) -> bool | str:
            try:
                return copy(entry_id)
            except (DamagedRecord, Refusal) as error:
                return str(error)

        results = self._each(attempt, ids, description, self._jobs)
        counts = Counter(results)
        failed = [(entry_id, cause) for entry_id, cause in zip(ids, results) if isinstance(cause, str)]
        return Copied(counts[True], counts[False], failed)

    def _each(self, function: Callable[[T], R], items: Sequence[T], description: str, jobs: int) -> list[R]:
        pool = ThreadPoolExecutor(jobs, "kernelcache-remote")
        try:
            return list(self._progress(pool.map(function, items), description, len(items)))
        finally:
            pool.shutdown(cancel_futures=True)
