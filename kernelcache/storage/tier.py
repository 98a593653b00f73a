"""Tier: a place that a cache looks in. The local store, a bundle and a remote are each one."""

from collections.abc import Collection
from typing import Protocol

from kernelcache.entries.entry import Entry
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.record import Record


class Tier(Protocol):
    """Records by id. A tier that cannot be used reports that itself, and then acts as if it were empty.

    `insist` is for a lookup whose miss would end the job: a remote is then asked even while it is being left alone.
    """

    @property
    def kind(self) -> str:
        """What an event calls it: DISK, BUNDLE or REMOTE."""

    @property
    def place(self) -> str:
        """Its path or its URL, with no credential."""

    @property
    def trouble(self) -> str:
        """Why it is being left alone, or ""."""

    def get(self, entry_id: str, *, use: bool, insist: bool) -> Record | None:
        """Returns a checked record, or raises DamagedRecord. With `use`, the entry counts as recently used."""

    def dated_ids(self, prefix: str, *, insist: bool) -> list[tuple[float, str]]:
        """Lists the ids that start with half an id or more, each after the time when it was stored."""

    def rows_near(self, wanted: IndexRow, *, widely: bool) -> list[IndexRow]:
        """Lists entries to compare a miss with. Without `widely`, a slow tier lists only that kernel's builds."""

    def put(self, record: Record, *, replace: bool) -> Record:
        """Offers it a record. Returns the one to use: an earlier one, if it keeps that and knows so at once."""

    def reject(self, entry: Entry) -> None:
        """Notes that an entry from it did not load, so that another build may take its place."""

    def remove(self, entry_ids: Collection[str] | None) -> None:
        """Removes these entries, or all for None, if the tier is the cache's own."""

    def close(self) -> None:
        """Finishes its work and lets go of its files. It can still be used afterwards."""
