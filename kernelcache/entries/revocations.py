"""Revocations: which builds no job may use any more.

A list of revocations only ever grows, as undoing one adds another. So lists merge in any order, and an old list cannot
bring a build back. Each revocation has its own signature, and anyone may pass it on.
"""

import time
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import NamedTuple

import msgpack
import xxhash

from kernelcache.entries.builds import Build
from kernelcache.entries.entry import REVOKED_BY, Entry, size_of
from kernelcache.entries.envelope import MALFORMED
from kernelcache.entries.key import HALF_ID
from kernelcache.entries.record import decode, encode, malformed
from kernelcache.entries.run_entries import REVOCATIONS, revocations_key
from kernelcache.entries.selection import Filter
from kernelcache.entries.signing import Keys, only_trusts
from kernelcache.errors import DamagedRecord, RefusedRecord
from kernelcache.support.blob import Blob
from kernelcache.support.units import encodable, format_size
from kernelcache.support.unpacking import unpack

# The one entry of a remote that has them all.
LIST_ID = revocations_key("all").id
# Room for about 100,000 ids. Every job reads the list.
MAX_LIST_BYTES = 5_000_000
MAX_TEXT = 300
LABEL_START = "r-"
_MAX_ITEMS = 400_000
_MAX_SIGNATURES, _MAX_SIGNATURE_BYTES = 16, 128
_CONTEXT = b"kernelcache revocation 1\0"


class Rule(NamedTuple):
    """The filters that a revocation was made by. Each node holds its own builds to them."""

    names: tuple[str, ...]
    targets: tuple[str, ...]
    toolchains: tuple[str, ...]
    origins: tuple[str, ...]

    def __str__(self) -> str:
        return "; ".join(f"{name[:-1]} {','.join(patterns)}" for name, patterns in self._asdict().items() if patterns)

    def fits(self, build: Build) -> bool:
        """Whether the filters match a build."""
        return Filter(*self).describes(build)


class Revocation(NamedTuple):
    """One use of `kernelcache revoke`, as it is signed."""

    body: bytes
    time: float
    by: str
    reason: str
    # For each id as bytes, the latest `created` of a build that is revoked.
    until: Mapping[bytes, float]
    # The names of the revocations that this one takes back for those ids. Then it revokes nothing itself.
    undoes: tuple[str, ...]
    # It also revokes the builds up to its own time that fit this.
    rule: Rule | None
    signatures: tuple[bytes, ...] = ()

    @property
    def name(self) -> str:
        """What tells it from every other."""
        return xxhash.xxh3_128_hexdigest(self.body)

    @property
    def label(self) -> str:
        """What a user calls it. It cannot be taken for an entry's id."""
        return LABEL_START + self.name[:10]

    def until_for(self, entry_id: str) -> float:
        """Returns the latest `created` that it revokes, of an id that it names or a build that fits its rule."""
        return self.until.get(bytes.fromhex(entry_id), self.time)

    def told(self) -> str:
        """Says who revoked a build, when and why."""
        day = time.strftime("%Y-%m-%d", time.gmtime(self.time))
        return f"{REVOKED_BY} {self.by} on {day}" + (f": {self.reason}" if self.reason else "")

    def is_trusted(self, keys: Keys | None) -> bool:
        """Whether a machine with these keys goes by it."""
        return keys is None or any(_vouches(keys, self.body, each) for each in self.signatures)

    def signed(self, keys: Keys | None) -> "Revocation":
        """Returns it with a signature of each of these keys that can make one."""
        if keys is None or only_trusts(keys):
            return self
        own = [each.sign(_CONTEXT, Blob(self.body), None) for each in keys.each_that_signs()]
        return self._replace(signatures=tuple(dict.fromkeys((*self.signatures, *own))))


def new_revocation(
    until: Mapping[str, float],
    moment: float,
    by: str,
    reason: str,
    undoes: Iterable[str] = (),
    rule: Rule | None = None,
) -> Revocation:
    """Makes an unsigned revocation of the builds of each id up to a time."""
    by_raw_id = {bytes.fromhex(entry_id): float(until[entry_id]) for entry_id in sorted(until)}
    patterns = rule and [[*map(encodable, each)] for each in rule]
    return _parsed(msgpack.packb([moment, by[:MAX_TEXT], reason[:MAX_TEXT], by_raw_id, sorted(undoes), patterns]), [])


def merged(
    earlier: Iterable[Revocation], later: Iterable[Revocation], *, limit: int | None = MAX_LIST_BYTES
) -> list[Revocation]:
    """Joins two lists, and the signatures of what both have. Those that there is no room for are left out."""
    by_body: dict[bytes, Revocation] = {}
    size = 0
    for each in (*earlier, *later):
        held = by_body.get(each.body)
        if held:
            signatures = tuple(dict.fromkeys((*held.signatures, *each.signatures)))[:_MAX_SIGNATURES]
            each = each._replace(signatures=signatures)
        more = _size_of(each) - (_size_of(held) if held else 0)
        if limit is None or size + more <= limit:
            by_body[each.body], size = each, size + more
    return list(by_body.values())


def record_of(revocations: Iterable[Revocation], name: str = "all") -> Blob:
    """Makes the record of a list, which has the id of `revocations_key(name)`."""
    packed = msgpack.packb([(each.body, each.signatures) for each in revocations])
    entry = Entry(revocations_key(name), packed, name="revocations", origin="remote", role=REVOCATIONS, created=0.0)
    return encode(entry).data


def revocations_in(data: Blob, entry_id: str = LIST_ID) -> list[Revocation]:
    """Reads a list's record, and checks no signature. Raises DamagedRecord."""
    entry = decode(data, entry_id).entry
    if size_of(entry) > 2 * MAX_LIST_BYTES:
        raise DamagedRecord(f"it is over the limit of {format_size(MAX_LIST_BYTES)}")
    try:
        return [_parsed(body, signatures) for body, signatures in unpack(entry.binary, _MAX_ITEMS)]
    except MALFORMED as error:
        raise malformed(error) from None


def _parsed(body: bytes, signatures: list[bytes]) -> Revocation:
    moment, by, reason, until, undoes, patterns = unpack(body, _MAX_ITEMS)
    rule = None if patterns is None else Rule(*map(tuple, patterns))
    if not (
        all(type(each) is str for each in (by, reason, *undoes, *chain(*rule or ())))
        and all(type(each) is bytes and len(each) == HALF_ID for each in until)
        and all(type(each) is float and 0 <= each < 1e11 - 1 for each in (moment, *until.values()))
        and all(type(each) is bytes and len(each) <= _MAX_SIGNATURE_BYTES for each in signatures)
    ):
        raise ValueError("it is no revocation")
    signed = tuple(signatures[:_MAX_SIGNATURES])
    return Revocation(body, moment, by[:MAX_TEXT], reason[:MAX_TEXT], until, tuple(undoes), rule, signed)


def _size_of(revocation: Revocation) -> int:
    return len(revocation.body) + sum(map(len, revocation.signatures))


def _vouches(keys: Keys, body: bytes, signature: bytes) -> bool:
    try:
        keys.check(_CONTEXT, Blob(body), signature)
    except RefusedRecord:
        return False
    return True
