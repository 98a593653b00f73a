"""Which entries would serve a request: its own, another toolchain's or target's, or one of its key's siblings."""

import dataclasses
from collections.abc import Iterable, Iterator

from kernelcache.cache.request import Request
from kernelcache.cache.tiers import Tiers
from kernelcache.entries.entry import Entry
from kernelcache.entries.key import HALF_ID, SIBLING_PREFIX
from kernelcache.entries.record import Record
from kernelcache.errors import DamagedRecord, RefusedRecord
from kernelcache.storage.tier import Tier


def held_in_memory(tiers: Tiers, request: Request) -> Entry | None:
    """Returns an entry of the table that serves."""
    if request.accept:
        family = request.key.id[:SIBLING_PREFIX]
        siblings = (tiers.table.get(key) for key in tiers.table if key.id.startswith(family))
        return next(
            (each for each in siblings if each and not request.has_rejected(each) and serves(each, request)), None
        )
    entry = tiers.table.get(request.key)
    if entry and request.has_rejected(entry):
        tiers.table.discard(request.key)
        return None
    return entry


def candidate_ids(tiers: Tiers, request: Request, group: Iterable[Tier], insist: bool) -> Iterator[str]:
    """Yields the ids that may serve, the best first. It lists the tiers only when the exact ids are used up."""

    def latest_first(length: int) -> Iterator[str]:
        for entry_id in exact:
            dated = [each for tier in group for each in tier.dated_ids(entry_id[:length], insist=insist)]
            for _, found in sorted(dated, reverse=True):
                if found not in offered:
                    offered.add(found)
                    yield found

    # With no compiler, the exact ids are those of no entry.
    is_exact = not request.accept and not request.any_toolchain
    if is_exact:
        # It nearly always hits, so the other targets' ids are not worked out before it has been tried.
        yield request.key.id
    exact = [request.key.id, *(dataclasses.replace(request.key, target=each).id for each in request.other_targets)]
    offered = set(exact)
    if request.accept:
        yield from latest_first(SIBLING_PREFIX)
    elif is_exact:
        yield from exact[1:]
    if request.any_toolchain or tiers.settings.toolchain == "any":
        yield from latest_first(HALF_ID)


def serves(entry: Entry, request: Request) -> bool:
    """Whether the entry of a candidate id is what was asked for."""
    if entry.key.parts != request.key.parts:
        return False
    if request.accept:
        return bool(entry.key.sibling) and request.accept(entry)
    return entry.key.sibling == request.key.sibling


def read(tiers: Tiers, tier: Tier, entry_id: str, *, use: bool, insist: bool) -> Record | None:
    """Returns a tier's record. One that is damaged or refused is a miss, and is reported once."""
    try:
        return tier.get(entry_id, use=use, insist=insist)
    except DamagedRecord as damage:
        is_refused = isinstance(damage, RefusedRecord)
        if not tiers.reported.get((entry_id, tier.place)):
            tiers.reported.insert((entry_id, tier.place), True)
            tiers.events.counters.add(refused=is_refused)
            message = f"entry {entry_id[:8]} in {tier.place} is not used: {damage}."
            tiers.events.fault("signature" if is_refused else "entry", message)
        tiers.damage.insert(entry_id, f"it was refused, as {damage}" if is_refused else str(damage))
        return None
