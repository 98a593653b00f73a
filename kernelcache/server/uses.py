"""Notes what jobs say they have used. The nodes of a job all say the same, so most of the work is done once."""

import time

from kernelcache.entries.entry import KERNEL
from kernelcache.events.event import Events
from kernelcache.server.lanes import Lane
from kernelcache.server.served import Served
from kernelcache.storage.local.writes import writes_of

# How far an entry's time of use may lag.
_LAG_SECONDS = 2.0
_REMEMBERED = 50_000


class Uses:
    """Marks entries as used, and counts hits."""

    def __init__(self, served: Served, events: Events) -> None:
        self._served, self._counters = served, events.counters
        # One request at a time has the tables below, and the other threads stay free for lookups.
        self._lane = Lane(1)
        # The writes that have been marked since a moment.
        self._marked: set[str] = set()
        self._marked_since = 0.0
        # The compile time that a hit on each write saves, or None if it is no kernel.
        self._saved: dict[str, float | None] = {}

    async def note(self, entry_ids: list[str], *, as_hits: bool) -> None:
        """Counts those of these entries that are there as used now, or else as hits."""
        mending = self._served.mending
        if as_hits:
            await self._lane.run(lambda: mending(lambda: self._count_hits(entry_ids)))
        else:
            await self._lane.run_shared(" ".join(entry_ids), lambda: mending(lambda: self._mark(entry_ids)))

    def _mark(self, entry_ids: list[str]) -> None:
        if (now := time.monotonic()) - self._marked_since > _LAG_SECONDS:
            self._marked, self._marked_since = set(), now
        writes = writes_of(self._served.store, entry_ids)
        self._served.mark_used([each for each in entry_ids if each in writes and writes[each] not in self._marked])
        self._marked.update(writes.values())

    def _count_hits(self, entry_ids: list[str]) -> None:
        store = self._served.store
        if len(self._saved) > _REMEMBERED:
            self._saved.clear()
        writes = writes_of(store, entry_ids)
        for entry_id, write in writes.items():
            if write not in self._saved:
                kernels = (row.compile_seconds for row in store.rows(entry_id) if row.role == KERNEL)
                self._saved[write] = next(kernels, None)
        saved = [seconds for write in writes.values() if (seconds := self._saved[write]) is not None]
        self._counters.add(disk_hits=len(saved), saved_seconds=sum(saved))
