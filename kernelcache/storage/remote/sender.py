"""Sends one cache's records to one remote: those that it compiles, and those that earlier processes left owed."""

import os
import random
import re
import sys
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from kernelcache.entries.entry import TUNING, Entry, supersedes
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.record import Check, Record, decode
from kernelcache.entries.run_entries import is_run_data
from kernelcache.entries.selection import least_recently_used
from kernelcache.errors import DamagedRecord, UnreadableRecord
from kernelcache.events.event import Events
from kernelcache.settings.folder import Folder
from kernelcache.settings.settings import Settings
from kernelcache.storage.local import debts
from kernelcache.storage.local.connection import StoreFault
from kernelcache.storage.local.debts import Debt
from kernelcache.storage.local.opening import store_in
from kernelcache.storage.remote import progress
from kernelcache.storage.remote.backend import SOCKET_TIMEOUT_SECONDS, Oversized, Refusal, Remote, RemoteFault
from kernelcache.storage.remote.circuit_breaker import CircuitBreaker
from kernelcache.storage.remote.uploads import Unsent, Upload, Uploads
from kernelcache.support.blob import MAX_IN_MEMORY
from kernelcache.support.imports import late
from kernelcache.support.limits import cause_of
from kernelcache.support.log import warn_once

if TYPE_CHECKING:
    from kernelcache.entries import pin_parts
    from kernelcache.storage.remote import pins, removal_log
else:
    pin_parts = late("kernelcache.entries.pin_parts")
    pins = late("kernelcache.storage.remote.pins")
    removal_log = late("kernelcache.storage.remote.removal_log")

# What a dead remote can make a job hold in memory. A record in a file holds a descriptor, and counts as a fixed size.
MAX_WAITING_BYTES = 256_000_000
_BYTES_FOR_A_FILE = 2_000_000
# A folder that the cache looks after is trimmed one shard at a time, so that no upload takes long. Each is
# measured about this often while uploads add up to its share of the limit.
_SHARDS, _TRIMS = 256, 20
# One new debt in this many clears out those whose entries are gone, so the store's limit bounds them too.
_SWEEP_EVERY = 256
# After so many refusals in a row the remote takes nothing from this process, and the other debts are left for later.
_MAX_REFUSALS = 8


