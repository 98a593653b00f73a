"""Event: what became of one claim. The counters are sums of these."""

import logging
import os
from collections.abc import Hashable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from kernelcache.entries.entry import KERNEL
from kernelcache.events.counters import RUN_VARIABLE, counters_for
from kernelcache.settings.folder import Folder
from kernelcache.support.imports import late
from kernelcache.support.log import inform, logger, printable, warn_once

if TYPE_CHECKING:
    from kernelcache.events import bypasses
else:
    bypasses = late("kernelcache.events.bypasses")

HIT, MISS, BYPASS = "hit", "miss", "bypass"
MEMORY, DISK, BUNDLE, REMOTE = "memory", "disk", "bundle", "remote"


class Event(NamedTuple):
    """What became of one claim."""

    name: str
    origin: str
    outcome: str
    # Of a hit: where the entry was found.
    tier: str = ""
    # The compile time that a hit avoided, or that a miss took.
    seconds: float = 0.0
    # Why it was bypassed, or why a miss stored nothing. Empty for a hit, and for a miss that was compiled.
    reason: str = ""
    role: str = KERNEL


class Events:
    """Takes the events and the faults of one cache folder, and counts and logs them."""

    def __init__(self, folder: Folder | None) -> None:
        self._folder = folder
        self.counters = counters_for(folder)

    def emit(self, event: Event) -> None:
        """Logs an event, and counts it if it is about a kernel."""
        if event.outcome == BYPASS:
            inform(lambda: printable(f"{event.name} is not cached: {event.reason}"))
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug("kernelcache: %s", printable(repr(event)))
        if event.role != KERNEL:
            return
        if event.tier == MEMORY:
            self.counters.memory_hits += 1
        elif event.outcome == HIT:
            self.counters.add(**{f"{event.tier}_hits": 1}, saved_seconds=event.seconds)
        elif event.outcome == MISS:
            self.counters.add(misses=1, compiles=0 if event.reason else 1, compile_seconds=event.seconds)
        else:
            self.counters.add(bypassed=1)
            if RUN_VARIABLE in os.environ:
                # The import fails where no file can be opened.
                with suppress(OSError):
                    bypasses.note(bypasses.Bypass(event.name, event.origin, event.reason))

    def fault(self, topic: Hashable, message: str) -> None:
        """Counts a fault that was worked around, and warns of the first on each topic."""
        self.counters.add(errors=1)
        warn_once((self._folder, topic), message)
