"""The walk through a cache's tiers: memory, the local store, and last the compiler."""

import dataclasses
import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, TypeVar

from kernelcache.cache import locks
from kernelcache.cache.connection import DamagedStore, StoreFault
from kernelcache.cache.counters import counters_for
from kernelcache.cache.entry import Entry
from kernelcache.cache.explain import explain, wanted_row
from kernelcache.cache.folder import choose_folder
from kernelcache.cache.key import Key
from kernelcache.cache.log import logger, warn_once
from kernelcache.cache.record import DamagedRecord
from kernelcache.cache.settings import Settings
from kernelcache.cache.store import Store, store_in
from kernelcache.cache.table import Table
from kernelcache.errors import ArgumentError, CacheMissError

T = TypeVar("T")
Build = Callable[[], Entry | bytes]

# More kernels than a large program uses, and tens of megabytes at their usual size.
TABLE_CAPACITY = 4096


class Request(NamedTuple):
    key: Key
    name: str = ""
    labels: Mapping[str, str] = {}
    # Where there is no compiler, another toolchain's entry is the only way to run.
    any_toolchain: bool = False
    # Entries that the loader has refused.
    rejected: Collection[Entry] = ()


class Tiers:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.folder = folder = None if settings.disable else choose_folder(settings.directory)
        if folder and folder.moved_because:
            advice = "Set KERNELCACHE_DIR to choose another folder on a local disk."
            warn_once(folder, f"{folder.moved_because}, so kernels are kept in {folder.path}. {advice}")
        self.store = store_in(folder) if folder else None
        self.counters = counters_for(folder)
        self.table: Table[Key, Entry] = Table(TABLE_CAPACITY)

    def obtain(self, request: Request, build: Build) -> tuple[Entry, bool]:
        """Returns the entry, and whether this call compiled it."""
        if request.rejected:
            self.table.discard(request.key)
        if entry := self.find(request):
            return entry, False
        if self.settings.strict:
            self.counters.add(misses=1)
            places = f"memory, {self.folder.path}" if self.folder else "memory"
            raise CacheMissError(
                f"{self._explain(request)}\nSearched: {places}. Unset KERNELCACHE_STRICT to compile it."
            )
        with locks.one_thread((self, request.key)), self._machine_lock(request):
            if entry := self.find(request, report=False):
                return entry, False
            self.counters.add(misses=1)
            if logger.isEnabledFor(logging.INFO):
                logger.info("kernelcache: %s", self._explain(request))
            return self.keep(self._compile(request.key, build), replace=bool(request.rejected)), True

    def find(self, request: Request, *, report: bool = True) -> Entry | None:
        """Counts a hit. Counting a miss is left to the caller, which may look twice."""
        if (entry := self.table.get(request.key)) and entry not in request.rejected:
            self.counters.memory_hits += 1
            return entry
        if entry := self.read(request, touch=True, report=report):
            self.counters.add(disk_hits=1, saved_seconds=entry.compile_seconds)
            return self.table.insert(request.key, entry)
        return None

    def read(self, request: Request, *, touch: bool, report: bool = True) -> Entry | None:
        key = request.key

        def candidates(store: Store) -> Iterator[str]:
            yield key.id
            if request.any_toolchain or self.settings.toolchain == "any":
                yield from (other for other in store.builds_of(key.id) if other != key.id)

        def read(store: Store) -> Entry | None:
            for entry_id in candidates(store):
                try:
                    entry = store.get(entry_id, touch=touch)
                except DamagedRecord as damage:
                    if report:
                        self.fault("entry", f"entry {entry_id[:8]} in {store.folder.path} is not used: {damage}.")
                    continue
                same_inputs = entry and (entry.key.parts, entry.target) == (key.parts, key.target)
                if same_inputs and entry not in request.rejected:
                    return entry
            return None

        return self.with_store(read, None, report=report)

    def keep(self, entry: Entry, *, replace: bool = False) -> Entry:
        limit = self.settings.max_size
        entry, evicted = self.with_store(lambda store: store.put(entry, limit, replace=replace), (entry, 0))
        if evicted:
            self.counters.add(evictions=evicted)
        return self.table.insert(entry.key, entry)

    def with_store(self, action: Callable[[Store], T], otherwise: T, *, report: bool = True) -> T:
        """The one place where a fault of the store becomes a warning instead of an error."""
        if self.store is None:
            return otherwise
        try:
            try:
                return action(self.store)
            except DamagedStore as damage:
                self.fault("damage", f"{damage}. Starting a new one.")
                self.store.discard(damage)
                return action(self.store)
        except StoreFault as fault:
            if report:
                self.fault("store", f"{fault}. New kernels may be kept in memory only; see KERNELCACHE_DIR.")
            return otherwise

    def fault(self, topic: str, message: str) -> None:
        self.counters.add(errors=1)
        warn_once((self.folder, topic), message)

    def _machine_lock(self, request: Request) -> AbstractContextManager[None]:
        if self.folder is None:
            return nullcontext()
        return locks.one_process(self.folder, request.key.id, request.name or request.key.id[:8])

    def _compile(self, key: Key, build: Build) -> Entry:
        started = time.perf_counter()
        built = build()
        seconds = time.perf_counter() - started
        entry = built if isinstance(built, Entry) else Entry(key, built)
        if entry.key != key:
            raise ArgumentError("build returned an entry whose key is not the one that was asked for")
        self.counters.add(compiles=1, compile_seconds=seconds)
        return entry if entry.compile_seconds else dataclasses.replace(entry, compile_seconds=seconds)

    def _explain(self, request: Request) -> str:
        wanted = wanted_row(request.key, request.name, request.labels)
        return self.with_store(lambda store: explain(wanted, store.rows()), explain(wanted, ()), report=False).text()
