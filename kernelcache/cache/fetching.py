"""Fetches an entry from a remote once for the whole machine: a lookup joins another's fetch that is under way."""

import time
from contextlib import suppress
from typing import TYPE_CHECKING

from kernelcache.cache.tiers import Tiers
from kernelcache.entries.entry import Entry
from kernelcache.entries.record import Record
from kernelcache.errors import DamagedRecord
from kernelcache.storage.local.fetch_lock import FETCHED, MISSING, UNANSWERED, FetchLock
from kernelcache.storage.tier import Tier

if TYPE_CHECKING:
    from kernelcache.storage.remote.tier import RemoteTier


def fetch(tiers: Tiers, tier: Tier, entry_id: str, *, insist: bool) -> tuple[Tier, Record | None]:
    """Brings an entry into the store. Returns it after the tier that it came from: the store, if another fetched it."""
    remote = next((each for each in tiers.remotes if each is tier), None)
    if tiers.local is None or remote is None or (remote.trouble and not insist):
        # No request will be made, so there is none to share.
        record = tier.get(entry_id, use=True, insist=insist)
        return tier, record and take_in(tiers, record)
    lock = FetchLock(tiers.local.store.folder, remote.place, entry_id)
    try:
        with lock:
            return _fetch_or_join(tiers, tiers.local, remote, lock, entry_id, insist=insist)
    finally:
        # An interrupt can cut the first release short.
        lock.release()


def _fetch_or_join(
    tiers: Tiers, local: Tier, remote: "RemoteTier", lock: FetchLock, entry_id: str, *, insist: bool
) -> tuple[Tier, Record | None]:
    started = time.monotonic()
    joined = lock.take_or_join()
    # An entry moves from there to the store, so looking in this order cannot miss it.
    record = tiers.prefetched(remote.place).get(entry_id)
    if record is None:
        with suppress(DamagedRecord):
            if held := local.get(entry_id, use=True, insist=False):
                lock.outcome = FETCHED
                return local, held
        if joined == MISSING and not insist:
            return remote, None
        if joined == UNANSWERED and not insist and time.monotonic() - started >= tiers.settings.remote_timeout / 2:
            # Otherwise each rank would sit through a timeout for every other.
            remote.give_up("it did not answer another process on this machine")
            return remote, None
        # A bad entry raises, and leaves no outcome: each process must find it, to know that its build replaces it.
        record = remote.get(entry_id, use=True, insist=insist)
    if record:
        lock.outcome = FETCHED
        return remote, take_in(tiers, record)
    lock.outcome = UNANSWERED if remote.trouble else MISSING
    return remote, None


def reject(tiers: Tiers, tier: Tier, entry: Entry) -> None:
    """Notes that a remote's entry did not load, so that the next build takes its place there."""
    tiers.prefetched(tier.place).remove([entry.id])
    for remote in tiers.remotes:
        if remote is tier:
            remote.reject(entry)


def take_in(tiers: Tiers, record: Record, *, replace: bool = False) -> Record:
    """Keeps a remote's checked record in the store, and returns the one that is then there."""
    if tiers.local:
        record = tiers.local.put(record, replace=replace)
    for remote in tiers.remotes:
        tiers.prefetched(remote.place).remove([record.entry.id])
    return record
