"""The store as the service uses it. What goes in and what goes out is checked, and counted in the folder."""

import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TypeVar

from kernelcache.entries.envelope import is_trusted, open_envelope, sign
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.key import HALF_ID
from kernelcache.entries.masked_entries import with_masked_names
from kernelcache.entries.record import Record, decode
from kernelcache.entries.revocations import LIST_ID
from kernelcache.entries.run_entries import REVOCATIONS_PREFIX, RUN_ROLES, is_run_data
from kernelcache.entries.signing import Keys, only_trusts, signers_of
from kernelcache.entries.versions import FORMAT_VERSION
from kernelcache.errors import DamagedRecord, RefusedRecord
from kernelcache.events.event import DISK, Event, Events
from kernelcache.events.outcomes import HIT
from kernelcache.server.revoked_list import RevokedList
from kernelcache.settings.settings import Settings
from kernelcache.storage.local.store import Store
from kernelcache.storage.remote.headers import read_description, read_length
from kernelcache.support.blob import Blob
from kernelcache.support.table import Table

T = TypeVar("T")

# A record up to this size is handled in memory. A longer one moves in pieces of this size, from or to a file.
SHORT_BYTES = 512 << 10
# A listing that takes longer than this is reused, so that pages and scrapes take a tenth of the service's time.
_SLOW_SECONDS = 0.2
_REUSE = 10
_LONG_READS = 4
_REMEMBERED_SIGNATURES = 10_000


