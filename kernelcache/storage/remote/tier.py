"""The remote tier of a cache: checked lookups, and signed uploads."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, TypeVar

from kernelcache.entries.entry import NEEDS, TUNING, Entry, content_digest
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.key import HALF_ID, ID
from kernelcache.entries.record import Check, Record, decode
from kernelcache.entries.run_entries import REVOCATIONS_PREFIX
from kernelcache.errors import DamagedRecord, UnreadableRecord
from kernelcache.events import membership
from kernelcache.events.event import REMOTE, Events
from kernelcache.settings.address import BACK_ENDS, Address
from kernelcache.settings.folder import Folder
from kernelcache.settings.settings import Settings
from kernelcache.storage.local.debts import Debt, may_upload
from kernelcache.storage.remote import revocation_log
from kernelcache.storage.remote.backend import REQUESTS_AT_ONCE, Listed, Remote, RemoteFault
from kernelcache.storage.remote.circuit_breaker import CircuitBreaker
from kernelcache.storage.remote.hits import Hits
from kernelcache.storage.remote.outages import OutageNote
from kernelcache.storage.remote.sender import Sender
from kernelcache.storage.remote.uploads import Unsent, Uploads
from kernelcache.support import forks
from kernelcache.support.imports import late
from kernelcache.support.table import Table
from kernelcache.support.threads import side_by_side

if TYPE_CHECKING:
    from kernelcache.entries.revocations import Revocation
    from kernelcache.storage.remote import removal_log
else:
    removal_log = late("kernelcache.storage.remote.removal_log")

T = TypeVar("T")

_REMEMBERED_IDS = 4096
# How many of a remote's latest entries a strict miss is compared with. Each takes a read of its header.
_COMPARED = 50
# The longest that explaining a miss waits, in timeouts.
_EXPLAINING_TIMEOUTS = 3
_BAD_RECORD = "damaged"

# By address and timeout, so that all caches in a process pay for a dead remote once.
_connections: dict[tuple[Address, float], tuple[CircuitBreaker, Uploads, Hits]] = {}


class RemoteTier:
    """A remote as a Tier. No method raises for a fault of the remote."""

    kind = REMOTE

    def __init__(
        self, address: Address, settings: Settings, events: Events, folder: Folder, check: Check, *, is_own: bool
    ) -> None:
        """`is_own` is for KERNELCACHE_DIR on a network file system, which the cache trims and clears."""
        self.address = address
        self.place = str(address)
        self._is_own = is_own
        self._is_service = BACK_ENDS[address.scheme] == "http"
        self._settings = settings
        self._events = events
        self._check = check
        self._scratch = folder.scratch
        breaker = CircuitBreaker(address, settings.remote_timeout, OutageNote(self.place, settings.remote_timeout))
        connection = _connections.setdefault((address, breaker.timeout), (breaker, Uploads(breaker), Hits(breaker)))
        self._breaker, self._uploads, self._hits = connection
        self.sender = Sender(folder, self._breaker, self._uploads, settings, events, self._report, check)
        # Ids that are there or on their way.
        self._shared: Table[str, bool] = Table(_REMEMBERED_IDS)
        # Ids that hold something bad: _BAD_RECORD, or the digest of files that did not load.
        self._bad: Table[str, str] = Table(_REMEMBERED_IDS)

    @property
    def trouble(self) -> str:
        """Why the remote is being left alone, or ""."""
        return self._breaker.trouble

    def get(self, entry_id: str, *, use: bool, insist: bool) -> Record | None:
        """Returns a checked record. If it raises DamagedRecord, the next upload of that id replaces what is there."""
        self._shared.discard(entry_id)
        try:
            data = self._ask(lambda remote: remote.get(entry_id, use=use, scratch=self._scratch), None, insist)
            record = None if data is None else self._check(decode(data, entry_id, self._settings.signing_key))
        except DamagedRecord as damage:
            if not isinstance(damage, UnreadableRecord):
                self._bad.insert(entry_id, _BAD_RECORD)
            raise
        if record:
            self._shared.insert(entry_id, True)
            if use:
                self._note_hit(record.entry)
        return record

    def revocations(self) -> "list[Revocation] | None":
        """Returns its list of revocations, or None if it cannot be asked now."""
        return self._ask(revocation_log.read, None, insist=False)

    def dated_ids(self, prefix: str, *, insist: bool) -> list[tuple[float, str]]:
        """Lists the ids with a prefix, each after the time of its upload."""
        return [(each.time, each.id) for each in self._ask(lambda remote: remote.list(prefix), list[Listed](), insist)]

    def rows_near(self, wanted: IndexRow, *, widely: bool) -> list[IndexRow]:
        """Lists as many as come in a few timeouts. They only explain a miss, so a failure trips nothing."""
        rows: list[IndexRow] = []

        def gather(remote: Remote) -> None:
            listed = remote.entries(wanted.id[:HALF_ID])
            if widely and not listed:
                listed = remote.entries_like(wanted)
            latest = sorted(listed.values(), key=lambda each: -each.time)
            rows.extend(remote.row(each, fetch=False) for each in latest[_COMPARED:])
            side_by_side(lambda each: rows.append(remote.row(each)), latest[:_COMPARED], REQUESTS_AT_ONCE)

        self._for_explaining(gather)
        return rows.copy()

    def describe(self, row: IndexRow) -> Entry | None:
        """Returns the entry of one of its rows, with no files, to explain a miss by."""
        return self._for_explaining(lambda remote: remote.describe(row.id))

    @contextmanager
    def owing(self, record: Record) -> Iterator[Debt | None]:
        """Notes that a record is owed, if `share` would upload it. The block stores the record."""
        if debt := self._debt_for(record):
            self._events.note_debt(self.sender.ledger.path)
            with self.sender.ledger.noting(debt):
                yield debt
        else:
            yield None

    def share(self, record: Record) -> None:
        """Queues an upload. Others may rely on what is there, so it replaces only a bad entry or an earlier tuning."""
        if debt := self._debt_for(record):
            self._shared.insert(debt.entry_id, True)
            self._bad.discard(debt.entry_id)
            self.sender.send(record, debt)

    def reject(self, entry: Entry) -> None:
        """Notes that an entry did not load, so that a build with other bytes replaces it."""
        self._shared.discard(entry.id)
        self._bad.insert(entry.id, content_digest(entry))

    def give_up(self, cause: str) -> None:
        """Leaves the remote alone for a while, as after a lookup that failed, for a fault that was seen elsewhere."""
        self._report(self._breaker.trip(RemoteFault(f"the remote {self.place} cannot be used: {cause}")))

    def remove(self, entry_ids: Collection[str] | None) -> None:
        """Removes entries from a network folder, from where they would otherwise come back. It has no timeout."""
        if self._is_own and not self._settings.remote_read_only:
            self._uploads.wait()
            self._shared.clear()
            try:
                remote = self._breaker.remote()
                chosen = remote.entries() if entry_ids is None else entry_ids
                remote.remove(removed := [each for each in chosen if not each.startswith(REVOCATIONS_PREFIX)])
                if entry_ids is not None:
                    removal_log.note(remote, removed, by="a program, through kc.Cache")
            except RemoteFault as fault:
                self._report(fault)

    def close(self) -> None:
        """Waits, within a bound, for the uploads."""
        _wait_for(self._uploads, self._hits)

    def _debt_for(self, record: Record) -> Debt | None:
        """Names the debt of a record that is to be uploaded."""
        entry = record.entry
        if not may_upload(self._settings) or (self._shared.get(entry.id) and entry.role != TUNING):
            return None
        bad = self._bad.get(entry.id)
        return self.sender.ledger.debt_for(record, is_repair=bad is not None and bad != content_digest(entry))

    def _note_hit(self, entry: Entry) -> None:
        """Has a hit count as a use, where neither the service nor `kernelcache run` sees to that."""
        if not (self._settings.remote_read_only or membership.runs() or self._is_service):
            self._hits.add([entry.id, *filter(ID.fullmatch, entry.labels.get(NEEDS, "").split())])

    def _for_explaining(self, action: Callable[[Remote], T]) -> T | None:
        if not self._breaker.is_down():
            with suppress(RemoteFault):
                return self._breaker.in_time(action, at_most=_EXPLAINING_TIMEOUTS * self._breaker.timeout)
        return None

    def _ask(self, action: Callable[[Remote], T], otherwise: T, insist: bool) -> T:
        try:
            return self._breaker.ask(action, otherwise, insist=insist)
        except RemoteFault as fault:
            self._report(fault)
            return otherwise

    def _report(self, fault: RemoteFault) -> None:
        if self._breaker.is_old_news:
            self._events.count_fault()
            return
        self._events.fault(
            # The count of unsent uploads may not hide the warning that it is dead, or be hidden by that.
            (self.place, isinstance(fault, Unsent)),
            f"{fault}. Going on without it for now; see KERNELCACHE_{'DIR' if self._is_own else 'REMOTE'}. "
            "Uploads are tried again later, and `kernelcache push` sends what it lacks.",
        )


def remote_tiers(folder: Folder, settings: Settings, events: Events, check: Check) -> list[RemoteTier]:
    """Makes a cache's remote tiers: its folder if that is on a network file system, and the remote of its settings."""
    addresses = folder.remotes(settings.remote and settings.remote.with_token(settings.remote_token))
    return [RemoteTier(each, settings, events, folder, check, is_own=each is folder.network) for each in addresses]


def _wait_for(uploads: Uploads, hits: Hits) -> None:
    # Side by side, so that a remote that has hung costs one wait.
    hits.hurry()
    uploads.wait()
    hits.wait()


def _finish() -> None:
    for _, uploads, hits in list(_connections.values()):
        _wait_for(uploads, hits)


def _start_child() -> None:
    for breaker, uploads, hits in _connections.values():
        breaker.start_child()
        uploads.reset()
        hits.reset()


os.register_at_fork(after_in_child=_start_child)
forks.at_any_exit(_finish)
