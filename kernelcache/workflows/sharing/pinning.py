"""Chooses what a pin holds, in a remote or in the store, and sums it up."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from kernelcache.entries.entry import Entry
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.record import decode
from kernelcache.entries.run_entries import is_run_data
from kernelcache.entries.selection import Filter
from kernelcache.errors import DamagedRecord
from kernelcache.events.run_log import RunLog
from kernelcache.settings.settings import Settings
from kernelcache.storage.local.store import Store
from kernelcache.storage.remote.pins import Pins
from kernelcache.storage.store_as_remote import StoreAsRemote
from kernelcache.workflows.sharing.companions import with_companions
from kernelcache.workflows.sharing.needs import ids_needed, selected
from kernelcache.workflows.sharing.transfer import RemoteEntries
from kernelcache.workflows.sharing.usage import Usage


class Chosen(NamedTuple):
    """The ids to pin, some of which may not be there."""

    ids: set[str]
    # Such as "job train.py".
    source: str
    # Why there may be more, or "".
    gap: str = ""


class Amount(NamedTuple):
    """How much of a set of ids is in a place."""

    entries: int
    bytes: int
    missing: int


class PinPlace:
    """A remote, or else the store, with its pins and what it knows of jobs and runs."""

    def __init__(self, shared: RemoteEntries | None, store: Store, settings: Settings) -> None:
        self.entries = shared or store
        self.place = self.entries.place
        self.client = shared.client if shared else StoreAsRemote(store, settings.max_size)
        self.pins = Pins(self.client)
        self.usage = Usage(self.client, RunLog(store.folder))

    def rows(self, only: Collection[str] | None = None) -> list[IndexRow]:
        """Describes the entries, or `only` those with these ids."""
        listed = self.entries.rows() if isinstance(self.entries, Store) else self.entries.select(Filter())
        rows = [row for row in listed if not is_run_data(row.id) and (only is None or row.id in only)]
        return rows if isinstance(self.entries, Store) else self.entries.described(rows)

    def sizes(self) -> dict[str, int]:
        """Lists the size of each entry anew, by its id."""
        return {each.id: each.bytes for each in self.client.list() if not is_run_data(each.id)}

    def of_job(self, job: str) -> Chosen:
        """Chooses all that a job has used. A warm run skips much that a cold one built, so its earlier runs count."""
        usage = self.usage.of_job(job)
        rows = self.rows(usage.ids)
        ids = usage.recent | {row.id for row in rows} | ids_needed(row.labels for row in rows)
        return Chosen(ids, f"job {job}", usage.gap)

    def of_run(self, which: str) -> Chosen:
        """Chooses what a run has used, and what lies below its hits among the entries of the job's other runs."""
        run, ids = self.usage.of_run(which)
        candidates = self.rows(ids | self.usage.known_of_job(run.job).ids)
        used = [row for row in candidates if row.id in ids]
        return Chosen(ids | with_companions(used, candidates, self._read), f"run {run.id[:8]} of {run.job}")

    def matching(self, wanted: Filter) -> Chosen:
        """Chooses the entries that match, and those that go with them."""
        rows = self.rows()
        fields = [(name, value) for name, value in wanted._asdict().items() if value not in ((), None)]
        texts = (f"{name.rstrip('s')} {','.join(it) if isinstance(it, tuple) else f'{it:g} s'}" for name, it in fields)
        return Chosen(with_companions(selected(wanted, rows), rows, self._read), "; ".join(texts).replace("_than", ""))

    def _read(self, entry_id: str) -> Entry | None:
        # Nothing of it is run, so it needs no signature.
        with suppress(DamagedRecord):
            if (data := self.client.get(entry_id, use=False)) is not None:
                return decode(data, entry_id).entry
        return None


def together(parts: Sequence[Chosen]) -> Chosen:
    """Joins several choices."""
    ids, gaps = {entry_id for part in parts for entry_id in part.ids}, filter(None, (part.gap for part in parts))
    return Chosen(ids, ", ".join(part.source for part in parts), "; ".join(gaps))


def amount_of(ids: Collection[str], sizes: Mapping[str, int]) -> Amount:
    """Sums up the entries with these ids."""
    there = [sizes[entry_id] for entry_id in ids if entry_id in sizes]
    return Amount(len(there), sum(there), len(ids) - len(there))
