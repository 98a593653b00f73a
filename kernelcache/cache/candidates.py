"""Which entries would serve a query: its own, another toolchain's or target's, or one of its key's siblings."""

import dataclasses
from collections.abc import Iterable, Iterator

from kernelcache.cache.closed_origins import closed
from kernelcache.cache.query import Query
from kernelcache.cache.tiers import Tiers
from kernelcache.entries.entry import Entry
from kernelcache.entries.key import HALF_ID, SIBLING_PREFIX
from kernelcache.storage.tier import Tier


def in_memory(tiers: Tiers, query: Query) -> Iterable[Entry]:
    """Returns the entries of the table that may serve."""
    if query.has_siblings:
        family = query.key.id[:SIBLING_PREFIX]
        return filter(None, (tiers.table.get(key) for key in tiers.table if key.id.startswith(family)))
    entry = tiers.table.get(query.key)
    return () if entry is None else (entry,)


def candidate_ids(tiers: Tiers, query: Query, group: Iterable[Tier], insist: bool) -> Iterator[str]:
    """Yields the ids that may serve, the best first. It lists the tiers only when the exact ids are used up."""

    def latest_first(length: int) -> Iterator[str]:
        for entry_id in exact:
            dated = [each for tier in group for each in tier.dated_ids(entry_id[:length], insist=insist)]
            for _, found in sorted(dated, reverse=True):
                if found not in offered:
                    offered.add(found)
                    yield found

    # With no compiler, the exact ids are those of no entry.
    is_exact = not query.has_siblings and not query.any_toolchain
    if is_exact:
        # It nearly always hits, so the other targets' ids are not worked out before it has been tried.
        yield query.key.id
    exact = [query.key.id, *(dataclasses.replace(query.key, target=each).id for each in query.other_targets)]
    offered = set(exact)
    if query.has_siblings:
        yield from latest_first(SIBLING_PREFIX)
    elif is_exact:
        yield from exact[1:]
    if query.any_toolchain or tiers.settings.toolchain == "any":
        yield from latest_first(HALF_ID)


def serves(entry: Entry, query: Query) -> bool:
    """Whether a candidate is what was asked for."""
    asked, found = query.key, entry.key
    if found is not asked and found.parts != asked.parts:
        return False
    if (query.origin or entry.origin) in closed:
        return False
    if query.accept and query.has_siblings:
        return bool(found.sibling) and query.accept(entry)
    return found.sibling == asked.sibling
