"""A remote as the command line sees it: listed, and copied to and from in parallel. Faults raise."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from kernelcache.entries import record
from kernelcache.entries.record import DamagedRecord, IndexRow, RefusedRecord
from kernelcache.entries.selection import Filter
from kernelcache.errors import ArgumentError
from kernelcache.events.counters import counters_for
from kernelcache.settings.address import FOLDER, Address
from kernelcache.settings.settings import Settings
from kernelcache.storage.local.store import Store
from kernelcache.storage.remote.backend import Listed, Refusal, RemoteFault, open_remote
from kernelcache.storage.upkeep import check_room

T = TypeVar("T")
R = TypeVar("R")
Progress = Callable[[Iterable[Any], str, int], Iterable[Any]]

# Transfers wait on the network, so the number of cores does not matter.
DEFAULT_JOBS = 8


class Copied(NamedTuple):
    copied: int
    present: int
    # The id and the cause.
    failed: list[tuple[str, str]]


class RemoteEntries:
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
        """Only the service does. Elsewhere a row's time is that of its upload."""
        return any(each.index_row is not None for each in self._listed.values())

    def ids(self, prefix: str = "") -> list[str]:
        return [entry_id for entry_id in self._listed if entry_id.startswith(prefix)]

    def usage(self) -> tuple[int, int]:
        return len(self._listed), sum(each.bytes for each in self._listed.values())

    def rows(self) -> list[IndexRow]:
        return self.described(self.select(Filter()))

    def select(self, wanted: Filter) -> list[IndexRow]:
        """Fetches records only if the filter asks what they are, so the rows may be blank."""
        by_age = Filter(older_than=wanted.older_than, newer_than=wanted.newer_than)
        rows = by_age.select(self._remote.row(each, fetch=False) for each in self._listed.values())
        return rows if wanted == by_age else wanted.select(self.described(rows))

    def described(self, rows: list[IndexRow]) -> list[IndexRow]:
        return self._each(lambda row: row if row.created else self._remote.row(self._listed[row.id]), rows, "Reading")

    def check_exists(self) -> None:
        """A mistyped folder must not pass for an empty remote."""
        if self._remote.address.scheme == FOLDER and not os.path.isdir(self.place):
            raise RemoteFault(f"there is no folder {self.place}")

    def check_writable(self) -> None:
        if self._settings.remote_read_only:
            raise ArgumentError(f"KERNELCACHE_REMOTE_READ_ONLY is set, so {self.place} is not changed")

    def remove(self, entry_ids: Collection[str]) -> None:
        self.check_writable()
        self._remote.remove(entry_ids)

    def sweep(self) -> None:
        self.check_writable()
        self._remote.sweep()

    def push(self, store: Store, ids: list[str], read: Callable[[str], bytes | None] | None = None) -> Copied:
        """What is already there is checked, and replaced if it is bad. `read` gives records in the store's place."""
        self.check_writable()
        self._remote.probe()
        signing_key = self._settings.signing_key

        def send(entry_id: str) -> bool:
            replace = False
            try:
                if (there := self._remote.get(entry_id, use=False)) is not None:
                    record.decode(there, entry_id, signing_key)
                    return False
            except DamagedRecord:
                replace = True
            if (data := read(entry_id) if read else store.read(entry_id, touch=False)) is None:
                raise DamagedRecord("it has just been removed")
            record.decode(data, entry_id)
            sent = self._remote.put(entry_id, record.sign(data, entry_id, signing_key), replace=replace)
            if replace and not sent:
                raise Refusal("the service keeps a copy that is not signed with this key; give it the key too")
            counters_for(store.folder).add(uploads=sent)
            return sent

        return self._copy(send, ids, "Pushing")

    def pull(self, store: Store, wanted: Filter) -> Copied:
        self.check_exists()
        rows, limit, counters = self.select(wanted), self._settings.max_size, counters_for(store.folder)
        check_room(sum(row.bytes for row in rows), limit)

        def fetch(entry_id: str) -> bool:
            with suppress(DamagedRecord):
                if store.get(entry_id):
                    return False
            if (data := self._remote.get(entry_id, use=False)) is None:
                raise DamagedRecord("it is damaged, or has just been removed")
            try:
                entry = record.decode(data, entry_id, self._settings.signing_key)
            except RefusedRecord:
                counters.add(refused=1)
                raise
            held, evicted = store.put(entry, limit, data=data)
            counters.add(evictions=evicted)
            return held is entry

        return self._copy(fetch, [row.id for row in rows], "Pulling")

    @cached_property
    def _listed(self) -> dict[str, Listed]:
        return {each.id: each for each in self._remote.list()}

    def _copy(self, copy: Callable[[str], bool], ids: list[str], description: str) -> Copied:
        """Goes on past a bad entry, but not past a remote that is gone."""

        def attempt(entry_id: str) -> bool | str:
            try:
                return copy(entry_id)
            except (DamagedRecord, Refusal) as error:
                return str(error)

        results = self._each(attempt, ids, description)
        counts = Counter(results)
        failed = [(entry_id, cause) for entry_id, cause in zip(ids, results) if isinstance(cause, str)]
        return Copied(counts[True], counts[False], failed)

    def _each(self, function: Callable[[T], R], items: Sequence[T], description: str) -> list[R]:
        pool = ThreadPoolExecutor(self._jobs, "kernelcache-remote")
        try:
            return list(self._progress(pool.map(function, items), description, len(items)))
        finally:
            pool.shutdown(cancel_futures=True)
