"""A folder's counters and size, as `stats` and the service report them."""

from kernelcache.events import counters
from kernelcache.events.counters import COUNTERS
from kernelcache.storage.local.store import Store

GAUGES = {
    "entries": "Entries in the local store: kernels, tuning results and memos.",
    "bytes": "Size of the local store's records.",
    "max_bytes": "Size limit of the local store.",
}
MEANINGS = COUNTERS | GAUGES


def summary_of(store: Store, limit: int) -> dict[str, float]:
    """Returns a folder's counters and gauges, by name."""
    return counters.totals(store.folder)._asdict() | dict(zip(GAUGES, (*store.usage(), limit)))


def hits_and_lookups(summary: dict[str, float]) -> tuple[int, int]:
    """Counts the hits and the lookups past memory. Every hot call is a memory hit, so a rate leaves those out."""
    hits = int(summary["disk_hits"] + summary["bundle_hits"] + summary["remote_hits"])
    return hits, hits + int(summary["misses"])
