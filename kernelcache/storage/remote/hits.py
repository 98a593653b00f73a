"""Tells a remote of the hits of a process that runs outside `kernelcache run`, so that `prune` keeps those entries."""

import os
import sys
import time
from contextlib import suppress

from kernelcache.errors import KernelCacheError
from kernelcache.storage.remote import job_lists
from kernelcache.storage.remote.circuit_breaker import CircuitBreaker
from kernelcache.support.locks import Flag, Lock
from kernelcache.support.threads import in_background

# Hits come in bursts, so they are gathered for this long, or until the process ends.
GATHER_SECONDS = 30.0
# A use that the list has from within this time is not written again, so that of many nodes few write.
_FRESH_SECONDS = 3600.0
# The last attempt takes a read and a write. A silent remote ends the wait after one.
_WAITED_TIMEOUTS = 2
# In place of a kind of machine. No prefetch reads such a list.
_MACHINE = "any"


class Hits:
    """The hits on one remote that it has not been told of. Telling is only a help, so no fault of it is reported."""

    def __init__(self, breaker: CircuitBreaker) -> None:
        self._breaker = breaker
        self.reset()

    def reset(self) -> None:
        """Forgets them. A forked child leaves its parent's hits to the parent."""
        self._lock = Lock()
        self._untold: list[str] = []
        self._hurry, self._told = Flag(), Flag()
        self._told.set()

    def add(self, entry_ids: list[str]) -> None:
        """Notes that entries have been used."""
        with self._lock:
            if not self._untold:
                hurry, told = Flag(), Flag()
                if not in_background(lambda: self._tell(hurry, told), "remote"):
                    return
                self._hurry, self._told = hurry, told
            self._untold += entry_ids

    def hurry(self) -> None:
        """Begins to tell the remote now."""
        self._hurry.set()

    def wait(self) -> None:
        """Waits, within a bound, until the remote has been told."""
        self.hurry()
        if not self._breaker.trouble:
            self._told.wait(job_lists.RETRY_SECONDS + _WAITED_TIMEOUTS * self._breaker.timeout)

    def _tell(self, hurry: Flag, told: Flag) -> None:
        hurry.wait(GATHER_SECONDS)
        with self._lock:
            entry_ids, self._untold = self._untold, []
        now = time.time()
        uses = [job_lists.Use(entry_id, 0, now) for entry_id in entry_ids]
        # Each script has a list of its own, so that none grows long.
        job = f"(no run) {os.path.basename(sys.argv[0] if sys.argv else '')}"
        try:
            with suppress(KernelCacheError, OSError):
                if not self._breaker.trouble:
                    self._breaker.in_time(
                        lambda remote: job_lists.add_uses(remote, job, _MACHINE, uses, since=now - _FRESH_SECONDS)
                    )
        finally:
            told.set()
