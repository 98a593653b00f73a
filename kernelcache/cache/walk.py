"""The walk through a cache's tiers: memory, the local store, bundles, remotes."""

from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from kernelcache.cache.candidates import candidate_ids, in_memory, serves
from kernelcache.cache.closed_origins import closed
from kernelcache.cache.query import Query
from kernelcache.cache.tiers import Tiers
from kernelcache.entries.entry import Entry, content_digest
from kernelcache.entries.record import Record
from kernelcache.errors import DamagedRecord, RefusedRecord, RevokedRecord
from kernelcache.events.event import BUNDLE, MEMORY, REMOTE
from kernelcache.storage.tier import Tier
from kernelcache.support.imports import late

if TYPE_CHECKING:
    from kernelcache.cache import fetching
else:
    fetching = late("kernelcache.cache.fetching")


class Hit(NamedTuple):
    """An entry that serves, and the kind of tier that had it. One from memory has no record."""

    entry: Entry
    tier: str
    record: Record | None


class Miss(NamedTuple):
    """No entry serves. `reason` says what was wrong with one that might have, or is ""."""

    reason: str
    # Why a remote could not be asked, or "".
    outage: str = ""


def find(
    tiers: Tiers, query: Query, rejected: Collection[Entry] = (), *, use: bool = True, remotely: bool = True
) -> Hit | Miss:
    """Looks for the nearest entry that serves and has not been rejected. It counts nothing, and waits for no compile.

    With `use`, the entry counts as recently used, and one from a remote is kept in the store.
    """
    if query.origin in closed:
        return Miss("")
    for entry in in_memory(tiers, query):
        if not (rejected and _is_among(entry, rejected)) and serves(entry, query):
            return Hit(entry, MEMORY, None)
    # Where a miss is the end of the job, even a remote that has been slow or down is worth asking.
    insist = tiers.settings.strict or query.any_toolchain
    damage, has_read_any = list[str](), False
    for group in tiers.groups(remotely=remotely):
        for entry_id in candidate_ids(tiers, query, group, insist):
            for tier in group:
                try:
                    source, record = _read(tiers, tier, entry_id, use=use, insist=insist, afresh=bool(rejected))
                except RevokedRecord as revocation:
                    damage.insert(0, str(revocation))
                    continue
                except DamagedRecord as fault:
                    damage.append(_reported(tiers, tier, entry_id, fault))
                    continue
                if record is None:
                    continue
                has_read_any = True
                if _is_among(record.entry, rejected):
                    if tier.kind == REMOTE:
                        fetching.reject(tiers, tier, record.entry)
                elif serves(record.entry, query):
                    if rejected and tier.kind == REMOTE:
                        record = fetching.take_in(tiers, record, replace=True)
                    return Hit(record.entry, source.kind, record)
    # If a sound entry did not fit, the damaged one may well not have either.
    reason = damage[0] if damage and not has_read_any else ""
    outage = next(filter(None, (remote.trouble for remote in tiers.remotes if remotely)), "")
    # `revoke` removes the copies that it can reach. Which sibling would have fitted, only the job's past shows.
    if not (reason or outage or has_read_any or query.has_siblings) and (revoked := tiers.revocations.current()):
        reason = next((f"{each.told()}; no later build is there" for each in revoked.standing(query.key.id)), "")
    return Miss(reason, outage)


def _read(
    tiers: Tiers, tier: Tier, entry_id: str, *, use: bool, insist: bool, afresh: bool
) -> tuple[Tier, Record | None]:
    """Returns a record after the tier that it came from, or raises DamagedRecord.

    A remote is read `afresh` after a rejection, since the copy that another process has fetched may be the bad one.
    """
    if use and tier.kind == REMOTE and not afresh:
        return fetching.fetch(tiers, tier, entry_id, insist=insist)
    record = tier.get(entry_id, use=use, insist=insist)
    # Every cache of a process may read the same bundle, so a bundle cannot know what is revoked.
    return tier, record and (tiers.revocations.check(record) if tier.kind == BUNDLE else record)


def _is_among(entry: Entry, rejected: Collection[Entry]) -> bool:
    """Whether an entry has the key and the files of a rejected one. It holds no whole file in memory."""
    return any(each.key == entry.key and content_digest(each) == content_digest(entry) for each in rejected)


def _reported(tiers: Tiers, tier: Tier, entry_id: str, fault: DamagedRecord) -> str:
    """Counts a damaged or refused record once, however often it is read. Returns what is wrong with it."""
    is_refused = isinstance(fault, RefusedRecord)
    if not tiers.reported.get((entry_id, tier.place)):
        tiers.reported.insert((entry_id, tier.place), True)
        tiers.events.counters.add(refused=is_refused)
        message = f"entry {entry_id[:8]} in {tier.place} is not used: {fault}."
        tiers.events.fault("signature" if is_refused else "entry", message)
    return f"it was refused, as {fault}" if is_refused else str(fault)
