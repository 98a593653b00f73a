"""Tier: a place that a cache looks in. The store, a bundle, what was prefetched and a remote are each one."""

from typing import Protocol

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

    def get(self, entry_id: str, *, use: bool, insist: bool) -> Record | None:
        """Returns a checked record, or raises DamagedRecord. With `use`, the entry counts as recently used."""

    def dated_ids(self, prefix: str, *, insist: bool) -> list[tuple[float, str]]:
        """Lists the ids that start with half an id or more, each after the time when it was stored."""
