"""Claim: one lookup, and on a miss the right to compile. Every compiler comes into the cache by this door."""

import dataclasses
import os
import threading
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

from kernelcache.cache import closed_origins, keeping, misses, verifying, walk
from kernelcache.cache.open_miss import OpenMiss
from kernelcache.cache.request import Request
from kernelcache.cache.tiers import Tiers
from kernelcache.entries.entry import (
    BINARY,
    EXECUTABLE,
    KERNEL,
    TUNING,
    Content,
    Entry,
    changed,
    entry_of,
)
from kernelcache.entries.key import Key
from kernelcache.errors import ArgumentError
from kernelcache.events.outcomes import BYPASS, MISS, RETRACED
from kernelcache.storage.local.compile_lock import CompileLock
from kernelcache.support import blocks
from kernelcache.support.blob import MAX_IN_MEMORY, NamedFile
from kernelcache.support.limits import cause_of

# A file's bytes, or where it is.
Artifact = bytes | os.PathLike[str]


class _Looking(threading.local):
    """Whether this thread is within a request's own `look`."""

    is_looking = False


_thread = _Looking()


class Claim:
    """One lookup, made by `Cache.claim`. On a hit, `entry` is what was found. On a miss it is None.

    After a miss, others on this machine who ask for the same key wait until the claim ends: by `publish`, `bypass`,
    `retrace` or `release`, at the end of its `with` block, or when it is dropped.
    """

    entry: Entry | None = None
    _miss: OpenMiss | None = None
    # Under `run --verify`, what would have hit.
    _set_aside: verifying.SetAside | None = None

    def __init__(self, tiers: Tiers, request: Request) -> None:
        self._tiers = tiers
        self._request = request
        self._look()

    def __repr__(self) -> str:
        return f"Claim({self._request.title!r}, entry={self.entry!r})"

    if TYPE_CHECKING:

        def __enter__(self) -> "Claim": ...

        def __exit__(self, *_: object) -> None: ...

    else:
        # A traceback keeps a claim alive, so an interrupt that skipped its exit would leave it locked.
        __enter__, __exit__ = blocks.ENTER, blocks.exit_in("_exit")

    def publish(self, binary: Artifact | Entry, *, files: Mapping[str, Artifact] | None = None) -> Entry:
        """Stores and shares what was compiled, and ends the claim. Returns the entry, which is also `self.entry`.

        `binary` and each of `files` is bytes, or the Path of a file, which is copied in little memory. An Entry with
        the claim's key may stand for them all. If the key has a kernel already, that one stays and is returned.
        Raises ArgumentError if a file is missing. An entry that cannot be stored is a warning, never an error.
        """
        if self.entry is not None and self._request.role != TUNING and not self._request.accept:
            return self.entry
        miss = self._miss or OpenMiss(self._tiers.events, self._request, None)
        seconds = self._request.timer() if self._request.timer else (self._set_aside or miss).seconds()
        entry = self._described(binary, files, seconds)
        if not closed_origins.closed.isdisjoint((self._request.origin, entry.origin)):
            self.bypass(closed_origins.REASON)
            self.entry = keeping.detached(self._tiers, entry)
            return self.entry
        if self._set_aside:
            self.entry = keeping.detached(self._tiers, entry)
            self._set_aside.compare(self.entry)
            self._tiers.remember(entry.key, self.entry)
            return self.entry
        try:
            miss.report(MISS, seconds=seconds, entry=entry)
            replace = bool(self._request.rejected) or entry.role == TUNING
            self._tiers.pass_damage_on(self._request.key.id, entry.id)
            self.entry = keeping.keep(self._tiers, entry, replace=replace)
        finally:
            miss.unlock(is_finished=True)
        return self.entry

    def bypass(self, reason: str) -> None:
        """Ends a miss whose result cannot be cached. It is counted as bypassed, and `reason` is logged."""
        self._end_unshared(BYPASS, reason)

    def retrace(self, reason: str) -> None:
        """Ends a miss whose result cannot be shared whole, but whose parts have claims of their own.

        It is counted as retraced, which is neither a miss nor a bypass, and `reason` is logged.
        """
        self._end_unshared(RETRACED, reason)

    def release(self) -> None:
        """Ends the claim with nothing published, so that a waiter compiles instead. After its end it does nothing."""
        if self._miss:
            self._miss.release()

    def reject(self, reason: str) -> None:
        """Reports that `entry` cannot be used, and looks on. `entry` is then another build, or None for a miss.

        What is published after that replaces the rejected entry, or if that is a sibling, is offered before it.
        Raises CacheMissError as `Cache.claim` does.
        """
        if (entry := self.entry) is None:
            raise ArgumentError("only a claim that has an entry can reject it")
        self._tiers.events.fault("load", f"entry {entry.id[:8]} ({entry.name}) is not used: {reason}.")
        self._request = self._request._replace(rejected=(*self._request.rejected, entry))
        self._look()
        settle(self)

    def _exit(self, *_: object) -> None:
        """Ends a block that began with a hit. `_open_miss` replaces it."""
        self.release()

    def _open_miss(self, lock: CompileLock | None) -> OpenMiss:
        miss = OpenMiss(self._tiers.events, self._request, lock)
        if self._miss is None:
            # A block that is under way has its exit already, which must also end a miss that follows a rejection.
            self._misses: list[OpenMiss] = []
            self._exit = blocks.sure_exit(partial(_release, self._misses))  # type: ignore[method-assign]
        self._misses[:] = [miss]
        self._miss = miss
        return miss

    def _look(self, *, remotely: bool = True) -> None:
        """Sets `entry`. Under `run --verify`, what would hit is set aside instead."""
        tiers, request = self._tiers, self._request
        # What `Request.look` finds by claims of its own is this claim's to verify.
        if not verifying.is_under_way() or _thread.is_looking:
            self.entry = walk.find(tiers, request, remotely=remotely)
            return
        _thread.is_looking = request.look is not None
        try:
            found = walk.find(tiers, request, remotely=remotely)
        finally:
            _thread.is_looking = False
        self._set_aside = verifying.set_aside(tiers, request, found) if found else None
        self.entry = None if self._set_aside else found

    def _end_unshared(self, outcome: str, reason: str) -> None:
        if self._set_aside:
            self._set_aside.give_up(f"its new build is not shared: {reason}")
        elif self._miss:
            self._miss.report(outcome, reason=str(reason))
            self._miss.unlock(is_finished=True)

    def _described(self, binary: Artifact | Entry, files: Mapping[str, Artifact] | None, seconds: float) -> Entry:
        """Makes the entry to publish, with all that the claim knows of it."""
        request = self._request
        if not isinstance(binary, Entry):
            entry = _entry_with(request.key, binary, {} if files is None else files)
        elif binary.key != request.key and not request.look:
            raise ArgumentError("the entry's key is not the one that was asked for")
        elif files is not None:
            raise ArgumentError("an Entry has its own files, so files= does not go with one")
        else:
            entry = binary
        entry = changed(
            entry,
            name=entry.name or request.name,
            origin=entry.origin or request.origin,
            details={**request.details, **entry.details},
            role=entry.role if request.role == KERNEL else request.role,
            compile_seconds=entry.compile_seconds or seconds,
        )
        if request.accept and not keeping.is_too_large(entry):
            entry = changed(entry, key=dataclasses.replace(request.key, sibling=request.sibling_of(entry)))
        return entry


