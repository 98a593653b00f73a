"""The local store as a tier of a cache."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TypeVar

from kernelcache.entries.entry import is_streamed
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.record import Check, Record
from kernelcache.errors import DamagedRecord
from kernelcache.events.event import DISK, Events
from kernelcache.settings.folder import Folder
from kernelcache.storage.local.connection import StoreFault
from kernelcache.storage.local.opening import store_in
from kernelcache.storage.local.store import Store, Stored

T = TypeVar("T")


class LocalTier:
    """The Tier on this machine's disk. This is the one place where a fault of the store becomes a warning."""

    kind = DISK

    def __init__(self, folder: Folder, limit: int, events: Events, check: Check) -> None:
        self.place = folder.path
        self.store = store_in(folder, user=self)
        self._limit = limit
        self._events = events
        self._check = check

    def get(self, entry_id: str, *, use: bool, insist: bool) -> Record | None:
        """Returns a checked record, or raises DamagedRecord."""
        hinted = self.store.get_by_hint(entry_id) if use else None
        record = hinted or self.guarded(lambda store: store.get(entry_id, use=use), None)
        return record and self._check(record)

    def mark_used(self, entry_ids: Collection[str]) -> None:
        """Counts those of these entries that are there as used, so that they are evicted last."""
        self.guarded(lambda store: store.mark_used(entry_ids), None, report=False)

    def dated_ids(self, prefix: str, *, insist: bool) -> list[tuple[float, str]]:
        """Lists the ids with a prefix, each after the time when it was compiled."""
        return [(row.created, row.id) for row in self.rows(prefix)]

    def rows_near(self, wanted: IndexRow, *, widely: bool) -> list[IndexRow]:
        """Lists a bounded number of entries, those with the same name first of all."""
        return self.guarded(lambda store: store.rows_like(wanted), list[IndexRow](), report=False)

    def rows(self, prefix: str = "") -> list[IndexRow]:
        """Lists the entries whose ids start with `prefix`."""
        return self.guarded(lambda store: list(store.rows(prefix)), list[IndexRow](), report=False)

    def put(self, record: Record, *, replace: bool) -> Record:
        """Stores a record, and returns the one that is now there."""
        stored = self.guarded(
            lambda store: store.put(record, self._limit, replace=replace, check=self._check), Stored(record, False)
        )
        if stored.evicted:
            self._events.counters.add(evictions=stored.evicted)
        if stored.is_new and is_streamed(record.entry):
            # Read from the store from now on, so that the temporary copy can go.
            with suppress(DamagedRecord):
                return self.get(record.entry.id, use=False, insist=False) or record
        return stored.record

    def remove(self, entry_ids: Collection[str] | None) -> None:
        """Removes these entries. Given None it removes all, and raises StoreFault if it cannot."""
        if entry_ids is None:
            self.store.discard()
        else:
            self.guarded(lambda store: store.remove(entry_ids), None)

    def close(self) -> None:
        """Closes the database until its next use."""
        self.store.close()

    def guarded(self, action: Callable[[Store], T], otherwise: T, *, report: bool = True) -> T:
        """Runs `action`, in a new store if this one is ruined. Returns `otherwise` if the store cannot be used."""
        try:
            return self.store.mending(lambda: action(self.store), self._events)
        except StoreFault as fault:
            if report:
                advice = "" if "KERNELCACHE_" in str(fault) else "; see KERNELCACHE_DIR"
                self._events.fault("store", f"{fault}. New kernels may be kept in memory only{advice}.")
            return otherwise
