"""Adds to a selection of entries what they need: tuning results, libraries, and headers that are stored once."""

from collections.abc import Iterable, Mapping

from kernelcache.entries.entry import KERNEL, NEEDS
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.run_entries import is_run_data
from kernelcache.entries.selection import Filter, Listing
from kernelcache.support.units import counted

# A job on a GPU uses entries of these that have no target, such as a graph whose kernels are Triton's.
_LIBRARIES = frozenset({"triton", "inductor", "cc", "jax", "warp"})


def selected(wanted: Filter, rows: Iterable[IndexRow]) -> list[IndexRow]:
    """Picks the entries to copy: those that match, and those with no target that serve them.

    Run reports and jobs' lists stay where they are.
    """
    contents = [row for row in rows if not is_run_data(row.id)]
    chosen = wanted.select(contents)
    if not (wanted.targets and chosen):
        return chosen
    origins, ids = _LIBRARIES | {row.origin for row in chosen}, {row.id for row in chosen}
    candidates = wanted._replace(targets=()).select(
        row for row in contents if not row.target and row.origin in origins and row.id not in ids
    )
    # Without an origin, nothing ties one kernel to another.
    chosen += [row for row in candidates if row.role == KERNEL and row.origin]
    left_behind = {row.name for row in contents if row.role == KERNEL} - {row.name for row in chosen}
    # A pack of headers goes only with the recipes that name it.
    packs = ids_needed(row.labels for row in contents)
    return chosen + [
        row for row in candidates if row.role != KERNEL and row.name not in left_behind and row.id not in packs
    ]


def ids_needed(labels: Iterable[Mapping[str, str]]) -> set[str]:
    """Returns the ids that entries with these labels need."""
    return {entry_id for each in labels for entry_id in each.get(NEEDS, "").split()}


def with_needs(rows: list[IndexRow], source: Listing) -> tuple[list[str], str]:
    """Returns the sorted ids of these entries and of what their recipes need, and a warning if any of that is gone."""
    ids = {row.id for row in rows}
    needed = ids_needed(row.labels for row in rows) - ids
    gone = needed.difference(source.ids()) if needed else set()
    lacking = sum(not gone.isdisjoint(ids_needed([row.labels])) for row in rows)
    warning = (
        f"{source.place} lacks the headers of {counted(lacking, 'kernel')}, which will hit but cannot be rebuilt. "
        "`kernelcache pull` or `kernelcache run --record` brings them."
    )
    return sorted(ids | (needed - gone)), warning if lacking else ""
