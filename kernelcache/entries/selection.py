"""Picks stored entries by id or by what they are."""

import re
import time
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple, Protocol

from kernelcache.entries.key import HALF_ID
from kernelcache.entries.record import IndexRow
from kernelcache.errors import ArgumentError, KernelCacheError
from kernelcache.support.units import tidy

_SHORT = 8


class NoSuchEntry(KernelCacheError):
    pass


class Listing(Protocol):
    """The store, a bundle or a remote."""

    place: str

    def ids(self, prefix: str = "") -> list[str]: ...


class Filter(NamedTuple):
    """Every field that is set must hold. Text is matched in any letter case, and may hold * and ?."""

    # The whole name.
    name: str | None = None
    # Any one of these, whole.
    targets: tuple[str, ...] = ()
    # Any part of the toolchain.
    toolchain: str | None = None
    # Seconds since the entry was last stored or read.
    older_than: float | None = None
    newer_than: float | None = None

    def select(self, rows: Iterable[IndexRow]) -> list[IndexRow]:
        now = time.time()
        return [
            row
            for row in rows
            if (self.name is None or _matches(row.name, self.name))
            and (not self.targets or any(_matches(row.target, target) for target in self.targets))
            and (self.toolchain is None or _matches(row.toolchain, f"*{self.toolchain}*"))
            and (self.older_than is None or now - row.last_used >= self.older_than)
            and (self.newer_than is None or now - row.last_used < self.newer_than)
        ]


def least_recently_used(rows: Iterable[IndexRow], excess: int) -> list[IndexRow]:
    """The rows to remove to free `excess` bytes, or all of them if they hold less."""
    chosen = []
    for row in sorted(rows, key=lambda row: row.last_used):
        if excess <= 0:
            break
        chosen.append(row)
        excess -= row.bytes
    return chosen


def short_ids(entry_ids: list[str]) -> dict[str, str]:
    """The shortest form, from 8 digits up, that names each of these entries alone.

    Builds of one kernel by several toolchains share their first half, so they get a dash and the start of
    their second.
    """
    short: dict[str, str] = {}
    builds = Counter(entry_id[:HALF_ID] for entry_id in entry_ids)
    length = _SHORT
    while pending := [entry_id for entry_id in entry_ids if entry_id not in short]:
        forms = {
            entry_id: entry_id[:length]
            + (f"-{entry_id[HALF_ID : HALF_ID + length - 4]}" if builds[entry_id[:HALF_ID]] > 1 else "")
            for entry_id in pending
        }
        starts, uses = Counter(half[:length] for half in builds), Counter(forms.values())
        for entry_id, form in forms.items():
            if length >= HALF_ID or starts[entry_id[:length]] == uses[form] == 1:
                short[entry_id] = entry_id if length >= HALF_ID else form
        length += 4
    return short


def resolve_id(text: str, *places: Listing) -> str:
    match = re.fullmatch(r"([0-9a-f]{1,64})(?:-([0-9a-f]{1,32}))?", tidy(text).lower())
    if not match:
        raise ArgumentError(f"{text!r} is not an id; `kernelcache ls` lists them")
    starting = {each for place in places for each in place.ids(match[1])}
    found = [each for each in sorted(starting) if each[HALF_ID:].startswith(match[2] or "")]
    if not found:
        raise NoSuchEntry(f"no entry has the id {match[0]}; `kernelcache ls` lists them")
    if len(found) > 1:
        some = ", ".join(list(short_ids(found).values())[:5])
        raise ArgumentError(f"the id {match[0]} is ambiguous: {len(found)} entries have it, such as {some}")
    return found[0]


def _matches(text: str, pattern: str) -> bool:
    return fnmatchcase(text.casefold(), pattern.casefold().replace("[", "[[]"))
