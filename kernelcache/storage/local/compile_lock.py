"""One compile for each entry and machine. The lock only saves work: nothing is wrong without it."""

import os
import threading
import time
from collections.abc import Hashable
from contextlib import suppress

from kernelcache.settings.folder import Folder
from kernelcache.storage.local.lock_file import (
    BUSY,
    DIED,
    FINISHED,
    RELEASED,
    SILENCE_SECONDS,
    STOPPED,
    LockFile,
    note_of,
)
from kernelcache.support.locks import Flag
from kernelcache.support.log import inform, printable, warn
from kernelcache.support.threads import raise_if_interrupted

# A wait this long is a warning, since people take silence for a hang.
ANNOUNCE_SECONDS = 5.0
_MAX_PAUSE_SECONDS = 0.02
_OPEN_TRIES = 5
_TROUBLES = {DIED: "ended before it finished", STOPPED: f"has shown no sign of life for {SILENCE_SECONDS:g} s"}

# This process's locks, by their scope and their entry's id.
_held: dict[tuple[Hashable, str], "CompileLock"] = {}
os.register_at_fork(after_in_child=_held.clear)


class CompileLock:
    """The right to compile one entry: first among this process's threads, then among the machine's processes.

    Any thread may release it. A waiter goes on without the lock wherever more waiting would not help: once the
    holder has finished, when it would wait for itself, or after `max_wait` seconds. It takes over from a holder that
    died, stopped or gave up; after two have given up, the rest compile side by side, and so fail at once too.
    """

    def __init__(self, scope: Folder | Hashable, entry_id: str, name: str, max_wait: float) -> None:
        """`scope` is the cache folder, or where there is none, any value that stands for the cache."""
        self._folder = scope if isinstance(scope, Folder) else None
        self._scope, self._entry_id, self._name, self._max_wait = scope, entry_id, printable(name), max_wait
        self._thread = threading.current_thread()
        self._process = os.getpid()
        self._file: LockFile | None = None
        self._ending = ""
        self._ended = Flag()
        # The entry whose lock this one's thread is waiting for.
        self._awaits = ""
        self._holders_gave_up = 0
        self._waiting_since: float | None = None
        self._has_announced = False

    def acquire(self) -> bool:
        """Takes the lock or goes on without it, and returns whether it waited. Call `release` in either case."""
        try:
            if self._take_from_threads() and self._folder:
                with suppress(OSError):
                    self._take_from_processes(self._folder)
        finally:
            if self._waiting_since is not None:
                self._note_on_other_locks(awaits="")
        return self._waiting_since is not None

    def release(self, *, is_finished: bool) -> None:
        """Lets the waiters go on. Unless it `is_finished`, one of them takes the compile over."""
        if self._process != os.getpid() or self._ending:
            return
        self._ending = FINISHED if is_finished else RELEASED
        try:
            self._let_go()
        except BaseException:
            # An interrupt cut it short.
            self._let_go()
            raise

    def _let_go(self) -> None:
        if self._file:
            self._file.end(self._ending)
        if _held.get((self._scope, self._entry_id)) is self:
            del _held[self._scope, self._entry_id]
        self._ended.set()

    def _take_from_threads(self) -> bool:
        while (holder := _held.setdefault((self._scope, self._entry_id), self)) is not self:
            if holder._thread is self._thread:
                return False
            while not holder._ending:
                if not self._may_wait_for(f"thread {printable(holder._thread.name)} of this process"):
                    return False
                holder._ended.wait(_MAX_PAUSE_SECONDS)
            holder._ended.wait(SILENCE_SECONDS)
            if not self._should_take_over(holder._ending):
                return False
        return True

    def _take_from_processes(self, folder: Folder) -> None:
        while True:
            self._file = file = self._open_file(folder)
            ending = file.take(self._may_wait_for)
            if ending in _TROUBLES:
                self._warn_of_taking_over(file.holder, _TROUBLES[ending])
            if file.is_held:
                return
            file.end()
            if ending == BUSY or not self._should_take_over(ending):
                return

    def _open_file(self, folder: Folder) -> LockFile:
        # A holder may remove the file between our attempts to create and to open it.
        for _ in range(_OPEN_TRIES - 1):
            with suppress(FileNotFoundError):
                return LockFile(folder, self._entry_id)
        return LockFile(folder, self._entry_id)

    def _should_take_over(self, ending: str) -> bool:
        if ending == RELEASED:
            self._holders_gave_up += 1
        return ending != FINISHED and self._holders_gave_up < 2

    def _may_wait_for(self, holder: str) -> bool:
        """Says whom this thread waits for, and whether it should go on waiting. Raises if it is interrupted."""
        raise_if_interrupted()
        message = f"waiting for {holder}, which is compiling {self._name}"
        if self._waiting_since is None:
            self._waiting_since = time.monotonic()
            self._note_on_other_locks(awaits=self._entry_id)
            inform(lambda: message)
        waited = time.monotonic() - self._waiting_since
        if waited >= self._max_wait:
            self._warn_of_taking_over(holder, f"has not finished in {self._max_wait:g} s (KERNELCACHE_MAX_WAIT)")
            return False
        if waited >= ANNOUNCE_SECONDS and not self._has_announced:
            self._has_announced = True
            warn(f"{message}. KERNELCACHE_MAX_WAIT bounds this wait.")
        return not self._is_deadlocked()

    def _warn_of_taking_over(self, holder: str, trouble: str) -> None:
        warn(f"{holder} was compiling {self._name} but {trouble}; compiling it here")

    def _other_locks(self) -> list["CompileLock"]:
        """Lists the other locks that this one's thread holds."""
        return [lock for lock in list(_held.values()) if lock._thread is self._thread and lock is not self]

    def _note_on_other_locks(self, awaits: str) -> None:
        for lock in self._other_locks():
            lock._awaits = awaits
            if lock._file:
                lock._file.write_note(awaits=awaits)

    def _is_deadlocked(self) -> bool:
        """Whether the holder waits, perhaps through others, for a lock that this thread holds."""
        mine = {lock._entry_id for lock in self._other_locks()}
        entry_id, followed = self._entry_id, set[str]()
        while mine and entry_id and entry_id not in mine | followed:
            followed.add(entry_id)
            holder = _held.get((self._scope, entry_id))
            entry_id = (holder and holder._awaits) or (note_of(self._folder, entry_id).awaits if self._folder else "")
        return entry_id in mine - {self._entry_id}
