"""Cache: the public face of the tiers."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from kernelcache.cache import closed_origins, hits, keeping, misses, verifying, walk
from kernelcache.cache.claim import Claim
from kernelcache.cache.query import Query
from kernelcache.cache.tiers import Tiers, added_bundles
from kernelcache.entries.entry import KERNEL, ROLES, Entry, supersedes
from kernelcache.entries.key import Key, checked_key
from kernelcache.errors import ArgumentError, Uncacheable
from kernelcache.events import membership
from kernelcache.events.counters import RUN_VARIABLE
from kernelcache.events.event import Events, unshared
from kernelcache.events.outcomes import BYPASS, MISS
from kernelcache.settings.address import Address
from kernelcache.settings.folder import Folder
from kernelcache.settings.settings import Settings, all_notices, read_settings
from kernelcache.support.imports import late
from kernelcache.support.job_signals import passed_on
from kernelcache.support.log import log_to_stderr, warn_once

if TYPE_CHECKING:
    from kernelcache.entries.revoked import Revoked
    from kernelcache.storage import bundle as bundle_files
else:
    bundle_files = late("kernelcache.storage.bundle")


class Cache:
    """Compiled artifacts by key: in memory, in a folder that any number of processes share, then in a remote.

    An argument left out comes from its KERNELCACHE_ variable, or else from the config file. Safe from threads and
    across fork. A fault of the folder or the remote never raises from a lookup or an insert: it is counted, logged
    once, and a miss.
    """

    @passed_on
    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        *,
        max_size: int | str | None = None,
        bundles: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None = None,
        remote: str | os.PathLike[str] | None = None,
        remote_read_only: bool | None = None,
        remote_timeout: float | str | None = None,
        remote_token: str | None = None,
        signing_key: str | bytes | None = None,
        private_key: str | bytes | None = None,
        trusted_keys: str | Iterable[str] | None = None,
        strict: bool | None = None,
        toolchain: str | None = None,
        disable: bool | None = None,
        log: str | None = None,
        max_wait: float | str | None = None,
    ) -> None:
        settings = read_settings(
            directory=directory,
            max_size=max_size,
            bundles=bundles,
            remote=remote,
            remote_read_only=remote_read_only,
            remote_timeout=remote_timeout,
            remote_token=remote_token,
            signing_key=signing_key,
            private_key=private_key,
            trusted_keys=trusted_keys,
            strict=strict,
            toolchain=toolchain,
            disable=disable,
            log=log,
            max_wait=max_wait,
        )
        if settings.log is not None:
            log_to_stderr(settings.log)
        for problem in settings.problems:
            if problem == settings.config_fault:
                stop = "" if problem.endswith("?") else "."
                warn_once(problem, f"{problem}{stop} Going on without it, and without remotes and bundles.")
            else:
                warn_once(problem, f"{problem}. Using the default.")
        # `kernelcache run` has said these once for all of its processes.
        if RUN_VARIABLE not in os.environ:
            for notice in all_notices(settings):
                warn_once(notice, notice)
        for variable in ("KERNELCACHE_SIGNING_KEY", "KERNELCACHE_PRIVATE_KEY", "KERNELCACHE_TRUSTED_KEYS"):
            if settings.signing_key is None and variable in os.environ:
                warn_once("empty key", f"{variable} is set but empty, so no signature is made or checked.")
        self._tiers = Tiers(settings)

    @property
    def settings(self) -> Settings:
        """Its settings, as they were read when it was made."""
        return self._tiers.settings

    @property
    def folder(self) -> Folder | None:
        """Its folder on this machine's disk, or None if it is disabled."""
        return self._tiers.folder

    @property
    def events(self) -> Events:
        """What counts and logs its hits, misses and faults."""
        return self._tiers.events

    def __repr__(self) -> str:
        folder = self._tiers.folder
        return f"Cache({folder.path!r})" if folder else "Cache(disable=True)"

    def __getstate__(self) -> Settings:
        """A cache is pickled as its settings, secrets and all, and opens its tiers anew in the other process."""
        return self._tiers.settings

    @passed_on
    def __setstate__(self, settings: Settings) -> None:
        self._tiers = Tiers(settings)

    def __enter__(self) -> "Cache":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @passed_on
    def __contains__(self, key: Key) -> bool:
        """Whether `get` would hit. It counts as neither a hit nor a miss."""
        return isinstance(walk.find(self._tiers, Query(checked_key(key)), use=False), walk.Hit)

    @passed_on
    def __len__(self) -> int:
        """Counts the entries in the folder, not those of bundles or a remote; with `disable`, those in memory."""
        if self._tiers.local is None:
            return len(self._tiers.table)
        return self._tiers.local.guarded(lambda store: store.usage(), (0, 0))[0]

    def __bool__(self) -> bool:
        """Returns True even when it is empty, so that `cache or default` means what it says."""
        return True

    @passed_on
    def claim(
        self,
        key: Key,
        *,
        name: str = "",
        origin: str = "",
        details: Mapping[str, str] | None = None,
        role: str = KERNEL,
        accept: Callable[[Entry], bool] | None = None,
        lock: bool = True,
        comparable: Callable[[Entry], Mapping[str, bytes] | None] | None = None,
    ) -> Claim:
        """Looks a key up. On a miss, others on this machine wait while the caller compiles and publishes.

        `name` is for people, and `origin` says what compiles it. `details` are readable parts that are outside the id.
        A "kernel" never changes. A "tuning" result is replaced by the next one that is published, and a "memo" is
        hidden from `ls` and `why`; neither of those roles is counted, waited for, or an error in strict mode.

        With `accept`, the key can have several entries. Each is offered to it until it returns True, and `publish`
        adds another. With `lock=False` nobody waits, which is needed where other ranks must join in the compile.

        `run --verify` compares all files of a stored entry and a new build. `comparable` gives instead the parts of an
        entry that every build repeats, by name, or None if its build is not repeatable.

        Raises CacheMissError for a kernel's miss in strict mode, and ArgumentError for a bad argument.
        """
        for option, function in (("accept", accept), ("comparable", comparable)):
            if function is not None and not callable(function):
                raise ArgumentError(f"{option}= takes a function of an Entry, not {function!r:.80}")
        # This checks them now, and not after a long compile.
        blank = Entry(
            checked_key(key), b"", name=name, origin=origin, details={} if details is None else details, role=role
        )
        query = Query(key, blank.name, blank.origin, blank.details, role, accept)
        claim = self.find(query._replace(comparable=comparable) if comparable else query)
        return claim.acquire(lock=lock and role == KERNEL)

    @passed_on
    def find(self, query: Query) -> Claim:
        """Looks a query up. It never waits for a compile, and never raises in strict mode.

        A hit is counted once the query's `load` has returned. A miss is not counted unless it goes on to
        `Claim.acquire`. Under `run --verify` a hit has no entry, and must be compiled too: `is_cached` tells.
        """
        if not (isinstance(query, Query) and isinstance(query.key, Key)):
            raise ArgumentError(f"find takes a kernelcache.Query of a Key, such as Query(key), not {query!r:.80}")
        if query.role not in ROLES:
            raise ArgumentError(f"a query's role must be one of {', '.join(ROLES)}, not {query.role!r}")
        membership.join()
        return Claim(self._tiers, query)

    @passed_on
    def bypass(self, reason: str | Uncacheable, *, name: str = "", origin: str = "") -> None:
        """Counts a compile that no key can cover, and logs why. Unlike a claim, it never raises in strict mode."""
        membership.join()
        self.events.emit(unshared(str(name) or "a kernel", str(origin), BYPASS, reason))

    @passed_on
    def get(self, key: Key) -> Entry | None:
        """Returns the key's entry, or None. It never waits for a compile, and never raises in strict mode."""
        tiers, query = self._tiers, Query(checked_key(key))
        membership.join()
        found = walk.find(tiers, query)
        tiers.send_owed()
        if isinstance(found, walk.Miss):
            tiers.events.emit(misses.event_of(query, MISS, "it was only looked up"))
            misses.log_miss(tiers, query, found.reason)
            return None
        if found.record and verifying.is_under_way():
            verifying.set_aside(tiers, query, found.entry, can_build=False)
        return hits.count(tiers, query, found)[0]

    @passed_on
    def insert(self, entry: Entry, *, replace: bool = False) -> Entry:
        """Stores an entry, and returns the one that the cache now holds: if the key was there, the earlier one.

        With `replace`, it takes the place of the one on this machine.
        """
        if not isinstance(entry, Entry):
            raise ArgumentError(f"insert takes a kernelcache.Entry, not {type(entry).__name__}")
        held = self._tiers.table.get(entry.key)
        if replace and entry.origin not in closed_origins.closed:
            self._tiers.table.discard(entry.key)
        elif held and held.key == entry.key and not supersedes(entry, held):
            entry = held
        return keeping.keep(self._tiers, entry, replace=replace)

    def get_or_compile(self, key: Key, build: Callable[[], Entry | bytes]) -> Entry:
        """Returns the key's entry. On a miss, one thread of one process calls `build()`, and the others wait for it.

        `build` returns an Entry, or just the binary. If it raises, nothing is stored. In strict mode a miss raises
        CacheMissError instead.
        """
        return self.find(Query(checked_key(key))).obtain(build).entry

    @passed_on
    def keys_with(self, part: str) -> set[Key]:
        """Lists the keys in memory and in the folder that have a part of this name, and no target."""
        rows = self._tiers.local.rows() if self._tiers.local else []
        keys = {Key(row.parts, "", row.toolchain) for row in rows if part in row.parts}
        return keys | {key for key in self._tiers.table if part in key.parts}

    @passed_on
    def remove(self, keys: Collection[Key]) -> None:
        """Removes entries from memory and from the folder. A remote keeps its own."""
        for key in keys:
            self._tiers.table.discard(checked_key(key))
        for tier in self._tiers.writable():
            tier.remove([key.id for key in keys])

    @passed_on
    def clear(self) -> None:
        """Removes every entry from the folder. A remote keeps its own, and other caches what they hold in memory."""
        self._tiers.table.clear()
        for tier in self._tiers.writable():
            tier.remove(None)

    @passed_on
    def close(self) -> None:
        """Waits for uploads, as the end of a process does, and frees files and memory. A later use reopens them."""
        self._tiers.close()


def cache_with(settings: Settings) -> Cache:
    """Makes a cache of settings that have been read already."""
    cache = Cache.__new__(Cache)
    cache.__setstate__(settings)
    return cache


@passed_on
def revoked_for(cache: Cache) -> "Revoked | None":
    """Returns what is revoked for a cache's jobs, or None if nothing ever was."""
    membership.join()
    return cache._tiers.revocations.current()


@passed_on
def join_run() -> None:
    """Under KERNELCACHE_AUTO, joins the job's run as a lookup does. It is for a compile that the cache does not see."""
    membership.join()


def finish_uploads(cache: Cache) -> list[Address]:
    """Waits, within a bound, for a cache's uploads. Returns the addresses of its remotes."""
    for remote in cache._tiers.remotes:
        remote.close()
    return [remote.address for remote in cache._tiers.remotes]


@passed_on
def add_bundle(bundle: Any) -> None:
    """Makes every cache in this process also read a bundle, in place. Raises BundleError if it cannot be read.

    It takes a path, or a package's data: `importlib.resources.files(package) / "kernels.kcb"`.
    """
    opened = bundle_files.Bundle(bundle)
    added_bundles[opened.place] = opened
