"""What follows when a loader refuses a cached binary: another build is tried, and last a new one."""

from collections.abc import Callable
from typing import TypeVar

from kernelcache.cache.client import Client, Obtained
from kernelcache.entries.entry import Entry
from kernelcache.errors import DeviceError, LoadError

T = TypeVar("T")


class NoBuildLoads(DeviceError):
    """Even a new build is refused."""


def load_or_rebuild(
    first: Obtained,
    load: Callable[[Entry], T],
    obtain: Callable[[tuple[Entry, ...]], Obtained],
    client: Client,
    device: object,
) -> T:
    """Loads the first entry that the device takes, or raises NoBuildLoads.

    `load` raises LoadError for a refusal, and `obtain` takes the entries that have been refused.
    """
    (entry, is_new), rejected = first, tuple[Entry, ...]()
    while True:
        try:
            return load(entry)
        except LoadError as error:
            problem = f"entry {entry.id[:8]} ({entry.name}, {entry.toolchain}) does not load on {device}: {error}"
            if is_new:
                raise NoBuildLoads(problem) from error
            client.events.fault("load", f"{problem}. Building it again.")
            rejected += (entry,)
            entry, is_new = obtain(rejected)
