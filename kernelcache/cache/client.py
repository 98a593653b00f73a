"""Client: what kernelcache's own compilers, adapters and commands may ask of a cache, beyond its public methods."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kernelcache.cache import closed_origins, keeping, misses, open_miss, verifying, walk
from kernelcache.cache.cache import Cache
from kernelcache.cache.claim import Claim, settle
from kernelcache.cache.request import Request
from kernelcache.cache.tiers import Tiers
from kernelcache.entries.entry import Entry
from kernelcache.entries.key import Key
from kernelcache.errors import ArgumentError, CacheMissError
from kernelcache.events.event import Event
from kernelcache.events.outcomes import BYPASS, RETRACED
from kernelcache.settings.address import Address
from kernelcache.settings.settings import Settings, environment
from kernelcache.support.table import Table

# By the text of the settings' variables, and the working directory.
_default_caches: Table[tuple[str, ...], Cache] = Table(16)


class Obtained(NamedTuple):
    """An entry, and whether it has just been compiled."""

    entry: Entry
    is_new: bool


class Client:
    """One cache, as the rest of kernelcache sees it."""

    def __init__(self, source: Cache | Settings) -> None:
        """Given settings, it makes a cache of its own."""
        self._tiers = tiers = source._tiers if isinstance(source, Cache) else Tiers(source)
        self.settings = tiers.settings
        # None where the cache is disabled.
        self.folder = tiers.folder
        self.events = tiers.events

    @property
    def is_verifying(self) -> bool:
        """Whether `run --verify` is under way, so that no shortcut may go round a claim."""
        return verifying.is_under_way()

    def is_closed(self, origin: str) -> bool:
        """Whether an origin's adapter has failed in this process. It should then leave its library alone."""
        return origin in closed_origins.closed

    def claim(self, request: Request) -> Claim:
        """Does what `Cache.claim` does."""
        return settle(self.begin(request))

    def begin(self, request: Request) -> Claim:
        """Makes a claim's first look, which neither waits nor raises. A miss goes on with `finish`, or is dropped.

        Under `run --verify` a hit looks like a miss, and must be finished too. `would_hit` tells them apart.
        """
        return Claim(self._tiers, request)

    def finish(self, claim: Claim, build: Callable[[], Entry]) -> Obtained:
        """Takes a claim from `begin` to its end, and calls `build` if nobody else has compiled it."""
        # Not `with`: an interrupt can land in a claim's `__enter__`, and skip its exit.
        try:
            settle(claim)
            return Obtained(claim.entry, False) if claim.entry else Obtained(claim.publish(build()), True)
        finally:
            claim.release()

    def obtain(self, request: Request, build: Callable[[], Entry]) -> Obtained:
        """Does what `Cache.get_or_compile` does."""
        return self.finish(self.begin(request), build)

    def bypass(self, name: str, origin: str, reason: str) -> None:
        """Counts a compile that no key can cover."""
        self.events.emit(Event(name, origin, BYPASS, reason=reason))

    def retrace(self, name: str, origin: str, reason: str) -> None:
        """Counts a graph that cannot be proven at one level, and is served from the next."""
        self.events.emit(Event(name, origin, RETRACED, reason=reason))

    def keep(self, entry: Entry, *, replace: bool = False) -> Entry:
        """Stores and shares an entry that no claim asked for. With `replace`, it takes the place of this machine's."""
        if replace and not self.is_closed(entry.origin):
            self._tiers.table.discard(entry.key)
        return keeping.keep(self._tiers, entry, replace=replace)

    def explain_by(self, memo: Key, kernel: Key) -> None:
        """If a memo was damaged or refused, makes that the reason for the miss of the kernel that it leads to."""
        self._tiers.pass_damage_on(memo.id, kernel.id)

    def holds(self, key: Key) -> bool:
        """Whether a claim would hit. It counts as neither a hit nor a miss."""
        return walk.holds(self._tiers, key)

    def keys_with_part(self, part: str) -> set[Key]:
        """Lists the keys in memory and in the store that have a part of this name, and no target."""
        rows = self._tiers.local.rows() if self._tiers.local else []
        keys = {Key(row.parts, "", row.toolchain) for row in rows if part in row.parts}
        return keys | {key for key in self._tiers.table if part in key.parts}

    def remove(self, keys: Collection[Key]) -> None:
        """Removes entries from memory and from the cache folder."""
        for key in keys:
            self._tiers.table.discard(key)
        for tier in self._tiers.all():
            tier.remove([key.id for key in keys])

    def finish_uploads(self) -> list[Address]:
        """Waits, within a bound, for the uploads. Returns the remotes' addresses."""
        for remote in self._tiers.remotes:
            remote.close()
        return [remote.address for remote in self._tiers.remotes]


def close_origin(origin: str) -> None:
    """Ends all serving and publishing for an origin in this process. Its claims, open or later, count as bypassed."""
    closed_origins.closed.add(origin)
    open_miss.bypass_all_of(origin, closed_origins.REASON)


@contextmanager
def strict_misses_raised() -> Iterator[None]:
    """Ends its block with CacheMissError if strict mode refused a compile during it, whoever caught that error."""
    messages: list[str] = []
    misses.strict_watchers.append(messages)
    try:
        yield
    except Exception:
        if not messages:
            raise
    finally:
        misses.strict_watchers[:] = [each for each in misses.strict_watchers if each is not messages]
    if messages:
        raise CacheMissError(messages[0])


def check_cache(cache: object) -> None:
    """Raises ArgumentError unless a `cache=` argument is a Cache or None."""
    if cache is not None and not isinstance(cache, Cache):
        raise ArgumentError(f"cache= takes a kernelcache.Cache, such as Cache(folder), not {cache!r:.80}")


def client_of(cache: Cache | None) -> Client:
    """Returns the client of a cache, or for None, of the one that the environment describes right now."""
    check_cache(cache)
    if cache is None:
        variables = environment()
        cache = _default_caches.get(variables) or _default_caches.insert(variables, _default_cache())
    return Client(cache)


def _default_cache() -> Cache:
    """Makes the default cache. A job that only changes its working directory keeps the one that it has."""
    made = Cache()
    earlier = filter(None, map(_default_caches.get, _default_caches))
    place = made._tiers.settings, made._tiers.folder
    return next((each for each in earlier if (each._tiers.settings, each._tiers.folder) == place), made)
