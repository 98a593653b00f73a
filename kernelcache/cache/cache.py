"""Cache: the public face of the tiers."""

import os
from collections.abc import Iterable
from typing import Any

from kernelcache.cache.tiers import Build, Request, Tiers, added_bundles
from kernelcache.entries.entry import Entry
from kernelcache.entries.key import Key
from kernelcache.errors import ArgumentError
from kernelcache.settings.settings import environment, read_settings
from kernelcache.storage.bundle import Bundle
from kernelcache.storage.local.store import Store
from kernelcache.support.log import log_to_stderr, warn_once
from kernelcache.support.table import Table


class Cache:
    """Compiled artifacts by key: in memory, in a folder that any number of processes share, then in a remote.

    An argument left out comes from its KERNELCACHE_ variable. Safe from threads and across fork. A fault
    of the folder or the remote never raises from a lookup or an insert: it is counted, logged once, and a miss.
    """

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
        strict: bool | None = None,
        toolchain: str | None = None,
        disable: bool | None = None,
        log: str | None = None,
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
            strict=strict,
            toolchain=toolchain,
            disable=disable,
            log=log,
        )
        if settings.log is not None:
            log_to_stderr(settings.log)
        for problem in settings.problems:
            warn_once(problem, f"{problem}. Using the default.")
        if settings.signing_key is None and "KERNELCACHE_SIGNING_KEY" in os.environ:
            warn_once("empty key", "KERNELCACHE_SIGNING_KEY is set but empty, so no signature is made or checked.")
        self._tiers = Tiers(settings)

    def __repr__(self) -> str:
        folder = self._tiers.folder
        return f"Cache({folder.path!r})" if folder else "Cache(disable=True)"

    def __contains__(self, key: Key) -> bool:
        """Whether `get` would hit. It counts as neither a hit nor a miss."""
        return self._tiers.holds(_request(key).key)

    def __len__(self) -> int:
        """The entries in the folder, not those of bundles or a remote; with `disable`, those in memory."""
        if self._tiers.store is None:
            return len(self._tiers.table)
        return self._tiers.with_store(Store.usage, (0, 0))[0]

    def __bool__(self) -> bool:
        """An empty cache is still a cache, so `cache or default` means what it says."""
        return True

    def get(self, key: Key) -> Entry | None:
        entry = self._tiers.find(_request(key))
        if entry is None:
            self._tiers.miss(Request(key), would_compile=False)
        return entry

    def insert(self, entry: Entry) -> Entry:
        """Returns the entry that the cache now holds: if the key was already there, the earlier one."""
        if not isinstance(entry, Entry):
            raise ArgumentError(f"insert takes a kernelcache.Entry, not {type(entry).__name__}")
        held = self._tiers.table.get(entry.key)
        return self._tiers.keep(held if held and held.key == entry.key else entry)

    def get_or_compile(self, key: Key, build: Build) -> Entry:
        """On a miss, one thread of one process calls `build()`, which returns an Entry or just the binary.

        The others wait for it. If `build` raises, nothing is stored.
        """
        return self._tiers.obtain(_request(key), build)[0]

    def clear(self) -> None:
        """Removes every entry from the folder. A remote keeps its own, and other caches what they hold in memory."""
        self._tiers.clear()


def add_bundle(bundle: Any) -> None:
    """From now on, every cache in this process also reads this bundle, in place. Raises BundleError if it cannot.

    It takes a path, or a package's data: `importlib.resources.files(package) / "kernels.kcb"`.
    """
    opened = Bundle(bundle)
    added_bundles[opened.place] = opened


_defaults: Table[tuple[str, ...], Cache] = Table(16)


def check_cache(cache: object) -> None:
    if cache is not None and not isinstance(cache, Cache):
        raise ArgumentError(f"cache= takes a kernelcache.Cache, such as Cache(folder), not {cache!r:.80}")


def tiers_of(cache: Cache | None) -> Tiers:
    """With no cache given, those of the one that the environment describes right now."""
    check_cache(cache)
    if cache is None:
        variables = environment()
        cache = _defaults.get(variables) or _defaults.insert(variables, Cache())
    return cache._tiers


def _request(key: Key) -> Request:
    if not isinstance(key, Key):
        raise ArgumentError(f"a key is a kernelcache.Key, such as Key({{'source': text}}), not {key!r:.80}")
    return Request(key)