class Sender:
    """Queues uploads, and ends the debt of each that arrives. No method raises."""

    def __init__(
        self,
        folder: Folder,
        breaker: CircuitBreaker,
        uploads: Uploads,
        settings: Settings,
        events: Events,
        report: Callable[[RemoteFault], None],
        check: Check,
    ) -> None:
        """`report` takes the faults that are not refusals. An owed record that fails `check` is not sent."""
        self.ledger = debts.ledger_for(folder, breaker.address, settings)
        self._store = store_in(folder)
        self._is_own = breaker.address == folder.network
        self._breaker = breaker
        self._uploads = uploads
        self._settings = settings
        self._events = events
        self._report = report
        self._check = check
        # New uploads, by id. The first fault of one is taken for an outage, so it is sent again when that has passed.
        self._on_first_try: set[str] = set()
        self._has_had_setback = False
        self._refusals_in_a_row = 0
        self._pins: pins.Pins | None = None

    def send(self, record: Record, debt: Debt) -> None:
        """Queues a record. If too much is in memory already, it waits in the store instead."""
        weight = debt.size if debt.size <= MAX_IN_MEMORY else _BYTES_FOR_A_FILE
        if self._uploads.weight() + weight > MAX_WAITING_BYTES:
            self._queue_from_the_store(debt, self._report_upload)
        else:
            self._on_first_try.add(debt.entry_id)
            send = partial(self._send, record, debt, self._report_upload)
            self._uploads.add(Upload(debt.entry_id, debt.size, weight, send, self._report_upload, lambda: None))
        if _may_end_unannounced():
            self._uploads.wait()
        if int.from_bytes(os.urandom(4)) % _SWEEP_EVERY == 0:
            with suppress(StoreFault):
                debts.sweep(self._store)

    def send_owed(self, only: Collection[Debt] | None = None) -> None:
        """Queues all that is owed, or `only` some of it. What another process is sending is left to that one."""
        owed = self.ledger.debts() if only is None else list(only)
        # So that a few which are always refused do not always come first. The job's own generator is left alone.
        random.SystemRandom().shuffle(owed)
        report = partial(self._report_old_upload, time.monotonic())
        self._refusals_in_a_row = 0
        for debt in owed:
            self._queue_from_the_store(debt, report)

    def _queue_from_the_store(self, debt: Debt, report: Callable[[RemoteFault], None]) -> None:
        def send() -> None:
            with debt.taken() as is_ours:
                if is_ours and self._refusals_in_a_row < _MAX_REFUSALS and (record := self._stored(debt)):
                    self._send(record, debt, report)

        too_slow = partial(self._note_too_large, debt, f"the remote {self._breaker.address} takes too long over it")
        self._uploads.add(Upload(debt.entry_id, debt.size, 0, send, report, too_slow))

    def _send(self, record: Record, debt: Debt, report: Callable[[RemoteFault], None]) -> None:
        """Uploads a record, or reports why the remote does not take it. Raises RemoteFault if that is down."""
        # Importing its library is no silence of the remote's.
        progress.moved(extra_seconds=SOCKET_TIMEOUT_SECONDS)
        remote = self._breaker.remote()
        progress.moved()
        try:
            # Even if another process is at it, since that one may end first.
            with debt.taken():
                self._upload(remote, record, debt)
            self._refusals_in_a_row = 0
            self._on_first_try.discard(debt.entry_id)
        except Oversized as refusal:
            self._note_too_large(debt, str(refusal))
            report(refusal)
        except RemoteFault as fault:
            if not isinstance(fault, Refusal):
                if debt.entry_id in self._on_first_try:
                    self._on_first_try.discard(debt.entry_id)
                    raise
                # If the remote still answers, the upload is to blame, as when a proxy cuts off what it finds too
                # large. Such a debt would otherwise trip the breaker of every later job, and cost each its hits.
                with suppress(Refusal):
                    remote.probe()
            self._refusals_in_a_row += 1
            report(Refusal(str(fault)))
        except (OSError, MemoryError, DamagedRecord) as error:
            report(Refusal(f"its entry cannot be read ({cause_of(error)})"))

    def _note_too_large(self, debt: Debt, cause: str) -> None:
        if debt.note_too_large():
            given_up = f"an upload is given up after {debts.MAX_TRIES} tries, as {cause}"
            warn_once(self.ledger.path, f"{given_up}. `kernelcache push` can still send it.")

    def _stored(self, debt: Debt) -> Record | None:
        """Reads the record that is owed. If the store no longer has it, the debt ends."""
        try:
            if (record := self._store.get(debt.entry_id)) and debt.is_for(record):
                return self._check(record)
        except (StoreFault, UnreadableRecord):
            return None
        except DamagedRecord:
            pass
        debt.end()
        return None

    def _upload(self, remote: Remote, record: Record, debt: Debt) -> None:
        entry = record.entry
        replace = debt.is_repair or (entry.role == TUNING and self._supersedes_what_is_in(remote, entry))
        is_new = remote.upload(record, self._settings.signing_key, replace=replace)
        debt.end()
        self.ledger.note_success()
        if is_new:
            self._events.counters.add(uploads=1)
            if self._is_own:
                self._trim(remote, entry.id, len(record.data))

    def _supersedes_what_is_in(self, remote: Remote, entry: Entry) -> bool:
        try:
            data = remote.get(entry.id, use=False)
            return data is not None and supersedes(entry, decode(data, entry.id, self._settings.signing_key).entry)
        except DamagedRecord as damage:
            return not isinstance(damage, UnreadableRecord)

    def _report_upload(self, fault: RemoteFault) -> None:
        if not isinstance(fault, Refusal):
            return self._report(fault)
        message = f"an upload failed, as {fault}."
        if re.search("(?i)read.?only|denied|permi|forbidden", str(fault)):
            message += " If it is meant for reading only, set KERNELCACHE_REMOTE_READ_ONLY=1."
        self._events.fault(f"upload to {self._breaker.address}", message)

    def _report_old_upload(self, queued: float, fault: RemoteFault) -> None:
        # A remote that fails at once, as a closed port does, costs little, and so is tried by every job.
        is_costly = isinstance(fault, Refusal | Unsent) or time.monotonic() - queued >= self._breaker.timeout
        if is_costly and not self._has_had_setback:
            self._has_had_setback = True
            self.ledger.note_setback()
        self._report_upload(fault)

    def _trim(self, remote: Remote, added: str, size: int) -> None:
        """Trims one shard to its share of the limit. It runs on some uploads only, as no process knows the total."""
        share = self._settings.max_size // _SHARDS + 1
        if int.from_bytes(os.urandom(8)) % share < size * _TRIMS:
            rows = [
                remote.row(listed, fetch=False)
                for listed in remote.list(added[:2])
                if listed.id != added and not is_run_data(listed.id)
            ]
            excess = size + sum(row.bytes for row in rows) - share
            if excess > 0 and (oldest := least_recently_used(self._not_pinned(remote, rows), excess)):
                remote.remove([row.id for row in oldest])
                removal_log.note(remote, [row.id for row in oldest], by="its size limit", is_eviction=True)
                self._events.counters.add(evictions=len(oldest))

    def _not_pinned(self, remote: Remote, rows: list[IndexRow]) -> list[IndexRow]:
        self._pins = self._pins or pins.Pins(remote)
        try:
            pinned = self._pins.ids()
        except pin_parts.UnreadablePin as fault:
            self._events.fault("pins", f"nothing is evicted, as {fault}.")
            return []
        return [row for row in rows if row.id not in pinned]


def _may_end_unannounced() -> bool:
    """Whether this process cannot count on its exit handlers, because they have run or it is a pool's worker.

    A pool may end its workers with SIGTERM once it has their results.
    """
    processes = sys.modules.get("multiprocessing.process")
    is_worker = processes and (
        processes.current_process().daemon
        or (processes.parent_process() and "concurrent.futures.process" in sys.modules)
    )
    return bool(is_worker) or not threading.main_thread().is_alive()
