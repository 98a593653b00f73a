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
from kernelcache.cache.explain import REBUILT, explain, wanted_row
from kernelcache.cache.folder import choose_folder
from kernelcache.cache.key import Key
from kernelcache.cache.log import logger, printable, warn_once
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
        # What was wrong with each stored entry that has been refused and not yet rebuilt.
        self._damage: Table[str, str] = Table(TABLE_CAPACITY)

    def obtain(self, request: Request, build: Build) -> tuple[Entry, bool]:
        """Returns the entry, and whether this call compiled it."""
        if request.rejected:
            self.table.discard(request.key)
            self._damage.insert(request.key.id, "it did not load")
        if entry := self.find(request):
            return entry, False
        if self.settings.strict:
            self.miss(request)
        with locks.one_thread((self, request.key)), self._machine_lock(request):
            if entry := self.find(request, report=False):
                return entry, False
            self.miss(request)
            return self.keep(self._compile(request.key, build), replace=bool(request.rejected)), True

    def look_up(self, request: Request) -> Entry | None:
        """For a library that compiles by itself on a miss, and then hands the result to `adopt`."""
        entry = self.find(request)
        if entry is None:
            self.miss(request)
        return entry

    def adopt(self, entry: Entry) -> None:
        if entry.compile_seconds:
            self.counters.add(compiles=1, compile_seconds=entry.compile_seconds)
        self.table.discard(entry.key)
        self.keep(entry, replace=True)

    def bypass(self, name: str, reason: str) -> None:
        self.counters.add(bypassed=1)
        logger.info("kernelcache: %s", printable(f"{name} is not cached: {reason}"))

    def holds(self, key: Key) -> bool:
        return (self.table.get(key) or self.read(Request(key), touch=False)) is not None

    def remove(self, keys: Collection[Key]) -> None:
        for key in keys:
            self.table.discard(key)
        self.with_store(lambda store: store.remove([key.id for key in keys]), None)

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
                    self._damage.insert(entry_id, str(damage))
                    if report:
                        self.fault("entry", f"entry {entry_id[:8]} in {store.folder.path} is not used: {damage}.")
                    continue
                same_inputs = entry and (entry.key.parts, entry.key.target) == (key.parts, key.target)
                if same_inputs and entry not in request.rejected:
                    return entry
            return None

        return self.with_store(read, None, report=report)

    def keep(self, entry: Entry, *, replace: bool = False) -> Entry:
        limit = self.settings.max_size
        if labels := self._damage_labels(entry.key):
            self._damage.discard(entry.id)
            entry = dataclasses.replace(entry, labels={**entry.labels, **labels})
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

    def miss(self, request: Request, *, would_compile: bool = True) -> None:
        self.counters.add(misses=1)
        if self.settings.strict and would_compile:
            places = f"memory, {self.folder.path}" if self.folder else "memory"
            advice = "Unset KERNELCACHE_STRICT to compile it."
            raise CacheMissError(f"{self._explain(request)}\nSearched: {places}. {advice}")
        if logger.isEnabledFor(logging.INFO):
            logger.info("kernelcache: %s", self._explain(request))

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

    def _damage_labels(self, key: Key) -> dict[str, str]:
        return {REBUILT: damage} if (damage := self._damage.get(key.id)) else {}

    def _explain(self, request: Request) -> str:
        wanted = wanted_row(request.key, request.name, {**request.labels, **self._damage_labels(request.key)})
        return self.with_store(lambda store: explain(wanted, store.rows()), explain(wanted, ()), report=False).text()
