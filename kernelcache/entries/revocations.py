"""Revocations: which builds no job may use any more.

A list of revocations only ever grows, as undoing one adds another. So lists merge in any order, and an old list cannot
bring a build back. Each revocation has its own signature, and anyone may pass it on.
"""

import time
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import msgpack
import xxhash

from kernelcache.entries.entry import CONTAINS, REVOKED_BY, Entry, size_of
from kernelcache.entries.envelope import MALFORMED
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.key import HALF_ID
from kernelcache.entries.record import Record, decode, encode, malformed
from kernelcache.entries.run_entries import REVOCATIONS, revocations_key
from kernelcache.entries.signing import Keys, only_trusts
from kernelcache.errors import DamagedRecord, RefusedRecord, RevokedRecord
from kernelcache.support.blob import Blob
from kernelcache.support.units import format_size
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
    signatures: tuple[bytes, ...] = ()

    @property
    def name(self) -> str:
        """What tells it from every other."""
        return xxhash.xxh3_128_hexdigest(self.body)

    @property
    def label(self) -> str:
        """What a user calls it. It cannot be taken for an entry's id."""
        return LABEL_START + self.name[:10]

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


class Revoked:
    """What some revocations come to. Of those from outside the machine, only the ones that `keys` trust count."""

    def __init__(self, own: Iterable[Revocation], foreign: Iterable[Revocation], keys: Keys | None) -> None:
        own = list(own)
        self._keys = keys
        # A signature is checked only once a build that it is about has been looked up.
        self._is_trusted = {each.body: True for each in own}
        self._all = merged(own, foreign, limit=None)

    @cached_property
    def digest(self) -> str:
        """Changes whenever a build is revoked, or that is undone."""
        names = sorted(each.name for each in self._all if self.trusts(each))
        return xxhash.xxh3_64_hexdigest("".join(names).encode()) if names else ""

    @property
    def is_signed(self) -> bool:
        """Whether any revocation has a signature, trusted or not."""
        return any(each.signatures for each in self._all)

    def trusts(self, revocation: Revocation) -> bool:
        """Whether a revocation counts on this machine."""
        if revocation.body not in self._is_trusted:
            self._is_trusted[revocation.body] = revocation.is_trusted(self._keys)
        return self._is_trusted[revocation.body]

    def of(self, build: Entry | IndexRow) -> Revocation | None:
        """Returns what revokes a build, or a build that it holds a copy of."""
        held = filter(None, map(self.of_stamp, build.labels.get(CONTAINS, "").split()))
        return self._covering(build.id, build.created) or next(held, None)

    def check(self, record: Record) -> Record:
        """Returns a record, or raises RevokedRecord."""
        if revocation := self.of(record.entry):
            raise RevokedRecord(revocation.told())
        return record

    def of_stamp(self, stamp: str) -> Revocation | None:
        """Returns what revokes the build that has this `Entry.stamp`."""
        entry_id, _, created = stamp.partition("@")
        try:
            return self._covering(entry_id, float(created))
        except ValueError:
            return None

    def standing(self, entry_id: str) -> list[Revocation]:
        """Lists the revocations of an id that have not been undone, the latest first."""
        about = [each for each in self._by_id.get(bytes.fromhex(entry_id), ()) if self.trusts(each)]
        undone = {name for each in about for name in each.undoes}
        return [each for each in about if not each.undoes and not (undone and each.name in undone)]

    def until(self, entry_id: str) -> float:
        """Returns the latest `created` that a revoked build of an id can have, or 0."""
        return max((each.until[bytes.fromhex(entry_id)] for each in self.standing(entry_id)), default=0.0)

    def ids(self) -> Iterator[str]:
        """Yields the ids that have a revoked build."""
        return filter(self.standing, (each.hex() for each in self._by_id))

    def _covering(self, entry_id: str, created: float) -> Revocation | None:
        return next((each for each in self.standing(entry_id) if created <= each.until[bytes.fromhex(entry_id)]), None)

    @cached_property
    def _by_id(self) -> dict[bytes, list[Revocation]]:
        by_id: dict[bytes, list[Revocation]] = {}
        for each in sorted(self._all, key=lambda each: -each.time):
            for raw_id in each.until:
                by_id.setdefault(raw_id, []).append(each)
        return by_id


def new_revocation(
    until: Mapping[str, float], moment: float, by: str, reason: str, undoes: Iterable[str] = ()
) -> Revocation:
    """Makes an unsigned revocation of the builds of each id up to a time."""
    by_raw_id = {bytes.fromhex(entry_id): float(until[entry_id]) for entry_id in sorted(until)}
    return _parsed(msgpack.packb([moment, by[:MAX_TEXT], reason[:MAX_TEXT], by_raw_id, sorted(undoes)]), [])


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
    moment, by, reason, until, undoes = unpack(body, _MAX_ITEMS)
    if not (
        all(type(each) is str for each in (by, reason, *undoes))
        and all(type(each) is bytes and len(each) == HALF_ID for each in until)
        and all(type(each) is float and 0 <= each < 1e11 - 1 for each in (moment, *until.values()))
        and all(type(each) is bytes and len(each) <= _MAX_SIGNATURE_BYTES for each in signatures)
    ):
        raise ValueError("it is no revocation")
    signed = tuple(signatures[:_MAX_SIGNATURES])
    return Revocation(body, moment, by[:MAX_TEXT], reason[:MAX_TEXT], until, tuple(undoes), signed)


def _size_of(revocation: Revocation) -> int:
    return len(revocation.body) + sum(map(len, revocation.signatures))


def _vouches(keys: Keys, body: bytes, signature: bytes) -> bool:
    try:
        keys.check(_CONTEXT, Blob(body), signature)
    except RefusedRecord:
        return False
    return True
