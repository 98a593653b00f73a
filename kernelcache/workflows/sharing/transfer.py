"""A remote as the command line sees it: listed, and copied to and from in parallel. Faults raise."""

import operator
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from kernelcache.entries.entry import CONTAINS, TUNING, Entry, supersedes
from kernelcache.entries.envelope import check_can_share, is_trusted, signature_in
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.key import HALF_ID
from kernelcache.entries.record import Record, decode
from kernelcache.entries.revoked import Revoked
from kernelcache.entries.run_entries import is_run_data
from kernelcache.entries.selection import Filter
from kernelcache.entries.signing import only_trusts, signers_of
from kernelcache.errors import ArgumentError, DamagedRecord, RefusedRecord, RevokedRecord, UnreadableRecord
from kernelcache.events.counters import counters_for
from kernelcache.settings.address import BACK_ENDS, FOLDER, Address
from kernelcache.settings.settings import Settings
from kernelcache.storage.local.debts import ledger_for
from kernelcache.storage.local.store import Store
from kernelcache.storage.remote.backend import Listed, Refusal, RemoteFault, open_remote
from kernelcache.storage.upkeep import check_room
from kernelcache.support.imports import late
from kernelcache.support.threads import side_by_side
from kernelcache.support.units import encodable
from kernelcache.workflows.sharing.known_revocations import keep_revocations, known_revocations, renew_revocations
from kernelcache.workflows.sharing.needs import ids_needed, selected
from kernelcache.workflows.sharing.remote_copies import seems_sound

if TYPE_CHECKING:
    from kernelcache.storage.remote import job_lists, removal_log
    from kernelcache.workflows.sharing import shared_runs
else:
    job_lists = late("kernelcache.storage.remote.job_lists")
    removal_log = late("kernelcache.storage.remote.removal_log")
    shared_runs = late("kernelcache.workflows.sharing.shared_runs")

T = TypeVar("T")
R = TypeVar("R")
Progress = Callable[[Iterable[Any], str, int], Iterable[Any]]

# Transfers wait on the network, so the number of cores does not matter.
DEFAULT_JOBS = 8
# Headers are small, so more of them are read at once.
_HEADER_READERS = 32
# Up to this many entries are asked for one by one, since a whole listing may be of millions.
_FEW = 64


class Copied(NamedTuple):
    """How many entries were copied, how many were there already, and which failed."""

    copied: int
    present: int
    # The id and the cause.
    failed: list[tuple[str, str]]
    # Those that were left out, as they are revoked.
    revoked: int = 0


def _quietly(items: Iterable[T], *_: object) -> Iterable[T]:
    return items


