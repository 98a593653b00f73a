"""The store as the service uses it. What goes in and what goes out is checked, and counted in the folder."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from kernelcache.entries import record
from kernelcache.entries.record import DamagedRecord, IndexRow, RefusedRecord
from kernelcache.events.counters import counters_for
from kernelcache.settings.settings import Settings
from kernelcache.storage.local.connection import DamagedStore
from kernelcache.storage.local.store import Store
from kernelcache.support.log import warn_once

T = TypeVar("T")

# A listing that takes longer than this is reused, so that pages and scrapes take a tenth of the service's time.
_SLOW_SECONDS = 0.2
_REUSE = 10


class Served:
    """Any method may raise StoreFault."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self.store = store
        self.limit = settings.max_size
        self._signing_key = settings.signing_key
        self._counters = counters_for(store.folder)
        self._listing = threading.Lock()
        self._rows: list[IndexRow] = []
        self._rows_good_until = 0.0

    def get(self, entry_id: str, *, use: bool) -> bytes | None:
        try:
            data = self.mending(lambda: self.store.read(entry_id, touch=use))
            entry = None if data is None else record.decode(data, entry_id)
        except DamagedRecord as damage:
            self._fault("entry", f"entry {entry_id[:8]} in {self.store.place} is not served: {damage}.")
            data = entry = None
        if use:
            self._counters.add(**({"disk_hits": 1, "saved_seconds": entry.compile_seconds} if entry else {"misses": 1}))
        return data and record.sign(data, entry_id, self._signing_key)

    def put(self, entry_id: str, data: bytes) -> bool:
        """Returns whether it was stored, or raises DamagedRecord. A sound entry is never replaced."""
        try:
            entry = record.decode(data, entry_id, self._signing_key)
        except RefusedRecord:
            self._counters.add(refused=1)
            raise
        held, evicted = self.mending(lambda: self.store.put(entry, self.limit, data=data))
        self._counters.add(uploads=held is entry, evictions=evicted)
        return held is entry

    def rows(self) -> list[IndexRow]:
        """Those of a large store may be some seconds old."""
        with self._listing:
            if (started := time.monotonic()) >= self._rows_good_until:
                self._rows = self.mending(lambda: list(self.store.rows()))
                took = time.monotonic() - started
                self._rows_good_until = started + took * _REUSE * (took > _SLOW_SECONDS)
            return self._rows

    def by_target(self) -> list[tuple[str, int, int]]:
        """Each target with its entries and bytes, the largest first."""
        totals: dict[str, tuple[int, int]] = {}
        for row in self.rows():
            count, size = totals.get(row.target, (0, 0))
            totals[row.target] = count + 1, size + row.bytes
        return sorted(((target, *total) for target, total in totals.items()), key=lambda each: -each[2])

    def mending(self, action: Callable[[], T]) -> T:
        """A ruined database is replaced, as in a job."""
        try:
            return action()
        except DamagedStore as damage:
            self._fault("damage", f"{damage}. Starting a new one.")
            self.store.discard(damage)
            return action()

    def _fault(self, topic: str, message: str) -> None:
        self._counters.add(errors=1)
        warn_once((self.store.folder, topic), message)
