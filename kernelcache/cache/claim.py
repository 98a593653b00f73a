"""Claim: one lookup, and on a miss the right to compile. Every compiler comes into the cache by this door."""

import dataclasses
import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from kernelcache.cache import closed_origins, hits, keeping, misses, verifying, walk
from kernelcache.cache.open_miss import OpenMiss
from kernelcache.cache.query import Query
from kernelcache.cache.tiers import Tiers
from kernelcache.entries.entry import (
    BINARY,
    EXECUTABLE,
    KERNEL,
    REBUILT,
    TUNING,
    Content,
    Entry,
    changed,
    entry_of,
)
from kernelcache.entries.key import Key
from kernelcache.errors import ArgumentError, LoadError, Uncacheable
from kernelcache.events import spans
from kernelcache.events.event import MEMORY, Event, note_span
from kernelcache.events.miss_causes import DOES_NOT_FIT
from kernelcache.events.outcomes import BYPASS, MISS, RETRACED
from kernelcache.storage.local.compile_lock import CompileLock
from kernelcache.support import blocks
from kernelcache.support.blob import MAX_IN_MEMORY, NamedFile
from kernelcache.support.job_signals import passed_on
from kernelcache.support.limits import cause_of

# A file's bytes, or where it is.
Artifact = bytes | os.PathLike[str]


class Obtained(NamedTuple):
    """An entry, and whether it has just been compiled."""

    entry: Entry
    is_new: bool


