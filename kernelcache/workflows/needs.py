"""Adds to a selection of entries those that their recipes need, such as headers that are stored once for many."""

from collections.abc import Iterable, Mapping

from kernelcache.entries.entry import NEEDS
from kernelcache.entries.index_row import IndexRow
from kernelcache.storage.local.store import Store
from kernelcache.support.units import counted


def ids_needed(labels: Iterable[Mapping[str, str]]) -> set[str]:
    """Returns the ids that entries with these labels need."""
    return {entry_id for each in labels for entry_id in each.get(NEEDS, "").split()}


def with_needs(rows: list[IndexRow], store: Store) -> tuple[list[str], str]:
    """Returns the sorted ids of these entries and of what they need, and a warning if the store lacks any of that."""
    ids = {row.id for row in rows}
    needed = ids_needed(row.labels for row in rows) - ids
    gone = needed.difference(store.ids()) if needed else set()
    lacking = sum(not gone.isdisjoint(ids_needed([row.labels])) for row in rows)
    warning = (
        f"The store lacks the headers of {counted(lacking, 'kernel')}, which will hit but cannot be rebuilt. "
        "`kernelcache pull` or `kernelcache run --record` brings them."
    )
    return sorted(ids | (needed - gone)), warning if lacking else ""
