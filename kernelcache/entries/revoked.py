"""Revoked: what some revocations come to for one machine."""

from collections.abc import Iterable
from functools import cached_property

import xxhash

from kernelcache.entries.builds import Build, build_in
from kernelcache.entries.entry import CONTAINS, Entry
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.record import Record
from kernelcache.entries.revocations import Revocation, merged
from kernelcache.entries.run_entries import is_run_data
from kernelcache.entries.signing import Keys
from kernelcache.errors import RevokedRecord
from kernelcache.support.log import warn_once


class Revoked:
    """Tells which builds are revoked. Of revocations from outside the machine, only those that `keys` trust count."""

    def __init__(self, own: Iterable[Revocation], foreign: Iterable[Revocation], keys: Keys | None) -> None:
        own = list(own)
        self._keys = keys
        # A signature is checked only once a build that it is about has been looked up.
        self._is_trusted = {each.body: True for each in own}
        # The latest first.
        self.all = sorted(merged(own, foreign, limit=None), key=lambda each: -each.time)
        self._with_rules = [each for each in self.all if each.rule]

    @cached_property
    def digest(self) -> str:
        """Changes whenever a build is revoked, or that is undone."""
        names = sorted(each.name for each in self.all if self.trusts(each))
        return xxhash.xxh3_64_hexdigest("".join(names).encode()) if names else ""

    def trusts(self, revocation: Revocation) -> bool:
        """Whether a revocation counts on this machine."""
        if revocation.body not in self._is_trusted:
            self._is_trusted[revocation.body] = revocation.is_trusted(self._keys)
        return self._is_trusted[revocation.body]

    def of(self, entry: Entry | IndexRow) -> Revocation | None:
        """Returns what revokes an entry, or a build that it holds a copy of."""
        held = filter(None, map(self.of_stamp, entry.labels.get(CONTAINS, "").split()))
        return self._covering(build_of(entry)) or next(held, None)

    def of_stamp(self, stamp: str) -> Revocation | None:
        """Returns what revokes the build that has this `Entry.stamp`."""
        return self._covering(build) if (build := build_in(stamp)) else None

    def check(self, record: Record) -> Record:
        """Returns a record, or raises RevokedRecord."""
        if revocation := self.of(record.entry):
            raise RevokedRecord(revocation.told())
        return record

    def standing(self, entry_id: str, build: Build | None = None) -> list[Revocation]:
        """Lists the revocations that name an id, or whose rule fits a `build` of it, and that have not been undone."""
        about = [each for each in self._about(entry_id, build) if self.trusts(each)]
        undone = {name for each in about for name in each.undoes}
        return [each for each in about if not each.undoes and not (undone and each.name in undone)]

    def until_for_one_like(self, entry: Entry | IndexRow) -> float:
        """Returns the latest `created` with which an entry would be revoked, or 0."""
        return max((each.until_for(entry.id) for each in self.standing(entry.id, build_of(entry))), default=0.0)

    def ids(self) -> list[str]:
        """Lists the ids that a standing revocation names."""
        return [*filter(self.standing, (each.hex() for each in self._by_id))]

    def rules(self) -> list[Revocation]:
        """Lists the revocations whose rules stand."""
        trusted = [*filter(self.trusts, self._with_rules)]
        undone = {name for each in trusted for name in each.undoes}
        return [each for each in trusted if not each.undoes and each.name not in undone]

    def _about(self, entry_id: str, build: Build | None) -> list[Revocation]:
        named = self._by_id.get(bytes.fromhex(entry_id), [])
        if not (build and self._with_rules) or is_run_data(entry_id):
            return named
        # What undoes a rule has that rule too.
        return [*named, *(each for each in self._with_rules if each.rule and each.rule.fits(build))]

    def _covering(self, build: Build) -> Revocation | None:
        for each in self.standing(build.id, build):
            if build.created <= each.until_for(build.id):
                return each
        for each in self._about(build.id, build):
            if not each.undoes and build.created <= each.until_for(build.id) and not self.trusts(each):
                ignored = f"the revocation {each.label} by {each.by} is ignored, as no trusted key has signed it"
                warn_once(each.body, f"{ignored}. If it is genuine, trust its signer's key.")
        return None

    @cached_property
    def _by_id(self) -> dict[bytes, list[Revocation]]:
        by_id: dict[bytes, list[Revocation]] = {}
        for each in self.all:
            for raw_id in each.until:
                by_id.setdefault(raw_id, []).append(each)
        return by_id


def build_of(entry: Entry | IndexRow) -> Build:
    """Returns the build that an entry or its row is."""
    return Build(entry.id, entry.created, entry.name, entry.target, entry.toolchain, entry.origin)