class Claim:
    """One lookup, made by `Cache.claim` or `Cache.find`. On a hit, `entry` is what was found. On a miss it is None.

    Once a miss is acquired, others on this machine who ask for the same key wait until the claim ends: by `publish`,
    `bypass`, `retrace` or `release`, at the end of its `with` block, or when it is dropped.
    """

    entry: Entry | None = None
    # What the query's `load` made of the hit.
    loaded: Any = None
    # Of a miss: what was wrong with an entry that might have served, or "". It is stored with what is published.
    reason: str = ""

    _rejected: tuple[Entry, ...] = ()
    _counted: Event | None = None
    _miss: OpenMiss | None = None
    # Why its last look could not ask a remote, or "".
    _outage = ""
    # Under `run --verify`, what would have hit.
    _set_aside: verifying.SetAside | None = None
    # Once it has been acquired: whether with a lock, and whether as required. A miss after a rejection repeats that.
    _acquired_as: tuple[bool, bool] | None = None

    def __init__(self, tiers: Tiers, query: Query) -> None:
        self._tiers = tiers
        self.query = query
        self._look()

    def __repr__(self) -> str:
        return f"Claim({self.query.title!r}, entry={self.entry!r})"

    if TYPE_CHECKING:

        def __enter__(self) -> "Claim": ...

        def __exit__(self, *_: object) -> None: ...

    else:
        # A traceback keeps a claim alive, so an interrupt that skipped its exit would leave it locked.
        __enter__, __exit__ = blocks.ENTER, blocks.exit_in("_exit")

    @property
    def is_cached(self) -> bool:
        """Whether it has an entry, or would have one but for `run --verify`, which has it compiled again."""
        return self.entry is not None or self._set_aside is not None

    @property
    def set_aside(self) -> Entry | None:
        """Under `run --verify`, the entry that would have hit. What is published is compared with it."""
        return self._set_aside.stored if self._set_aside else None

    @passed_on
    def acquire(self, *, lock: bool = True, required: bool = True) -> "Claim":
        """Turns a miss of `Cache.find` into the right to compile, and returns the claim. A hit stays as it is.

        It waits for whoever is compiling the key, and looks again, so the claim may then be a hit. With `lock=False`
        nobody waits. In strict mode a kernel's miss raises CacheMissError, unless it is not `required`: that is for
        what no bundle can be expected to hold. A second call does nothing.
        """
        tiers, query = self._tiers, self.query
        if self._acquired_as:
            return self
        self._acquired_as = lock, required
        if self.is_cached:
            return self
        if query.origin in closed_origins.closed:
            tiers.events.emit(misses.event_of(query, BYPASS, closed_origins.REASON))
            return self
        misses.note_search(tiers, query, self.reason, self._outage)
        if required:
            misses.check_may_compile(tiers, query, self.reason)
        held = CompileLock(tiers.folder or tiers, query.key.id, query.title, tiers.settings.max_wait) if lock else None
        miss = self._open_miss(held)
        try:
            if held:
                self._wait_for(held)
            if self.is_cached:
                miss.unlock(is_finished=True)
            else:
                misses.log_miss(tiers, query, self.reason)
                miss.start()
        except BaseException:
            self.release()
            raise
        return self

    def obtain(self, build: Callable[[], Entry | bytes]) -> Obtained:
        """Takes a claim to its end: returns its hit, or publishes what `build()` returns if nobody else compiles it."""
        # Not `with`: an interrupt can land in a claim's `__enter__`, and skip its exit.
        try:
            self.acquire()
            return Obtained(self.entry, False) if self.entry else Obtained(self.publish(build()), True)
        finally:
            self.release()

    @passed_on
    def publish(
        self,
        binary: Artifact | Entry,
        *,
        files: Mapping[str, Artifact] | None = None,
        seconds: float | None = None,
        own_key: bool = False,
    ) -> Entry:
        """Stores and shares what was compiled, and ends the claim. Returns the entry, which is also `self.entry`.

        `binary` and each of `files` is bytes, or the Path of a file, which is copied in little memory. An Entry with
        the claim's key may stand for them all. If the key has a kernel already, that one stays and is returned.
        `seconds` is the compile's time, where that is not the time since the miss. With `own_key` the Entry may have
        another key, for inputs that only the compile has shown.

        Raises ArgumentError if a file is missing. An entry that cannot be stored is a warning, never an error.
        """
        tiers, query = self._tiers, self.query
        if self.entry is not None and query.role != TUNING and not query.has_siblings:
            return self.entry
        if isinstance(binary, Entry) and binary.key != query.key and not own_key:
            raise ArgumentError("the entry's key is not the one that was asked for")
        if query.role == KERNEL:
            self.acquire(lock=False)
        miss = self._miss or OpenMiss(tiers.events, query, None)
        seconds = (self._set_aside or miss).seconds() if seconds is None else seconds
        entry = self._described(binary, files, seconds)
        if not closed_origins.closed.isdisjoint((query.origin, entry.origin)):
            self.bypass(closed_origins.REASON)
            self.entry = keeping.detached(tiers, entry)
        elif self._set_aside:
            self.entry = keeping.detached(tiers, entry)
            self._set_aside.compare(self.entry)
            tiers.remember(entry.key, self.entry)
        else:
            try:
                miss.report(MISS, seconds=seconds, entry=entry)
                self.entry = self._keep(entry)
            finally:
                miss.unlock(is_finished=True)
        return self.entry

    def bypass(self, reason: str | Uncacheable) -> None:
        """Ends a miss whose result cannot be cached. It is counted as bypassed, and `reason` is logged."""
        self._end_unshared(BYPASS, reason)

    def retrace(self, reason: str | Uncacheable) -> None:
        """Ends a miss whose result cannot be shared whole, but whose parts have claims of their own.

        It is counted as retraced, which is neither a miss nor a bypass, and `reason` is logged.
        """
        self._end_unshared(RETRACED, reason)

    def discount(self, seconds: float) -> None:
        """Leaves time out of this compile's, where it went to what others need too, such as a precompiled header."""
        if self._miss:
            self._miss.discounted += seconds

    def release(self) -> None:
        """Ends the claim with nothing published, so that a waiter compiles instead. After its end it does nothing."""
        if self._miss:
            self._miss.release()

    @passed_on
    def reject(self, reason: str) -> None:
        """Reports that `entry` cannot be used, and looks on. `entry` is then another build, or None for a miss.

        What is published after that replaces the rejected entry, or if that is a sibling, is offered before it.
        Raises CacheMissError as `Cache.claim` does.
        """
        if self.entry is None:
            raise ArgumentError("only a claim that has an entry can reject it")
        # With no `load`, it had to be counted when it was found. Another claim's `load` may have taken that back.
        untried = hits.forget_untried(self._tiers, self.entry)
        if self._counted and (untried or self.query.load or self._counted.tier == MEMORY):
            self._tiers.events.take_back(self._counted)
        self._pass_over(self.entry, reason)
        lock, required = self._acquired_as or (True, True)
        self._acquired_as = None
        self._look()
        self.acquire(lock=lock, required=required)

    def _wait_for(self, lock: CompileLock) -> None:
        """Takes the lock, and looks again."""
        started = time.perf_counter()
        if lock.acquire():
            note_span(spans.WAITING, waited := time.perf_counter() - started)
            # During a wait, another machine may have shared it too.
            self._look(waited=waited)
        else:
            self._look(remotely=False)

    def _look(self, *, remotely: bool = True, waited: float = 0.0) -> None:
        """Sets `entry` to the first that loads, and counts the hit. Under `run --verify` it is set aside instead."""
        tiers, query = self._tiers, self.query
        self.entry = self._counted = None
        started = time.perf_counter()
        while isinstance(found := walk.find(tiers, query, self._rejected, remotely=remotely), walk.Hit):
            if self._takes(found):
                entry, self._counted = hits.count(tiers, query, found, is_contested=bool(self._rejected), waited=waited)
                self.entry, self.reason = None if self._set_aside else entry, ""
                break
        else:
            self.reason, self._outage = self.reason or found.reason, found.outage
        if isinstance(found, walk.Miss) or found.tier != MEMORY:
            note_span(spans.LOADING, time.perf_counter() - started)
        # Only now, so that a remote that the lookup has found down gets no more requests.
        tiers.send_owed()

    def _takes(self, hit: walk.Hit) -> bool:
        """Offers an entry to the query's `accept` and `load`. One that either refuses is not offered again."""
        query = self.query
        try:
            # The walk has asked already about a sibling, which is no worse for not fitting here.
            if query.accept and not query.has_siblings and not query.accept(hit.entry):
                self._rejected += (hit.entry,)
                self.reason = DOES_NOT_FIT
                return False
            if hit.record and verifying.is_under_way():
                self._set_aside = verifying.set_aside(self._tiers, query, hit.entry)
            if query.load and not self._set_aside:
                self.loaded = query.load(hit.entry)
        except LoadError as refusal:
            # As when `kc.load` is given what `compile_cuda` has found.
            if counted := hits.forget_untried(self._tiers, hit.entry):
                self._tiers.events.take_back(counted)
            self._pass_over(hit.entry, f"it does not load ({refusal})")
            return False
        return True

    def _pass_over(self, entry: Entry, reason: str) -> None:
        self._tiers.events.fault("load", f"entry {entry.id[:8]} ({entry.name}) is not used: {reason}.")
        self._rejected += (entry,)
        self.reason = "it did not load"
        for key in (self.query.key, entry.key):
            self._tiers.table.discard(key)

    def _keep(self, entry: Entry) -> Entry:
        if self.reason:
            entry = changed(entry, labels={**entry.labels, REBUILT: self.reason})
        if self._rejected:
            self._tiers.table.discard(entry.key)
        entry = self._tiers.revocations.dated_after(entry)
        return keeping.keep(self._tiers, entry, replace=bool(self._rejected) or entry.role == TUNING)

    def _exit(self, *_: object) -> None:
        """Ends a block that began with a hit. `_open_miss` replaces it."""
        self.release()

    def _open_miss(self, lock: CompileLock | None) -> OpenMiss:
        miss = OpenMiss(self._tiers.events, self.query, lock)
        if self._miss is None:
            # A block that is under way has its exit already, which must also end a miss that follows a rejection.
            self._misses: list[OpenMiss] = []
            self._exit = blocks.sure_exit(partial(_release, self._misses))  # type: ignore[method-assign]
        self._misses[:] = [miss]
        self._miss = miss
        return miss

    @passed_on
    def _end_unshared(self, outcome: str, reason: str | Uncacheable) -> None:
        self.acquire(lock=False, required=False)
        if self._set_aside:
            self._set_aside.give_up(f"its new build is not shared: {reason}")
        elif self._miss:
            self._miss.report(outcome, reason)
            self._miss.unlock(is_finished=True)

    def _described(self, binary: Artifact | Entry, files: Mapping[str, Artifact] | None, seconds: float) -> Entry:
        """Makes the entry to publish, with all that the claim knows of it."""
        query = self.query
        if not isinstance(binary, Entry):
            entry = _entry_with(query.key, binary, {} if files is None else files)
        elif files is not None:
            raise ArgumentError("an Entry has its own files, so files= does not go with one")
        else:
            entry = binary
        entry = changed(
            entry,
            name=entry.name or query.name,
            origin=entry.origin or query.origin,
            details={**query.details, **entry.details},
            role=entry.role if query.role == KERNEL else query.role,
            compile_seconds=entry.compile_seconds or seconds,
        )
        if query.accept and query.sibling and not keeping.is_too_large(entry):
            entry = changed(entry, key=dataclasses.replace(entry.key, sibling=query.sibling(entry)))
        return entry