class RemoteEntries:
    """The entries of one remote, listed once. Its run reports and jobs' lists are not among them."""

    def __init__(
        self, address: Address, settings: Settings, progress: Progress = _quietly, jobs: int = DEFAULT_JOBS
    ) -> None:
        self.place = str(address)
        # The token is for KERNELCACHE_REMOTE's host, if that is set, and no other gets to see it.
        if settings.remote is None or settings.remote[:2] == address[:2]:
            address = address.with_token(settings.remote_token)
        self.client = open_remote(address, settings.remote_timeout)
        self._settings = settings
        self._progress = progress
        self._jobs = jobs
        self._revoked = Revoked([], [], None)

    @property
    def knows_uses(self) -> bool:
        """Whether a row's time can be that of a use, from the service or a job's list, and not only of an upload."""
        return bool(self._uses) or any(each.index_row is not None for each in self._listed.values())

    def ids(self, prefix: str = "") -> list[str]:
        """Lists the ids that start with `prefix`."""
        return [entry_id for entry_id in self._listed if entry_id.startswith(prefix)]

    def ids_in_lists(self) -> set[str]:
        """Returns the ids that jobs have used, whether or not they are still there."""
        return {use.id for uses in self._uses.values() for use in uses}

    def usage(self) -> tuple[int, int]:
        """Counts the entries, and the bytes of their records."""
        return len(self._listed), sum(each.bytes for each in self._listed.values())

    def rows(self) -> list[IndexRow]:
        """Describes every entry, which may read its header."""
        return self.described(self.select(Filter()))

    def rows_of(self, entry_ids: Collection[str]) -> list[IndexRow]:
        """Describes those of these entries that are there."""
        listed = self._listing_of([*entry_ids])
        there = [listed[each] for each in entry_ids if each in listed]
        return self._each(self.client.row, there, "Reading", max(self._jobs, _HEADER_READERS))

    def get(self, entry_id: str) -> Record | None:
        """Fetches one checked record, or raises DamagedRecord."""
        data = self.client.get(entry_id, use=False)
        return None if data is None else decode(data, entry_id, self._settings.signing_key)

    def signers(self, entry_id: str) -> set[bytes]:
        """Names those who claim to have signed an entry, unchecked. It reads only the first bytes."""
        return signers_of(signature_in(partial(self.client.read_part, entry_id)))

    def describe(self, row: IndexRow) -> Entry | None:
        """Returns the entry of one of its rows, with no files."""
        return self.client.describe(row.id)

    def select(self, wanted: Filter) -> list[IndexRow]:
        """Lists the entries that match. The rows may be blank, unless the filter needed their headers."""
        by_age = Filter(older_than=wanted.older_than, newer_than=wanted.newer_than)
        rows = by_age.select(self.client.row(each, fetch=False) for each in self._listed.values())
        return rows if wanted == by_age else wanted.select(self.described(rows))

    def described(self, rows: list[IndexRow]) -> list[IndexRow]:
        """Fills in the rows that are blank."""

        def filled(row: IndexRow) -> IndexRow:
            return row if row.created else self.client.row(self._listed[row.id])

        return self._each(filled, rows, "Reading", max(self._jobs, _HEADER_READERS))

    def check_exists(self) -> None:
        """Raises RemoteFault for a missing folder, so that a mistyped one does not pass for an empty remote."""
        if self.client.address.scheme == FOLDER and not os.path.isdir(self.place):
            raise RemoteFault(f"there is no folder {self.place}")

    def check_writable(self) -> None:
        """Raises ArgumentError if the settings forbid changing the remote."""
        if self._settings.remote_read_only:
            raise ArgumentError(f"KERNELCACHE_REMOTE_READ_ONLY is set, so {self.place} is not changed")

    def remove(self, entry_ids: Collection[str], by: str = "rm") -> None:
        """Removes entries, and has the remote remember `by` which command, and from which machine."""
        self.check_writable()
        self.client.remove(entry_ids)
        removal_log.note(self.client, entry_ids, by=f"`kernelcache {by}` on {encodable(os.uname().nodename)}")

    def sweep(self) -> None:
        """Deletes what killed writers left behind, and reports and lists that are past their bounds."""
        self.check_writable()
        self.client.sweep()
        shared_runs.trim(self.client)

    def push(
        self, store: Store, ids: list[str], read: Callable[[str], Record | None] | None = None, *, repair: bool = False
    ) -> Copied:
        """Uploads the entries of the store that the remote lacks, and replaces those that show a fault.

        With `repair`, it downloads and checks each entry that is there. So it does for the records of a `read`.
        """
        self.check_writable()
        self.client.probe()
        self._revoked = revoked = renew_revocations(store.folder, self._settings.signing_key, self.client)
        if read:
            return self.copy_each(lambda entry_id: self._check_and_send(store, entry_id, read), ids, "Pushing")
        listed = self._listing_of(ids)
        ledger = ledger_for(store.folder, self.client.address, self._settings)
        repairs = {debt.entry_id: debt for debt in ledger.debts() if debt.is_repair}
        checks_all = repair or self._has_an_earlier_shared_key(store, [listed[each] for each in ids if each in listed])

        def send(entry_id: str) -> bool:
            if (there := listed.get(entry_id)) is None:
                return self._upload(store, entry_id, store.get(entry_id), replace=False)
            # What is there may be sound, and yet not load.
            if entry_id in repairs and (record := store.get(entry_id)) and repairs[entry_id].is_for(record):
                return self._upload(store, entry_id, record, replace=True)
            ours = None if checks_all or entry_id in repairs else next(store.rows(entry_id), None)
            if ours and (revocation := revoked.of(ours)):
                raise RevokedRecord(revocation.told())
            # What is there may be an earlier build than this one, and revoked.
            is_in_doubt = ours and revoked.digest and (revoked.until_for_one_like(ours) or CONTAINS in ours.labels)
            if ours and not is_in_doubt and seems_sound(self.client, there, ours, self._settings.signing_key):
                return False
            return self._check_and_send(store, entry_id, store.get)

        pushed = self.copy_each(send, ids, "Pushing")
        ledger.settle(set(ids).difference(entry_id for entry_id, _ in pushed.failed))
        return pushed

    def pull(self, store: Store, wanted: Filter) -> Copied:
        """Copies into the store the entries that match and those that serve them, and then what their recipes need."""
        self._begin_pulling(store)
        rows = selected(wanted, self.rows()) if wanted.targets else self.select(wanted)
        check_room(sum(row.bytes for row in rows), self._settings.max_size)
        labels: list[Mapping[str, str]] = []

        def fetch(entry_id: str) -> bool:
            if (is_new := self._fetch(store, entry_id, labels)) is None:
                raise DamagedRecord("it is damaged, or has just been removed")
            return is_new

        ids = [row.id for row in rows]
        first = self.copy_each(fetch, ids, "Pulling")
        if not (needed := sorted(ids_needed(labels).intersection(self._listed).difference(ids))):
            return first
        second = self.copy_each(fetch, needed, "Pulling headers")
        return Copied(*map(operator.add, first, second))

    def pull_ids(self, store: Store, ids: list[str]) -> Copied:
        """Copies these entries into the store, with no listing. One that the remote lacks is not counted."""
        self._begin_pulling(store)
        return self.copy_each(lambda entry_id: self._fetch(store, entry_id, []), ids, "Pulling")

    def copy_each(self, copy: Callable[[str], bool | None], ids: list[str], description: str) -> Copied:
        """Copies each entry. It goes on past a bad one, but not past a remote that is gone."""

        revoked: list[str] = []

        def attempt(entry_id: str) -> bool | str | None:
            try:
                return copy(entry_id)
            except RevokedRecord:
                revoked.append(entry_id)
                return None
            except (DamagedRecord, Refusal) as error:
                return str(error)

        results = self._each(attempt, ids, description, self._jobs)
        counts = Counter(results)
        failed = [(entry_id, cause) for entry_id, cause in zip(ids, results) if isinstance(cause, str)]
        return Copied(counts[True], counts[False], failed, len(revoked))

    def _begin_pulling(self, store: Store) -> None:
        self.check_exists()
        self._revoked = known_revocations(store.folder, self._settings.signing_key, self.client)
        keep_revocations(store.folder, self._settings.signing_key, self.client)

    def _listing_of(self, ids: list[str]) -> dict[str, Listed]:
        """Lists at least those of these entries that are there."""
        if len(ids) > _FEW:
            return self.client.entries()
        parts = side_by_side(self.client.entries, {entry_id[:HALF_ID] for entry_id in ids}, self._jobs)
        return {entry_id: each for part in parts for entry_id, each in part.items()}

    def _has_an_earlier_shared_key(self, store: Store, listed: list[Listed]) -> bool:
        """Whether KERNELCACHE_SIGNING_KEY has been changed. An HMAC does not name its key, so the oldest is checked."""
        keys = self._settings.signing_key
        if not (keys and keys.shared and listed):
            return False
        return self._download(store, min(listed, key=lambda each: each.time).id)[1]

    def _download(self, store: Store, entry_id: str) -> tuple[Entry | None, bool]:
        """Returns the remote's entry if it is sound and has this machine's signatures, and whether it is bad."""
        try:
            if (data := self.client.get(entry_id, use=False, scratch=store.folder.scratch)) is None:
                return None, False
            found = self._revoked.check(decode(data, entry_id, self._settings.signing_key))
            return (None, True) if self._lacks_own_signature(found) else (found.entry, False)
        except UnreadableRecord:
            raise
        except DamagedRecord:
            return None, True

    def _check_and_send(self, store: Store, entry_id: str, read: Callable[[str], Record | None]) -> bool:
        """Uploads a record unless the remote has a sound copy that it does not supersede. Returns whether it did."""
        there, is_bad = self._download(store, entry_id)
        if there and there.role != TUNING:
            return False
        if record := read(entry_id):
            self._revoked.check(record)
        if there and record and not supersedes(record.entry, there):
            return False
        if is_bad and only_trusts(self._settings.signing_key):
            raise Refusal("what is there cannot be verified, and replacing it needs KERNELCACHE_PRIVATE_KEY")
        sent = self._upload(store, entry_id, record, replace=is_bad or there is not None)
        if is_bad and not sent:
            raise Refusal("the service keeps a copy that is not signed with this key; give it the key too")
        return sent

    def _upload(self, store: Store, entry_id: str, record: Record | None, *, replace: bool) -> bool:
        if record is None:
            raise DamagedRecord("it has just been removed")
        check_can_share(self._revoked.check(record).data, entry_id, self._settings.signing_key)
        sent = self.client.upload(record, self._settings.signing_key, replace=replace)
        counters_for(store.folder).add(uploads=sent)
        return sent

    def _lacks_own_signature(self, record: Record) -> bool:
        """Whether one of this machine's keys could sign a record of the remote, and has not."""
        keys, entry_id = self._settings.signing_key, record.entry.id
        if keys is None or only_trusts(keys):
            return False
        # The service signs as it serves, but only for as long as it trusts the signature that it has stored.
        if BACK_ENDS[self.client.address.scheme] == "http" and (stored := self.signers(entry_id)):
            return not keys.signers() <= stored
        return not all(is_trusted(record.data, entry_id, key) for key in keys.each_that_signs())

    def _fetch(self, store: Store, entry_id: str, labels: list[Mapping[str, str]]) -> bool | None:
        """Returns whether the store got an entry that it lacked, or None if neither has it. Notes its labels."""
        counters = counters_for(store.folder)
        with suppress(DamagedRecord):
            if (held := store.get(entry_id, use=True)) and self._revoked.check(held).entry.role != TUNING:
                labels.append(held.entry.labels)
                return False
        if (data := self.client.get(entry_id, use=False, scratch=store.folder.scratch)) is None:
            return None
        try:
            record = self._revoked.check(decode(data, entry_id, self._settings.signing_key))
        except RefusedRecord:
            counters.add(refused=1)
            raise
        labels.append(record.entry.labels)
        stored = store.put(record, self._settings.max_size, check=self._revoked.check)
        counters.add(evictions=stored.evicted)
        return stored.is_new

    @cached_property
    def _everything(self) -> dict[str, Listed]:
        return self.client.entries()

    @cached_property
    def _uses(self) -> "dict[str, Sequence[job_lists.Use]]":
        return job_lists.read_all(self.client, self._everything)

    @cached_property
    def _listed(self) -> dict[str, Listed]:
        """The entries, each with the time of its last use by any job if that is later than its own."""
        listed = {entry_id: each for entry_id, each in self._everything.items() if not is_run_data(entry_id)}
        for uses in self._uses.values():
            for use in uses:
                if use.id in listed and use.time > listed[use.id].time:
                    listed[use.id] = listed[use.id]._replace(time=use.time)
        return listed

    def _each(self, function: Callable[[T], R], items: Sequence[T], description: str, jobs: int) -> list[R]:
        return side_by_side(function, items, jobs, lambda results: self._progress(results, description, len(items)))