def would_hit(claim: Claim) -> bool:
    """Whether a claim has an entry, or would have one but for `run --verify`, which has it compiled again."""
    return claim.entry is not None or claim._set_aside is not None


def settle(claim: Claim) -> Claim:
    """After a claim's first look has missed, waits for whoever is compiling, and looks again.

    The claim is then a hit, or a miss that the caller is to compile. In strict mode a miss raises CacheMissError.
    """
    tiers, request = claim._tiers, claim._request
    if would_hit(claim):
        return claim
    if request.origin in closed_origins.closed:
        tiers.events.emit(request.event(BYPASS, reason=closed_origins.REASON))
        return claim
    if request.rejected:
        tiers.damage.insert(request.key.id, "it did not load")
    misses.check_may_compile(tiers, request)
    lock = None
    if request.lock and request.role == KERNEL:
        lock = CompileLock(tiers.folder or tiers, request.key.id, request.title, tiers.settings.max_wait)
    miss = claim._open_miss(lock)
    try:
        if lock:
            has_waited = lock.acquire(request.in_progress)
            # During a wait, another machine may have shared it too.
            claim._look(remotely=has_waited)
        if not would_hit(claim):
            misses.log_miss(tiers, request)
            miss.start()
        else:
            miss.unlock(is_finished=True)
    except BaseException:
        claim.release()
        raise
    return claim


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
