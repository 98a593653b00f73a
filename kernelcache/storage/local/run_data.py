"""Keeps each kind of run data in a store within its own bound, by removing what was written longest ago."""

import sys

from kernelcache.entries.key import HALF_ID
from kernelcache.entries.run_entries import BOUNDS, Bound
from kernelcache.storage.local.database import Database

_LATEST_FIRST = (
    "SELECT key, CAST(IFNULL(size, 0) AS INTEGER) FROM Cache WHERE key >= ? AND key < ? "
    "ORDER BY key IS ? DESC, store_time DESC"
)
# A kind that is full is trimmed to this share of its bound, so that the next uploads need not count again.
_TRIMMED_TO = 0.98


def bound_on(entry_id: str, limit: int) -> Bound:
    """Returns the bound on an entry's kind, in a store with this size limit."""
    bound = BOUNDS.get(entry_id[:HALF_ID], Bound(sys.maxsize, limit))
    return bound._replace(bytes=min(bound.bytes, limit))


class RunDataRoom:
    """The room that is left for each kind. A fleet sends many heartbeats, so it counts only once that may be gone."""

    def __init__(self) -> None:
        self._left: dict[tuple[str, Bound], Bound] = {}

    def make_for(self, database: Database, entry_id: str, size: int, limit: int) -> None:
        """Inside the write that has added an entry, removes others of its kind until that is within its bound."""
        if entry_id[:HALF_ID] not in BOUNDS:
            return
        prefix, bound = kind = entry_id[:HALF_ID], bound_on(entry_id, limit)
        left = self._left.get(kind, Bound(0, 0))
        if left.entries > 0 and left.bytes >= size:
            self._left[kind] = Bound(left.entries - 1, left.bytes - size)
            return
        sizes = dict(database.query(_LATEST_FIRST, prefix, prefix + "g", entry_id))
        trimmed = Bound(max(int(bound.entries * _TRIMMED_TO), 1), max(int(bound.bytes * _TRIMMED_TO), size))
        for each in trimmed.excess(list(sizes.items())):
            database.drop(each)
            del sizes[each]
        self._left[kind] = Bound(bound.entries - len(sizes), bound.bytes - sum(sizes.values()))
