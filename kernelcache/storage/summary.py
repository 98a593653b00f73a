"""A folder's counters and size, as `stats` and the service report them."""

from kernelcache.events import counters
from kernelcache.events.counters import COUNTERS
from kernelcache.storage.local.store import Store

GAUGES = {
    "entries": "Entries in the local store.",
    "bytes": "Size of the local store's records.",
    "max_bytes": "Size limit of the local store.",
}
MEANINGS = COUNTERS | GAUGES


def figures_of(store: Store, limit: int) -> dict[str, float]:
    return counters.totals(store.folder)._asdict() | dict(zip(GAUGES, (*store.usage(), limit)))


def hits_and_lookups(figures: dict[str, float]) -> tuple[int, int]:
    """Every hot call is a memory hit, so a rate that tells anything leaves those out."""
    hits = int(figures["disk_hits"] + figures["bundle_hits"] + figures["remote_hits"])
    return hits, hits + int(figures["misses"])