class Served:
    """The service's store. Any method may raise StoreFault."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self.store = store
        self.limit = settings.max_size
        self._signing_key = settings.signing_key
        self._can_sign = settings.signing_key is not None and not only_trusts(settings.signing_key)
        self._events = Events(store.folder)
        self._revocations = RevokedList(store.folder, settings.signing_key)
        # Found damaged, and not yet replaced. Listings leave these out, so that a push sends them.
        self._damaged: set[str] = set()
        # What long records start with once they are signed, by id and stored start. So only a first reader waits.
        self._signed_starts: Table[tuple[str, bytes], bytes] = Table(_REMEMBERED_SIGNATURES)
        # A record of format version 1 has no header apart, and is read whole.
        self._header_reads = threading.Semaphore(_LONG_READS)
        self._listing = threading.Lock()
        self._rows: list[IndexRow] = []
        self._rows_good_until = 0.0

    def get(self, entry_id: str, *, use: bool) -> Blob | None:
        """Returns a record as it is stored. With `use`, a hit is counted.

        Of a long one only the header is checked, or its reader, who checks it all, would take the wait for silence.
        """
        if entry_id == LIST_ID:
            return self._revocations.record()
        self._damaged.discard(entry_id)
        try:
            if (data := self.mending(lambda: self.store.read(entry_id, use=use))) is None:
                return None
            if len(data) <= SHORT_BYTES:
                entry, data = decode(data, entry_id)
            else:
                with self._header_reads:
                    entry, data = _by_its_header(data, entry_id)
        except DamagedRecord as damage:
            self._events.fault("entry", f"entry {entry_id[:8]} in {self.store.place} is not served: {damage}.")
            self._damaged.add(entry_id)
            return None
        if use:
            self._events.emit(Event(entry.name, entry.origin, HIT, DISK, entry.compile_seconds, role=entry.role))
        return data

    def would_sign(self, entry_id: str, data: Blob) -> bool:
        """Whether a record must go through `signed`. A long one is spared if it names the service's own signers."""
        if not self._can_sign or (keys := self._keys_for(entry_id)) is None:
            return False
        return len(data) <= SHORT_BYTES or signers_of(open_envelope(data).signature) != keys.signers()

    def signed(self, entry_id: str, data: Blob) -> Blob:
        """Signs a record anew only if the service vouches for it, or a new key would bless what a stolen one signed."""
        envelope = open_envelope(data)
        name, rest = (entry_id, data.part(0, envelope.start).read()), data.part(envelope.marker)
        if start := self._signed_starts.get(name):
            return Blob(start) + rest
        if not self._can_vouch_for(entry_id, data):
            return data
        data = sign(data, entry_id, self._signing_key)
        if len(data) > SHORT_BYTES:
            self._signed_starts.insert(name, data.part(0, len(data) - len(rest)).read())
        return data

    def unchecked(self, entry_id: str) -> Blob | None:
        """Returns a record as it is stored, for a client that reads only its header."""
        with suppress(DamagedRecord):
            return self.mending(lambda: self.store.read(entry_id, use=False))
        return None

    def put(self, entry_id: str, data: Blob) -> bool:
        """Returns whether a record was stored, or raises DamagedRecord. `supersedes` says what it replaces."""
        if entry_id.startswith(REVOCATIONS_PREFIX):
            return self._revocations.add(entry_id, data)
        try:
            record = decode(data, entry_id, self._keys_for(entry_id))
        except RefusedRecord:
            self._events.counters.add(refused=1)
            raise
        if is_run_data(entry_id) and (record.entry.role not in RUN_ROLES or record.entry.recipe):
            raise DamagedRecord("its id is kept for a run's report, a job's list, a pin or a log of removals")
        if (revoked := self._revocations.revoked).of(record.entry):
            return False
        stored = self.mending(lambda: self.store.put(record, self.limit, check=revoked.check))
        if not stored.is_new and (
            not self._can_vouch_for(entry_id, stored.record.data) or self._adds_a_signer(record, stored.record)
        ):
            stored = self.mending(lambda: self.store.put(record, self.limit, replace=True))
        self._damaged.discard(entry_id)
        self._events.counters.add(uploads=stored.is_new and not is_run_data(entry_id), evictions=stored.evicted)
        return stored.is_new

    def mark_used(self, entry_ids: Collection[str]) -> None:
        """Counts entries as used now, though not as hits."""
        self.mending(lambda: self.store.mark_used(entry_ids))

    def listing(self, prefix: str) -> list[dict[str, object]]:
        """Describes the entries whose ids start with `prefix`."""
        rows = self.mending(lambda: list(self.store.rows(prefix)))
        return _described([row for row in rows if row.id not in self._damaged])

    def listing_like(self, entry_id: str, name: str, target: str) -> list[dict[str, object]]:
        """Describes a bounded number of entries to compare a miss with: its other builds, its namesakes and others."""
        wanted = IndexRow(entry_id, name, target, "", {}, {}, 0.0, 0.0, 0, 0.0)
        found = self.mending(lambda: [*self.store.rows_like(wanted), *self.store.rows(entry_id[:HALF_ID])])
        return _described([*{row.id: row for row in found if not is_run_data(row.id)}.values()])

    def rows(self) -> list[IndexRow]:
        """Lists all but run data, for showing. The rows of a large store may be some seconds old."""
        with self._listing:
            if (started := time.monotonic()) >= self._rows_good_until:
                rows = self.mending(lambda: list(self.store.rows()))
                self._rows = [with_masked_names(row) for row in rows if not is_run_data(row.id)]
                took = time.monotonic() - started
                if took > _SLOW_SECONDS:
                    self._rows_good_until = started + took * _REUSE
            return self._rows

    def mending(self, action: Callable[[], T]) -> T:
        """Runs `action`, in a new database if this one is ruined, as a job does."""
        return self.store.mending(action, self._events)

    def _keys_for(self, entry_id: str) -> Keys | None:
        return None if is_run_data(entry_id) else self._signing_key

    def _can_vouch_for(self, entry_id: str, data: Blob) -> bool:
        """Whether a stored record has a signature that is still trusted, or has none and the service can sign it."""
        if (keys := self._keys_for(entry_id)) is None:
            return True
        if open_envelope(data).signature is None:
            return self._can_sign
        return is_trusted(data, entry_id, keys)

    def _adds_a_signer(self, upload: Record, stored: Record) -> bool:
        """Whether a trusted upload has a signature that the stored record lacks, as when a key is rotated."""
        if (keys := self._keys_for(upload.entry.id)) is None:
            return False
        held = signers_of(open_envelope(stored.data).signature) or keys.signers()
        return not signers_of(open_envelope(upload.data).signature) <= held


def _by_its_header(data: Blob, entry_id: str) -> Record:
    """Returns a record whose entry has no files. Raises DamagedRecord if its header or its length is wrong."""

    def read(start: int, stop: int) -> bytes:
        return data.part(start, stop).read()

    if read_length(read) != len(data):
        raise DamagedRecord("it is cut short or malformed (its length is wrong)")
    return Record(read_description(read, entry_id), data)


def _described(rows: list[IndexRow]) -> list[dict[str, object]]:
    fields = IndexRow._fields[: IndexRow._fields.index("bundle")]
    return [dict(zip(fields, row), format=FORMAT_VERSION) for row in rows]
