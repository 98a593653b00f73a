"""Counts the service's misses: one for each kernel that a job looked for and did not get.

That is not one for each 404. A job that takes any compiler's build asks for its own first, then lists the kernel's
other builds, and fetches one. A job with no compiler starts at the listing. So requests that follow each other on one
connection, and are about one kernel, are taken as one lookup.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Hashable

from kernelcache.entries.key import HALF_ID
from kernelcache.entries.run_entries import is_run_data
from kernelcache.events.event import Event, Events
from kernelcache.events.outcomes import MISS

# How long a job gets to come back for another build.
_FOLLOW_UP_SECONDS = 3.0
_MAX_CONNECTIONS = 10_000


class Lookups:
    """Follows each connection's lookups. Its methods are for the event loop's thread."""

    def __init__(self, events: Events) -> None:
        self._events = events
        # The first half of the id that each connection asked about last.
        self._latest: OrderedDict[Hashable, str] = OrderedDict()
        # Misses that a fetch of another build may still turn into hits.
        self._undecided: dict[tuple[Hashable, str], asyncio.TimerHandle] = {}

    def found(self, connection: Hashable, entry_id: str) -> None:
        """Notes that an entry was sent, which is counted where it is read."""
        self._latest.pop(connection, None)
        if timer := self._undecided.pop((connection, entry_id[:HALF_ID]), None):
            timer.cancel()

    def not_found(self, connection: Hashable, entry_id: str, *, has_other_builds: bool) -> None:
        """Notes that an entry was asked for and is not here."""
        kernel = entry_id[:HALF_ID]
        self._note(connection, kernel)
        if is_run_data(kernel):
            return
        if has_other_builds and (connection, kernel) not in self._undecided:
            timer = asyncio.get_running_loop().call_later(_FOLLOW_UP_SECONDS, self._decide, connection, kernel)
            self._undecided[connection, kernel] = timer
        else:
            self._count_miss()

    def listed(self, connection: Hashable, prefix: str, *, is_empty: bool) -> None:
        """Notes a listing. Only one of a kernel's builds is a lookup."""
        if len(prefix) == HALF_ID and not is_run_data(prefix):
            if is_empty and self._latest.get(connection) != prefix:
                self._count_miss()
            self._note(connection, prefix)

    def _note(self, connection: Hashable, kernel: str) -> None:
        self._latest[connection] = kernel
        self._latest.move_to_end(connection)
        if len(self._latest) > _MAX_CONNECTIONS:
            self._latest.popitem(last=False)

    def _decide(self, connection: Hashable, kernel: str) -> None:
        del self._undecided[connection, kernel]
        self._count_miss()

    def _count_miss(self) -> None:
        self._events.emit(Event("", "", MISS, reason="the service compiles nothing"))
