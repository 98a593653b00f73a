"""The walk through a cache's tiers: memory, the local store, bundles, remotes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from kernelcache.cache import verifying
from kernelcache.cache.candidates import candidate_ids, held_in_memory, read, serves
from kernelcache.cache.closed_origins import closed
from kernelcache.cache.request import Request
from kernelcache.cache.tiers import Tiers
from kernelcache.entries.entry import KERNEL, NEEDS, Entry
from kernelcache.entries.key import Key
from kernelcache.entries.record import Record
from kernelcache.events import recording
from kernelcache.events.event import MEMORY, REMOTE, Event
from kernelcache.events.outcomes import HIT
from kernelcache.storage.tier import Tier
from kernelcache.support.imports import late

if TYPE_CHECKING:
    from kernelcache.cache import fetching
else:
    fetching = late("kernelcache.cache.fetching")


def find(tiers: Tiers, request: Request, *, remotely: bool = True) -> Entry | None:
    """Returns the nearest entry that serves, and reports the hit. A miss is left to the caller."""
    for rejected in request.rejected:
        _take_back_hit(tiers, rejected)
    if request.origin in closed:
        return None
    if request.look:
        return request.look()
    if (entry := held_in_memory(tiers, request)) and _may_be_served(entry, request):
        tiers.events.emit(Event(request.name or entry.name, entry.origin, HIT, MEMORY, role=request.role))
        tiers.last_hit_in_memory = entry if request.role == KERNEL else None
        return entry
    entry = _find_stored(tiers, request, remotely=remotely)
    # Only now, so that a remote that the lookup has found down gets no more requests.
    tiers.send_owed()
    return entry


def holds(tiers: Tiers, key: Key) -> bool:
    """Whether `find` would hit. It counts as neither a hit nor a miss."""
    request, entry = Request(key), tiers.table.get(key)
    return bool((entry and _may_be_served(entry, request)) or next(stored(tiers, request, use=False), None))


def stored(tiers: Tiers, request: Request, *, use: bool, remotely: bool = True) -> Iterator[tuple[Tier, Record]]:
    """Yields each sound record that would serve. Any on this machine comes before the best in a remote.

    With `use`, it counts as used, and one from a remote is kept in the store.
    """
    # Where a miss is the end of the job, even a remote that has been slow or down is worth asking.
    insist = tiers.settings.strict or request.any_toolchain
    damage, has_read_any = None, False
    for group in tiers.groups(remotely=remotely):
        for entry_id in candidate_ids(tiers, request, group, insist):
            for tier in group:
                is_to_keep = use and tier.kind == REMOTE
                # After a rejection the store's copy may be the bad one, so the remote's own must be seen.
                if is_to_keep and not request.rejected:
                    source, record = fetching.fetch(tiers, tier, entry_id, insist=insist)
                else:
                    source, record = tier, read(tiers, tier, entry_id, use=use, insist=insist)
                has_read_any |= record is not None
                if record is None:
                    damage = damage or tiers.damage.get(entry_id)
                if record and request.has_rejected(record.entry):
                    tier.reject(record.entry)
                elif record and serves(record.entry, request) and _may_be_served(record.entry, request):
                    if is_to_keep and request.rejected:
                        record = fetching.take_in(tiers, record, replace=True)
                    yield source, record
    # What is built will have another id than a bad sibling, or than another target's or toolchain's build.
    if damage and not has_read_any:
        tiers.damage.insert(request.key.id, damage)


def _find_stored(tiers: Tiers, request: Request, *, remotely: bool) -> Entry | None:
    for tier, record in stored(tiers, request, use=True, remotely=remotely):
        entry = record.entry
        name, origin = request.name or entry.name, request.origin or entry.origin
        hit = Event(name, origin, HIT, tier.kind, entry.compile_seconds, "", request.role, entry.id, entry.target)
        is_to_verify = verifying.is_under_way() and verifying.is_a_kernel(request, entry)
        if not is_to_verify:
            tiers.events.emit(hit)
            tiers.hits.discard((entry.id, entry.created))
            tiers.hits.insert((entry.id, entry.created), hit)
        elif not tiers.verified.get(entry.id):
            tiers.verified.insert(entry.id, True)
            tiers.events.emit(hit._replace(seconds=0.0))
        tiers.events.note_use(entry.id)
        if tiers.local and NEEDS in entry.labels:
            tiers.local.mark_used(entry.labels[NEEDS].split())
        recording.note(record)
        if is_to_verify:
            return entry
        # Another target's build must not be taken for this one's by a request that names it.
        has_own_key = request.accept or entry.key.target != request.key.target
        return tiers.remember(entry.key if has_own_key else request.key, record.entry, len(record.data))
    return None


def _take_back_hit(tiers: Tiers, entry: Entry) -> None:
    """Uncounts the hit of an entry that did not load. A second call does nothing."""
    if entry is tiers.last_hit_in_memory:
        tiers.last_hit_in_memory = None
        tiers.events.counters.memory_hits -= 1
    if hit := tiers.hits.get((entry.id, entry.created)):
        tiers.hits.discard((entry.id, entry.created))
        tiers.events.take_back(hit)


def _may_be_served(entry: Entry, request: Request) -> bool:
    return (request.origin or entry.origin) not in closed and (not request.check or request.check(entry))
