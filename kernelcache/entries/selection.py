"""Picks stored entries by id or by what they are."""

import re
import time
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple, Protocol

from kernelcache.entries.builds import Build
from kernelcache.entries.entry import KERNEL, ROLES, TUNING
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.key import HALF_ID, SIBLING_PREFIX
from kernelcache.entries.run_entries import is_run_data
from kernelcache.errors import ArgumentError, KernelCacheError
from kernelcache.support.units import tidy

_SHORT = 8
# The start of an id, or the form with a dash that `short_ids` makes.
_TYPED_ID = r"([0-9a-f]{1,64})(?:-([0-9a-f]{1,32}))?"
# A use further in the future than this was timed by a clock that has since been set back, so it counts as the oldest.
CLOCK_SKEW_SECONDS = 300


class NoSuchEntry(KernelCacheError):
    """No entry has the id or the name that was given."""


class Listing(Protocol):
    """The store, a bundle or a remote."""

    place: str

    def ids(self, prefix: str = "") -> list[str]:
        """Lists the ids that start with `prefix`."""


class Filter(NamedTuple):
    """Picks the entries for which every field that is set holds. Text matches in any letter case, with * and ?."""

    # Of each list, any one will do. A toolchain matches in any part, and the others as a whole.
    names: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    toolchains: tuple[str, ...] = ()
    origins: tuple[str, ...] = ()
    # Seconds since the entry was last stored or read.
    older_than: float | None = None
    newer_than: float | None = None

    def select(self, rows: Iterable[IndexRow]) -> list[IndexRow]:
        """Returns the rows that match."""
        now = time.time()
        return [
            row
            for row in rows
            if self.describes(row)
            and (self.older_than is None or now - row.last_used >= self.older_than)
            and (self.newer_than is None or now - row.last_used < self.newer_than)
        ]

    def describes(self, entry: IndexRow | Build) -> bool:
        """Whether an entry matches, whatever its age."""
        return (
            matches(entry.name, self.names)
            and matches(entry.target, self.targets)
            and matches(entry.toolchain, tuple(f"*{text}*" for text in self.toolchains))
            and matches(entry.origin, self.origins)
        )


def shown(rows: Iterable[IndexRow], with_memos: bool = False) -> list[IndexRow]:
    """Returns the kernels and the tuning results, and the memos if they are asked for."""
    roles = ROLES if with_memos else (KERNEL, TUNING)
    return [row for row in rows if row.role in roles]


def least_recently_used(rows: Iterable[IndexRow], excess: int) -> list[IndexRow]:
    """Picks the rows to remove to free `excess` bytes, or all of them if they hold less. It spares run data."""
    chosen, future = [], time.time() + CLOCK_SKEW_SECONDS
    for row in sorted(rows, key=lambda row: (row.last_used <= future, row.last_used)):
        if excess <= 0:
            break
        if not is_run_data(row.id):
            chosen.append(row)
            excess -= row.bytes
    return chosen


def short_ids(entry_ids: list[str]) -> dict[str, str]:
    """Finds the shortest form, from 8 digits up, that names each of these entries alone.

    Builds of one kernel by several toolchains share their first half, so they get a dash and the start of
    their second. Siblings share more, so they get a dash and their end.
    """
    short: dict[str, str] = {}
    builds = Counter(entry_id[:HALF_ID] for entry_id in entry_ids)
    families = Counter(entry_id[:SIBLING_PREFIX] for entry_id in entry_ids)
    length = _SHORT

    def form_of(entry_id: str) -> str:
        if builds[entry_id[:HALF_ID]] == 1:
            return entry_id[:length]
        start = SIBLING_PREFIX if families[entry_id[:SIBLING_PREFIX]] > 1 else HALF_ID
        return f"{entry_id[:length]}-{entry_id[start : start + length - 4]}"

    while pending := [entry_id for entry_id in entry_ids if entry_id not in short]:
        forms = {entry_id: form_of(entry_id) for entry_id in pending}
        starts, uses = Counter(half[:length] for half in builds), Counter(forms.values())
        for entry_id, form in forms.items():
            if length >= HALF_ID or starts[entry_id[:length]] == uses[form] == 1:
                short[entry_id] = entry_id if length >= HALF_ID else form
        length += 4
    return short


def is_like_an_id(text: str) -> bool:
    """Whether a text has a form that `with_id` and `resolve_id` take."""
    return bool(re.fullmatch(_TYPED_ID, tidy(text).lower()))


def with_id(text: str, entry_ids: Iterable[str]) -> list[str]:
    """Returns the ids that `text` is the start or the short form of."""
    start, _, after_dash = tidy(text).lower().partition("-")
    starting = sorted({each for each in entry_ids if each.startswith(start)})
    found = [each for each in starting if each.startswith(after_dash, HALF_ID)]
    return found or [each for each in starting if each.startswith(after_dash, SIBLING_PREFIX)]


def resolve_id(text: str, *places: Listing) -> str:
    """Returns the one id in these places that `text` is the start or the short form of."""
    if not (match := re.fullmatch(_TYPED_ID, tidy(text).lower())):
        raise ArgumentError(f"{text!r} is not an id; `kernelcache ls` lists them")
    found = with_id(text, (each for place in places for each in place.ids(match[1])))
    if not found:
        raise NoSuchEntry(f"no entry has the id {match[0]}; `kernelcache ls` lists them")
    if len(found) > 1:
        some = ", ".join(list(short_ids(found).values())[:5])
        raise ArgumentError(f"the id {match[0]} is ambiguous: {len(found)} entries have it, such as {some}")
    return found[0]


def matches(text: str, patterns: tuple[str, ...]) -> bool:
    """Whether a text fits any of the patterns, in any letter case. With no pattern, every text does."""
    return not patterns or any(fnmatchcase(text.casefold(), each.casefold().replace("[", "[[]")) for each in patterns)
