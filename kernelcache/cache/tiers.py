"""The walk through a cache's tiers: memory, the local store, bundles, and last the compiler."""

import dataclasses
import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import NamedTuple, TypeVar

from kernelcache.cache import locks, recording
from kernelcache.cache.bundle import Bundle
from kernelcache.cache.connection import DamagedStore, StoreFault
from kernelcache.cache.counters import counters_for
from kernelcache.cache.entry import REBUILT, Entry
from kernelcache.cache.explain import Explanation, explain, wanted_row
from kernelcache.cache.folder import choose_folder
from kernelcache.cache.key import HALF_ID, Key
from kernelcache.cache.log import logger, printable, warn_once
from kernelcache.cache.record import DamagedRecord, IndexRow
from kernelcache.cache.settings import Settings
from kernelcache.cache.store import Store, store_in
from kernelcache.cache.table import Table
from kernelcache.errors import ArgumentError, BundleError, CacheMissError

T = TypeVar("T")
Build = Callable[[], Entry | bytes]

# More kernels than a large program uses, and tens of megabytes at their usual size.
TABLE_CAPACITY = 4096

# Those that every cache in this process reads, by their place.
added_bundles: dict[str, Bundle] = {}


class Request(NamedTuple):
    key: Key
    name: str = ""
    labels: Mapping[str, str] = {}
    # Where there is no compiler, another toolchain's entry is the only way to run.
    any_toolchain: bool = False
    # Entries that the loader has refused.
    rejected: Collection[Entry] = ()
    # Targets whose build would do as well, if there is none for the key's own.
    other_targets: tuple[str, ...] = ()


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
        entry = self.find(request)
        return (entry, False) if entry else self.compile_once(request, build)

    def find(self, request: Request, *, report: bool = True) -> Entry | None:
        """Counts a hit. Counting a miss is left to the caller, which may look twice."""
        if entry := self.table.get(request.key):
            if entry not in request.rejected:
                self.counters.memory_hits += 1
                return entry
            self.table.discard(request.key)
        for entry, counter in self._stored(request, touch=True, report=report):
            self.counters.add(**{counter: 1}, saved_seconds=entry.compile_seconds)
            recording.note(entry)
            return self.table.insert(request.key, entry)
        return None

    def compile_once(self, request: Request, build: Build) -> tuple[Entry, bool]:
        """What follows when `find` has found nothing."""
        if request.rejected:
            self._damage.insert(request.key.id, "it did not load")
        if self.settings.strict:
            self.miss(request)
        with locks.one_thread((self, request.key)), self._machine_lock(request):
            if entry := self.find(request, report=False):
                return entry, False
            self.miss(request)
            return self.keep(self._compile(request.key, build), replace=bool(request.rejected)), True

    def miss(self, request: Request, *, would_compile: bool = True) -> None:
        self.counters.add(misses=1)
        if self.settings.strict and would_compile:
            places = ["memory", *(source.place for source in (self.store, *self.bundles) if source)]
            if self.settings.disable:
                places[0] += " alone, as KERNELCACHE_DISABLE is set"
            else:
                places += [f"not {path}, which cannot be read" for path in self.settings.bundles if path not in places]
            explanation = self._explain(request)
            advice = explanation.advice() or "Unset KERNELCACHE_STRICT to compile it."
            raise CacheMissError(f"{explanation.text()}\n{printable('Searched: ' + ', '.join(places))}\n{advice}")
        if logger.isEnabledFor(logging.INFO):
            explanation = self._explain(request)
            logger.info("kernelcache: %s", f"{explanation.text()}\n{explanation.advice()}".strip())

    def keep(self, entry: Entry, *, replace: bool = False) -> Entry:
        limit = self.settings.max_size
        if labels := self._damage_labels(entry.key):
            self._damage.discard(entry.id)
            entry = dataclasses.replace(entry, labels={**entry.labels, **labels})
        entry, evicted = self.with_store(lambda store: store.put(entry, limit, replace=replace), (entry, 0))
        if evicted:
            self.counters.add(evictions=evicted)
        recording.note(entry)
        return self.table.insert(entry.key, entry)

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
        return bool(self.table.get(key) or next(self._stored(Request(key), touch=False, report=True), None))

    def remove(self, keys: Collection[Key]) -> None:
        for key in keys:
            self.table.discard(key)
        self.with_store(lambda store: store.remove([key.id for key in keys]), None)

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

    @property
    def bundles(self) -> list[Bundle]:
        return [] if self.settings.disable else [*self._own_bundles, *added_bundles.values()]

    @cached_property
    def _own_bundles(self) -> list[Bundle]:
        """Opened at the first lookup that gets past the store."""
        opened = []
        for path in self.settings.bundles:
            try:
                opened.append(Bundle(path))
            except BundleError as error:
                self.fault(path, f"{error}. Going on without it; see KERNELCACHE_BUNDLES.")
        return opened

    def _stored(self, request: Request, *, touch: bool, report: bool) -> Iterator[tuple[Entry, str]]:
        """Each sound entry that would serve, the best first, with the counter of its tier."""

        def read(source: Store | Bundle, entry_id: str) -> Entry | None:
            try:
                entry = source.get(entry_id, touch=touch)
            except DamagedRecord as damage:
                self._damage.insert(entry_id, str(damage))
                if report:
                    self.fault("entry", f"entry {entry_id[:8]} in {source.place} is not used: {damage}.")
                return None
            return entry if entry and entry.key.parts == request.key.parts and entry not in request.rejected else None

        for entry_id in self._candidates(request):
            if entry := self.with_store(lambda store: read(store, entry_id), None, report=report):  # noqa: B023
                yield entry, "disk_hits"
            for bundle in self.bundles:
                if entry := read(bundle, entry_id):
                    yield entry, "bundle_hits"

    def _candidates(self, request: Request) -> Iterator[str]:
        yield request.key.id
        ids = [request.key.id, *(dataclasses.replace(request.key, target=each).id for each in request.other_targets)]
        yield from ids[1:]
        if request.any_toolchain or self.settings.toolchain == "any":
            builds = [row for entry_id in ids for row in self._rows(entry_id[:HALF_ID]) if row.id not in ids]
            yield from dict.fromkeys(row.id for row in sorted(builds, key=lambda row: -row.created))

    def _rows(self, prefix: str = "") -> list[IndexRow]:
        stored = self.with_store(lambda store: list(store.rows(prefix)), list[IndexRow](), report=False)
        return stored + [row for bundle in self.bundles for row in bundle.rows(prefix)]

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

    def _explain(self, request: Request) -> Explanation:
        labels = {**request.labels, **self._damage_labels(request.key)}
        return explain(wanted_row(request.key, request.name, labels), self._rows())
