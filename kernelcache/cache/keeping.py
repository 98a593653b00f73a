"""Puts a new entry in every tier that takes one."""

from contextlib import ExitStack

from kernelcache.cache.closed_origins import closed
from kernelcache.cache.tiers import Tiers
from kernelcache.entries.entry import REHEARSED, TUNING, Entry, changed, is_streamed, size_of
from kernelcache.entries.record import ENTRY_LIMIT, MAX_ENTRY_BYTES, Record, decode, encode
from kernelcache.errors import DamagedRecord
from kernelcache.events import recording
from kernelcache.support import rehearsal
from kernelcache.support.limits import cause_of
from kernelcache.support.units import format_size


def keep(tiers: Tiers, entry: Entry, *, replace: bool = False) -> Entry:
    """Stores and shares an entry, and returns the one that the cache now holds. No fault of the cache raises."""
    if revoked := tiers.revocations.current():
        entry = tiers.revocations.dated_after(entry) if tiers.revocations.is_newer_than_list(entry) else entry
    if entry.origin in closed or (revoked and revoked.of(entry)):
        return detached(tiers, entry)
    if card := rehearsal.card():
        # Whoever took the timings, they are the stand-in GPU's.
        if entry.role == TUNING:
            return detached(tiers, entry)
        entry = changed(entry, labels={**entry.labels, REHEARSED: card})
    if tiers.local or is_streamed(entry) or recording.is_under_way():
        record = _record_of(tiers, entry)
        if record is None:
            recording.note_gap()
            # Its files are still the caller's, who may change them.
            return entry if is_streamed(entry) else tiers.remember(entry.key, entry)
        record = _store(tiers, record, replace=replace)
        for remote in tiers.remotes:
            remote.share(record)
        recording.note(record)
        tiers.events.note_use(entry.id)
        return tiers.remember(entry.key, record.entry, len(record.data))
    return tiers.remember(entry.key, entry)


def detached(tiers: Tiers, entry: Entry) -> Entry:
    """Makes an entry that is not to be stored outlive the files that it was published from."""
    record = _record_of(tiers, entry) if is_streamed(entry) else None
    return record.entry if record else entry


def is_too_large(entry: Entry) -> bool:
    """Whether an entry is past the limit. It reads no file."""
    return size_of(entry) > MAX_ENTRY_BYTES


def _store(tiers: Tiers, record: Record, *, replace: bool) -> Record:
    """Puts a record in the store, and returns the one that is then there.

    Its debts come first. An entry that was stored without them would hit from then on, and never be uploaded.
    """
    if tiers.local is None:
        return record
    tiers.send_owed()
    with ExitStack() as stack:
        debts = [stack.enter_context(remote.owing(record)) for remote in tiers.remotes]
        kept = tiers.local.put(record, replace=replace)
        for remote, debt in zip(tiers.remotes, debts):
            if debt and not debt.is_for(kept):
                stack.enter_context(remote.owing(kept))
                debt.end()
    return kept


def _record_of(tiers: Tiers, entry: Entry) -> Record | None:
    name = entry.name or entry.id[:8]
    if is_too_large(entry):
        size = format_size(size_of(entry))
        tiers.events.fault(
            "too large", f"{name} is not cached: it takes {size}, over the fixed limit of {ENTRY_LIMIT} on one entry."
        )
        return None
    try:
        record = encode(entry, tiers.folder.scratch if tiers.folder else None)
        return decode(record.data, entry.id) if is_streamed(entry) else record
    except (OSError, MemoryError, DamagedRecord) as error:
        tiers.events.fault("packing", f"{name} is not cached: {cause_of(error)}.")
        return None
