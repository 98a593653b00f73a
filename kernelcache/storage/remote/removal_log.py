"""A remote's log of what has been removed from it, and by what, so that a later miss can say so.

It is one entry, which each removal rewrites. Of two that do so at once one may be lost, and its cause is then unknown.
"""

import time
from collections.abc import Collection
from contextlib import suppress

import msgpack
import xxhash

from kernelcache.entries.entry import Entry, size_of
from kernelcache.entries.envelope import MALFORMED
from kernelcache.entries.explain import Removal
from kernelcache.entries.key import SIBLING_PREFIX
from kernelcache.entries.record import decode, encode
from kernelcache.entries.run_entries import REMOVALS, is_run_data, removals_key
from kernelcache.errors import DamagedRecord
from kernelcache.storage.remote import progress
from kernelcache.storage.remote.backend import Remote, RemoteFault
from kernelcache.support.unpacking import OverLimit, unpack

MAX_IDS, _MAX_BATCHES, _MAX_NAME = 100_000, 2000, 120
_MARK_BYTES = 8
_MAX_BYTES = 4 << 20
_KEY = removals_key("log")

# Its time, whether it was an eviction, what did it, and a mark for each entry.
_Batch = tuple[float, bool, str, bytes]


def note(remote: Remote, entry_ids: Collection[str], *, by: str, is_eviction: bool = False) -> None:
    """Logs that entries have been removed, if it can. `by` ends the sentence "it was removed by"."""
    marks = b"".join(_mark_of(entry_id) for entry_id in entry_ids if not is_run_data(entry_id))
    # The right to remove need not come with the right to write.
    with suppress(RemoteFault):
        if marks:
            earlier, written = _read(remote)
            batches = _within_bounds([(time.time(), is_eviction, by[:_MAX_NAME], marks), *earlier])
            # The service keeps the later of two, and another machine's clock may be ahead.
            created = max(time.time(), written + 0.001)
            entry = Entry(
                _KEY, msgpack.packb(batches), name="removals", origin="remote", role=REMOVALS, created=created
            )
            remote.upload(encode(entry), None, replace=True)


def find(remote: Remote, entry_ids: Collection[str], before: float) -> dict[str, Removal]:
    """Returns the latest removal before a moment of each of these entries, or of a sibling. Raises RemoteFault."""
    found = {entry_id: Removal(*each) for entry_id, each in remote.own_removals(entry_ids, before).items()}
    wanted = {entry_id: _mark_of(entry_id) for entry_id in entry_ids}
    for moment, is_eviction, by, marks in _read(remote)[0]:
        held = {marks[at : at + _MARK_BYTES] for at in range(0, len(marks), _MARK_BYTES)}
        for entry_id, mark in wanted.items():
            if mark in held and (found[entry_id].time if entry_id in found else 0) < moment <= before:
                found[entry_id] = Removal(moment, is_eviction, by)
    return found


def _within_bounds(batches: list[_Batch]) -> list[_Batch]:
    kept, room = [], MAX_IDS * _MARK_BYTES
    for moment, is_eviction, by, marks in batches[:_MAX_BATCHES]:
        if room > 0:
            kept.append((moment, is_eviction, by, marks[:room]))
        room -= len(marks)
    return kept


def _read(remote: Remote) -> tuple[list[_Batch], float]:
    """Returns the batches, the latest first, and when they were written. A damaged log counts as empty."""
    written = 0.0
    with suppress(DamagedRecord, progress.Oversized, OverLimit, *MALFORMED):
        with progress.at_most(_MAX_BYTES):
            data = remote.get(_KEY.id, use=False)
        if data is not None and size_of(entry := decode(data, _KEY.id).entry) <= _MAX_BYTES:
            written = entry.created
            rows = unpack(entry.binary, 1 + 5 * _MAX_BATCHES)
            batches = [(float(at), bool(is_eviction), by[:_MAX_NAME], marks) for at, is_eviction, by, marks in rows]
            if all(type(by) is str and type(marks) is bytes for _, _, by, marks in batches):
                return batches, written
    return [], written


def _mark_of(entry_id: str) -> bytes:
    return xxhash.xxh3_64_digest(entry_id[:SIBLING_PREFIX].encode())
