"""The cache's side of `run --verify`: what would hit is set aside, built again, and compared.

Each process does that for itself and takes no lock, as an entry may be right for one rank and wrong for another. Its
memory then holds only its own builds, which hit as usual.
"""

import os
import time
from typing import TYPE_CHECKING

from kernelcache.cache.request import Request
from kernelcache.cache.tiers import Tiers
from kernelcache.entries.entry import KERNEL, TUNING, Entry
from kernelcache.events.comparisons import DIFFERENT, NOT_BUILT, NOT_COMPARED, SAME, VERIFY_VARIABLE, Comparison
from kernelcache.support.imports import late

if TYPE_CHECKING:
    from kernelcache.entries import file_diff
else:
    file_diff = late("kernelcache.entries.file_diff")


def is_under_way() -> bool:
    """Whether `run --verify` started this process."""
    return VERIFY_VARIABLE in os.environ


class SetAside:
    """An entry that would have hit, from its lookup until a new build is compared with it."""

    def __init__(self, tiers: Tiers, request: Request, stored: Entry) -> None:
        self._tiers, self._request, self._stored = tiers, request, stored
        self._started = time.perf_counter()
        self.give_up(NOT_BUILT)

    def seconds(self) -> float:
        """Returns how long the new build has taken so far."""
        return time.perf_counter() - self._started

    def give_up(self, reason: str) -> None:
        """Tells the run why the entry is not compared."""
        _note(self._tiers, self._request, self._stored, NOT_COMPARED, reason)

    def compare(self, fresh: Entry) -> None:
        """Tells the run how a new build compares with the entry."""
        self._tiers.events.counters.add(compiles=1, compile_seconds=fresh.compile_seconds)
        _note(self._tiers, self._request, self._stored, *self._verdict(fresh))

    def _verdict(self, fresh: Entry) -> tuple[str, str]:
        try:
            new = self._request.comparable(fresh)
        except Exception as error:
            return NOT_COMPARED, f"its new build cannot be read ({type(error).__name__}: {error})"
        try:
            if new is None or (old := self._request.comparable(self._stored)) is None:
                return NOT_COMPARED, "its build is not repeatable"
            diff = file_diff.diff_of(old, new)
        except Exception as error:
            return DIFFERENT, f"the stored entry cannot be read as its new build is ({type(error).__name__}: {error})"
        return DIFFERENT if diff else SAME, "\n".join(diff)


def set_aside(tiers: Tiers, request: Request, found: Entry, *, can_build: bool = True) -> SetAside | None:
    """Decides on what a lookup has found. Returns None if it is to hit as usual."""
    if TUNING in (request.role, found.role):
        reason = "timings are not repeatable"
    elif not is_a_kernel(request, found) or any(tiers.table.get(key) is found for key in (request.key, found.key)):
        return None
    elif not can_build:
        reason = "it was only looked up, with no claim"
    elif found.key.target != request.key.target:
        reason = f"it was built for {found.key.target}, and stands in for {request.key.target}"
    elif found.toolchain != request.key.toolchain:
        reason = f"its toolchain, {found.toolchain}, is not the one here"
    else:
        return SetAside(tiers, request, found)
    _note(tiers, request, found, NOT_COMPARED, reason)
    return None


def is_a_kernel(request: Request, found: Entry) -> bool:
    """Whether an entry is a compile's result. A request that names no role can find an entry of any."""
    return request.role == found.role == KERNEL


def _note(tiers: Tiers, request: Request, stored: Entry, verdict: str, detail: str) -> None:
    # A request may know less of the name than the compile showed.
    name, origin = stored.name or request.name, request.origin or stored.origin
    tiers.events.note_comparison(Comparison(name, origin, stored.id, verdict, detail))
