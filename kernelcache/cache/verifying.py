"""The cache's side of `run --verify`: what would hit is set aside, built again, and compared.

Each process does that for itself and takes no lock, as an entry may be right for one rank and wrong for another. Its
memory then holds only its own builds, which hit as usual.
"""

import os
import time
from typing import TYPE_CHECKING

from kernelcache.cache.query import Query
from kernelcache.cache.tiers import Tiers
from kernelcache.entries.entry import KERNEL, REHEARSED, TUNING, Entry
from kernelcache.events.comparisons import (
    DIFFERENT,
    NOT_BUILT,
    NOT_COMPARED,
    NOT_REPEATABLE,
    SAME,
    VERIFY_VARIABLE,
    Comparison,
)
from kernelcache.support.imports import late

if TYPE_CHECKING:
    from kernelcache.entries import file_diff
else:
    file_diff = late("kernelcache.entries.file_diff")


def is_under_way() -> bool:
    """Whether `run --verify` started this process."""
    return bool(os.environ.get(VERIFY_VARIABLE))


class SetAside:
    """An entry that would have hit, from its lookup until a new build is compared with it."""

    def __init__(self, tiers: Tiers, query: Query, stored: Entry) -> None:
        self._tiers, self._query, self.stored = tiers, query, stored
        self._started = time.perf_counter()
        self.give_up(NOT_BUILT)

    def seconds(self) -> float:
        """Returns how long the new build has taken so far."""
        return time.perf_counter() - self._started

    def give_up(self, reason: str) -> None:
        """Tells the run why the entry is not compared."""
        _note(self._tiers, self._query, self.stored, NOT_COMPARED, reason)

    def compare(self, fresh: Entry) -> None:
        """Tells the run how a new build compares with the entry."""
        self._tiers.events.counters.add(compiles=1, compile_seconds=fresh.compile_seconds)
        _note(self._tiers, self._query, self.stored, *self._verdict(fresh))

    def _verdict(self, fresh: Entry) -> tuple[str, str]:
        try:
            new = self._query.comparable(fresh)
        except Exception as error:
            return NOT_COMPARED, f"its new build cannot be read ({type(error).__name__}: {error})"
        try:
            if new is None or (old := self._query.comparable(self.stored)) is None:
                return NOT_COMPARED, NOT_REPEATABLE
            diff = file_diff.diff_of(old, new)
        except Exception as error:
            return DIFFERENT, f"the stored entry cannot be read as its new build is ({type(error).__name__}: {error})"
        return DIFFERENT if diff else SAME, "\n".join(diff)


def set_aside(tiers: Tiers, query: Query, found: Entry, *, can_build: bool = True) -> SetAside | None:
    """Decides on what a lookup has found outside memory. Returns None if it is to hit as usual."""
    if TUNING in (query.role, found.role):
        reason = "timings are not repeatable"
    elif not is_a_kernel(query, found):
        return None
    elif not can_build:
        reason = "it was only looked up, with no claim"
    elif found.key.target != query.key.target:
        reason = f"it was built for {found.key.target}, and stands in for {query.key.target}"
    elif found.toolchain != query.key.toolchain:
        reason = f"its toolchain, {found.toolchain}, is not the one here"
    else:
        return SetAside(tiers, query, found)
    _note(tiers, query, found, NOT_COMPARED, reason)
    return None


def is_a_kernel(query: Query, found: Entry) -> bool:
    """Whether an entry is a compile's result. A query that names no role can find an entry of any."""
    return query.role == found.role == KERNEL


def _note(tiers: Tiers, query: Query, stored: Entry, verdict: str, detail: str) -> None:
    # A query may know less of the name than the compile showed.
    name, origin = stored.name or query.name, query.origin or stored.origin
    card = stored.labels.get(REHEARSED, "")
    tiers.events.note_comparison(Comparison(name, origin, stored.id, verdict, detail, card))
