"""A remote's size, pins and runs, as `stats --remote` reports them."""

from kernelcache.events.report import Totals
from kernelcache.workflows.launches import summed
from kernelcache.workflows.sharing.pinning import PinPlace, amount_of
from kernelcache.workflows.sharing.shared_runs import SharedRuns

# None is a counter, since old reports are dropped.
REMOTE_GAUGES = {
    "entries": "Entries in the remote: kernels, tuning results and memos.",
    "bytes": "Size of their records.",
    "pins": "Named sets of entries that are kept.",
    "pinned_entries": "Entries that any pin holds.",
    "pinned_bytes": "Size of their records.",
    "runs": "Runs whose reports the remote keeps.",
    "cold_runs": "Those of them that had a miss.",
    "hits": "Hits of those runs, in any tier.",
    "misses": "Misses of those runs.",
    "bypassed": "Kernels that those runs left to their compilers.",
    "compile_seconds": "Time that those runs spent compiling.",
    "saved_seconds": "Wall time that those runs saved.",
    "retraced": "Graphs that those runs traced again.",
}


def remote_summary(place: PinPlace) -> dict[str, float]:
    """Returns the gauges, by name."""
    sizes, pins, runs = place.sizes(), place.pins.all(), SharedRuns(place.client).summaries()
    pinned = amount_of(frozenset[str]().union(*(pin.ids for pin in pins)), sizes)
    return {
        "entries": len(sizes),
        "bytes": sum(sizes.values()),
        "pins": len(pins),
        "pinned_entries": pinned.entries,
        "pinned_bytes": pinned.bytes,
        "runs": len(runs),
        "cold_runs": sum(run.is_cold for run in runs),
        **summed([Totals(), *(run.totals for run in runs)])._asdict(),
    }
