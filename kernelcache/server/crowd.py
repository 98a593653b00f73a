"""Tells whether a fleet is using the service. Its answers then say so, and jobs wait longer for the next one."""

import time
from collections import OrderedDict

from kernelcache.entries.run_entries import HEARTBEAT_PREFIX

# So many requests under way, as when a job starts. Or so many runs under way, which may all end at once.
MANY_REQUESTS, MANY_RUNS = 100, 50
# A run is heard from more often than this.
_RUN_SECONDS = 900.0
# By then the runs that made a rush of requests have all been heard from.
_RUSH_SECONDS = 60.0


class Crowd:
    """Counts requests and runs. It is for the event loop's thread."""

    def __init__(self) -> None:
        self._requests = 0
        self._crowded_until = 0.0
        # When each of the latest runs was heard from, the earliest first.
        self._heard: OrderedDict[str, float] = OrderedDict()

    def begin_request(self) -> None:
        """Counts a request as under way."""
        self._requests += 1
        if self._requests >= MANY_REQUESTS:
            self._crowded_until = time.monotonic() + _RUSH_SECONDS

    def end_request(self) -> None:
        """Counts a request as over."""
        self._requests -= 1

    def note_upload(self, entry_id: str) -> None:
        """Counts a heartbeat's run as under way."""
        if entry_id.startswith(HEARTBEAT_PREFIX):
            self._heard.pop(entry_id, None)
            self._heard[entry_id] = time.monotonic()
            if len(self._heard) > MANY_RUNS:
                self._heard.popitem(last=False)

    def is_there(self) -> bool:
        """Whether there have lately been many requests at once, or many runs."""
        if time.monotonic() < self._crowded_until:
            return True
        return len(self._heard) == MANY_RUNS and time.monotonic() - next(iter(self._heard.values())) < _RUN_SECONDS
