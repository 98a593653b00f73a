"""The walk through a cache's tiers: memory, the local store, bundles, remotes, and last the compiler."""

import dataclasses
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from kernelcache.entries.entry import REBUILT, Entry
from kernelcache.entries.explain import Explanation, explain, wanted_row
from kernelcache.entries.key import HALF_ID, Key
from kernelcache.entries.record import DamagedRecord, IndexRow, RefusedRecord
from kernelcache.errors import ArgumentError, BundleError, CacheMissError
from kernelcache.events import recording
from kernelcache.events.counters import counters_for
from kernelcache.settings.folder import choose_folder
from kernelcache.settings.settings import Settings
from kernelcache.storage.bundle import Bundle
from kernelcache.storage.local import locks
from kernelcache.storage.local.connection import DamagedStore, StoreFault
from kernelcache.storage.local.store import Store, store_in
from kernelcache.support.imports import late
from kernelcache.support.log import inform, printable, warn_once
from kernelcache.support.table import Table

if TYPE_CHECKING:
    from kernelcache.storage.remote import tier
else:
    tier = late("kernelcache.storage.remote.tier")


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
        if folder and folder.network:
            inform(lambda: printable(f"{folder.moved_because}, so it is a remote for {folder.path}"))
        elif folder and folder.moved_because:
            advice = "Set KERNELCACHE_DIR to choose another folder on a local disk."
            warn_once(folder, f"{folder.moved_because}, so kernels are kept in {folder.path}. {advice}")
        self.store = store_in(folder) if folder else None
        self.counters = counters_for(folder)
        self.table: Table[Key, Entry] = Table(TABLE_CAPACITY)
        # What was wrong with each stored entry that has been refused and not yet rebuilt.
        self._damage: Table[str, str] = Table(TABLE_CAPACITY)
        # Each is opened by the first lookup that gets as far.
        self._own_bundles: list[Bundle] | None = None
        self._remotes: list[tier.RemoteTier] | None = None

    def obtain(self, request: Request, build: Build) -> tuple[Entry, bool]:
        """Returns the entry, and whether this call compiled it."""
        entry = self.find(request)
        return (entry, False) if entry else self.compile_once(request, build)

    def find(self, request: Request, *, again: bool = False) -> Entry | None:
        """Counts a hit, and leaves a miss to the caller. Looking `again` asks no remote and reports no fault."""
        if entry := self.table.get(request.key):
            if entry not in request.rejected:
                self.counters.memory_hits += 1
                return entry
            self.table.discard(request.key)
        for entry, counter in self._stored(request, touch=True, again=again):
            self.counters.add(**{counter: 1}, saved_seconds=entry.compile_seconds)
            if counter == "remote_hits":
                self._damage.discard(entry.id)
                entry = self._store(entry, replace=bool(request.rejected))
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
            if entry := self.find(request, again=True):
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
            places += [f"not a remote, as {each.trouble}" if each.trouble else each.place for each in self.remotes]
            explanation = self._explain(request, widely=True)
            advice = explanation.advice() or "Unset KERNELCACHE_STRICT to compile it."
            raise CacheMissError(f"{explanation.text()}\n{printable('Searched: ' + ', '.join(places))}\n{advice}")
        inform(lambda: self._explain(request, widely=False).with_advice())

    def keep(self, entry: Entry, *, replace: bool = False) -> Entry:
        if labels := self._damage_labels(entry.key):
            self._damage.discard(entry.id)
            entry = dataclasses.replace(entry, labels={**entry.labels, **labels})
        entry = self._store(entry, replace=replace)
        for remote in self.remotes:
            remote.share(entry)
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
        inform(lambda: printable(f"{name} is not cached: {reason}"))

    def holds(self, key: Key) -> bool:
        return bool(self.table.get(key) or next(self._stored(Request(key), touch=False, again=False), None))

    def remove(self, keys: Collection[Key]) -> None:
        for key in keys:
            self.table.discard(key)
        self.with_store(lambda store: store.remove([key.id for key in keys]), None)
        self._remove_from_network([key.id for key in keys])

    def clear(self) -> None:
        self.table.clear()
        if self.store:
            self.store.discard()
        self._remove_from_network(None)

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
        if self.settings.disable:
            return []
        if self._own_bundles is None:
            self._own_bundles = self._open_bundles()
        added = list(added_bundles.values())
        return self._own_bundles + [each.checked_with(self.settings.signing_key) for each in added]

    @property
    def remotes(self) -> list["tier.RemoteTier"]:
        if self._remotes is None:
            if self.folder is None or not (self.folder.network or self.settings.remote):
                return []
            try:
                remote_tiers = tier.remote_tiers
            except OSError as error:
                self.fault("sharing", f"no remote can be used: {error.strerror}.")
                return []
            self._remotes = remote_tiers(self.folder.network, self.settings, self.counters, self.fault)
        return self._remotes

    def _open_bundles(self) -> list[Bundle]:
        opened = []
        for path in self.settings.bundles:
            try:
                opened.append(Bundle(path, self.settings.signing_key))
            except BundleError as error:
                self.fault(path, f"{error}. Going on without it; see KERNELCACHE_BUNDLES.")
        return opened

    def _store(self, entry: Entry, *, replace: bool) -> Entry:
        limit = self.settings.max_size
        entry, evicted = self.with_store(lambda store: store.put(entry, limit, replace=replace), (entry, 0))
        if evicted:
            self.counters.add(evictions=evicted)
        return entry

    def _remove_from_network(self, entry_ids: list[str] | None) -> None:
        """What is removed from the folder must not come back from the part of it that other nodes see."""
        for remote in self.remotes:
            if remote.own:
                remote.remove(entry_ids)

    def _stored(self, request: Request, *, touch: bool, again: bool) -> Iterator[tuple[Entry, str]]:
        """Each sound entry that would serve, with the counter of its tier. The machine's own come first."""

        def read(source: "Store | Bundle | tier.RemoteTier", entry_id: str, **options: bool) -> Entry | None:
            try:
                entry = source.get(entry_id, touch=touch, **options)
            except DamagedRecord as damage:
                self._damage.insert(entry_id, str(damage))
                if not again:
                    self.counters.add(refused=(refused := isinstance(damage, RefusedRecord)))
                    message = f"entry {entry_id[:8]} in {source.place} is not used: {damage}."
                    self.fault("signature" if refused else "entry", message)
                return None
            return entry if entry and entry.key.parts == request.key.parts else None

        for entry_id in self._candidates(request, self._local_builds):
            entry = self.with_store(lambda store: read(store, entry_id), None, report=not again)  # noqa: B023
            if entry and entry not in request.rejected:
                yield entry, "disk_hits"
            for bundle in self.bundles:
                if (entry := read(bundle, entry_id)) and entry not in request.rejected:
                    yield entry, "bundle_hits"
        # Where a miss is the end of the job, even a remote that has been slow or down is worth asking.
        insist = self.settings.strict or request.any_toolchain
        for remote in () if again else self.remotes:
            for entry_id in self._candidates(request, partial(remote.builds, insist=insist)):
                if (entry := read(remote, entry_id, insist=insist)) and entry in request.rejected:
                    remote.reject(entry)
                elif entry:
                    yield entry, "remote_hits"

    def _candidates(self, request: Request, builds: Callable[[str], list[str]]) -> Iterator[str]:
        """The ids that would serve, the best first."""
        ids = [request.key.id, *(dataclasses.replace(request.key, target=each).id for each in request.other_targets)]
        if request.any_toolchain:
            # There is no compiler, so these are the ids of no entry.
            yield from (build for entry_id in ids for build in builds(entry_id))
            return
        yield from ids
        if self.settings.toolchain == "any":
            yield from (build for entry_id in ids for build in builds(entry_id) if build not in ids)

    def _local_builds(self, entry_id: str) -> list[str]:
        rows = sorted(self._rows(entry_id[:HALF_ID]), key=lambda row: -row.created)
        return list(dict.fromkeys(row.id for row in rows))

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

    def _explain(self, request: Request, *, widely: bool) -> Explanation:
        labels = {**request.labels, **self._damage_labels(request.key)}
        rows = self._rows() + [row for each in self.remotes for row in each.rows_near(request.key.id, widely=widely)]
        return explain(wanted_row(request.key, request.name, labels), rows)
