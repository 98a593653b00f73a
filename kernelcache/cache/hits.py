"""What follows once a hit has been put to use: it is counted, noted for the run, and kept in memory."""

import os

from kernelcache.cache import verifying
from kernelcache.cache.query import Query
from kernelcache.cache.tiers import Tiers
from kernelcache.cache.walk import Hit
from kernelcache.entries.entry import NEEDS, Entry
from kernelcache.events import recording
from kernelcache.events.event import Event
from kernelcache.events.outcomes import HIT


def count(
    tiers: Tiers, query: Query, hit: Hit, *, is_contested: bool = False, waited: float = 0.0
) -> tuple[Entry, Event | None]:
    """Returns the entry for the caller, and the event if one was emitted.

    If it `is_contested`, the caller has refused another entry, which memory may hold under the same key. A hit
    saves none of the time that it has `waited` for another's compile.
    """
    entry, tier, record = hit
    name, origin = query.name or entry.name, query.origin or entry.origin
    if record is None:
        tiers.events.emit(event := Event(name, origin, HIT, tier, role=query.role))
        return entry, event
    tiers.events.note_use(entry.id)
    if tiers.local and NEEDS in entry.labels:
        tiers.local.mark_used(entry.labels[NEEDS].split())
    recording.note(record)
    saved = max(entry.compile_seconds - waited, 0.0)
    event = Event(
        name, origin, HIT, tier, saved, "", query.role, entry.id, entry.target, "", entry.toolchain, entry.created
    )
    if verifying.is_under_way() and verifying.is_a_kernel(query, entry):
        # It saves no time. It stays out of memory, and so may be found again.
        if not tiers.verified.get(entry.id):
            tiers.verified.insert(entry.id, True)
            tiers.events.emit(event._replace(seconds=0.0))
        return entry, None
    tiers.events.emit(event)
    if not query.load:
        tiers.untried.insert((os.getpid(), entry.id), event)
    # Another target's build must not be taken for this one's by a query that names it.
    has_own_key = query.has_siblings or entry.key.target != query.key.target
    key = entry.key if has_own_key else query.key
    if is_contested:
        tiers.table.discard(key)
    return tiers.remember(key, entry, len(record.data)), event


def forget_untried(tiers: Tiers, entry: Entry) -> Event | None:
    """Returns, once, the hit that was counted for an entry before anything had tried to load it."""
    event = tiers.untried.get(name := (os.getpid(), entry.id))
    tiers.untried.discard(name)
    return event