def _release(misses: list[OpenMiss]) -> None:
    for miss in misses:
        miss.release()


def _entry_with(key: Key, binary: object, files: object) -> Entry:
    """Makes an entry. It reads files that are small together, and leaves large ones to be streamed."""
    if not isinstance(files, Mapping):
        raise ArgumentError(f"files= maps names to bytes or Paths, and is not a {type(files).__name__}")
    if BINARY in files:
        raise ArgumentError(f"an entry cannot hold a file named {BINARY!r}")
    contents: dict[str, Content] = {}
    in_memory, executables = 0, []
    for name, given in {BINARY: binary, **files}.items():
        if isinstance(given, bytes | bytearray | memoryview):
            contents[name] = bytes(given)
        elif isinstance(given, os.PathLike):
            try:
                file = NamedFile(os.path.expanduser(given))
                if file.is_executable:
                    executables.append(name)
                in_memory += len(file)
                contents[name] = file if in_memory > MAX_IN_MEMORY else file.read()
            except OSError as error:
                raise ArgumentError(f"{os.fspath(given)} cannot be published: {cause_of(error)}") from None
        else:
            advice = "; encode text, or name a file with pathlib.Path" if isinstance(given, str) else ""
            raise ArgumentError(f"an entry's file {name!r} must be bytes or a Path, not {type(given).__name__}{advice}")
    return entry_of(key, contents, labels={EXECUTABLE: "/".join(map(str, executables))} if executables else {})
