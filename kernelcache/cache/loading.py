"""What follows when a loader refuses a cached binary: another build is tried, and last a new one."""

from collections.abc import Callable
from typing import TypeVar

from kernelcache.cache.tiers import Tiers
from kernelcache.entries.entry import Entry
from kernelcache.errors import DeviceError, LoadError

T = TypeVar("T")
# An entry, and whether it has just been compiled.
Obtained = tuple[Entry, bool]


class NoBuildLoads(DeviceError):
    """Even a new build is refused."""


def load_or_rebuild(
    first: Obtained,
    load: Callable[[Entry], T],
    obtain: Callable[[tuple[Entry, ...]], Obtained],
    tiers: Tiers,
    device: object,
) -> T:
    """`load` raises LoadError for a refusal, and `obtain` takes the entries that have been refused."""
    (entry, is_new), rejected = first, tuple[Entry, ...]()
    while True:
        try:
            return load(entry)
        except LoadError as error:
            problem = f"entry {entry.id[:8]} ({entry.name}, {entry.toolchain}) does not load on {device}: {error}"
            if is_new:
                raise NoBuildLoads(problem) from error
            tiers.fault("load", f"{problem}. Building it again.")
            rejected += (entry,)
            entry, is_new = obtain(rejected)
