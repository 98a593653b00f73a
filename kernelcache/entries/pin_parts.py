"""A pin is a name for a set of ids. It is kept as parts, each an entry that one `kernelcache pin` wrote.

A part is never rewritten, so those who pin at the same moment lose nothing. The set is the union of its parts.
"""

from collections.abc import Collection
from typing import NamedTuple

from kernelcache.entries.entry import Entry, size_of
from kernelcache.entries.key import HALF_ID, SIBLING_PREFIX, digest
from kernelcache.entries.run_entries import PIN, pin_key
from kernelcache.errors import ArgumentError, DamagedRecord, KernelCacheError
from kernelcache.support.units import encodable, tidy

MAX_IDS = 500_000
# Of a part's record: its ids, each of 32 bytes, and its header.
MAX_BYTES = MAX_IDS * HALF_ID + (1 << 20)
MAX_NAME_LENGTH = 100


class UnreadablePin(KernelCacheError):
    """A pin cannot be read, so it is not known which entries may be removed."""

    def __init__(self, name: str, place: str, damage: str) -> None:
        super().__init__(
            f"the pin {name} in {place} cannot be read ({damage}); "
            "make it again with `kernelcache pin --replace`, or drop it with `kernelcache unpin`"
        )


class Part(NamedTuple):
    """What one `kernelcache pin` has added to a pin."""

    id: str
    name: str
    ids: frozenset[str] = frozenset()
    # Such as "ci@gpu-21", and "job train.py".
    by: str = ""
    source: str = ""
    created: float = 0.0
    # Why it cannot be read, if it cannot.
    damage: str = ""


def parse_name(value: object) -> str:
    """Reads a pin's name."""
    name = " ".join(encodable(tidy(value)).split())
    if not name or len(name) > MAX_NAME_LENGTH or not name.isprintable():
        raise ArgumentError(f"a pin's name has from 1 to {MAX_NAME_LENGTH} characters, all of which can be printed")
    return name


def prefix_of(name: str) -> str:
    """Returns what the ids of a pin's parts start with. Letter case does not matter."""
    return pin_key(name.casefold(), "any").id[:SIBLING_PREFIX]


def stand_in_name(part_id: str) -> str:
    """Names a pin whose own name is lost."""
    return part_id[HALF_ID:SIBLING_PREFIX]


def entry_for(name: str, ids: Collection[str], by: str, source: str) -> Entry:
    """Makes a part. Its id follows from its ids, so pinning the same again adds nothing."""
    if len(ids) > MAX_IDS:
        raise ArgumentError(f"{len(ids):,} entries are over the limit of {MAX_IDS:,} that are pinned at a time")
    data = bytes.fromhex("".join(sorted(ids)))
    details = {"by": by, "source": source}
    return Entry(pin_key(name.casefold(), digest(data)), data, name=name, origin="pin", role=PIN, details=details)


def part_in(entry: Entry) -> Part:
    """Reads a part. Raises DamagedRecord."""
    if size_of(entry) > MAX_BYTES or len(entry.binary) % HALF_ID:
        raise DamagedRecord("it holds no list of ids")
    ids = frozenset(entry.binary.hex(" ", HALF_ID).split())
    by, source = entry.details.get("by", ""), entry.details.get("source", "")
    return Part(entry.id, entry.name, ids, by, source, entry.created)
