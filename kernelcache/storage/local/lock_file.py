"""The file by which one process tells the others on its machine that it is compiling or fetching an entry."""

import os
import re
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from kernelcache.entries.key import ID
from kernelcache.settings.folder import Folder
from kernelcache.support import forks
from kernelcache.support.files import is_same_file, names_in, remove_file, try_to_lock
from kernelcache.support.locks import Flag
from kernelcache.support.log import printable
from kernelcache.support.threads import in_background, raise_if_interrupted

# How a holder ended: with nothing left for a waiter to take over, or with the compile still to be done.
FINISHED, RELEASED = "finished", "released"
# What a waiter finds out for itself: that the holder was killed, shows no sign of life, or is still at it.
DIED, STOPPED, BUSY = "died", "stopped", "busy"
# A holder touches its lock file at this interval, so that long work can be told from work that has stopped.
HEARTBEAT_SECONDS = 0.5
SILENCE_SECONDS = 5.0

_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.0005, 0.015
_LOCKS = "locks"
_NOTE_BYTES = 512
_open_files: "weakref.WeakSet[LockFile]" = weakref.WeakSet()


class Note(NamedTuple):
    """What a holder writes in its lock file, one field on each line."""

    holder: str = ""
    process: str = ""
    # A process id means something only within this.
    pid_namespace: str = ""
    # The id of another entry whose lock the holder is waiting for.
    awaits: str = ""
    ending: str = ""


class LockFile:
    """One attempt on the lock of an entry. The lock ends when the file is closed, and so with its process."""

    def __init__(self, folder: Folder, name: str) -> None:
        """Opens the lock file, or creates it. Raises OSError if it cannot."""
        self.is_held = False
        # Whom `take` has met there.
        self.holder = ""
        self._path = os.path.join(folder.make(_LOCKS), name)
        self._closed = Flag()
        with forks.no_fork():
            self._file = folder.open(self._path)
            _open_files.add(self)

    def take(self, may_wait_for: Callable[[str], bool]) -> str:
        """Waits for one holder at most, while it `may_wait_for` that one, and takes the lock if it is then free.

        Returns how that holder ended, which is "" if there was none or it did not say. Call `end` in any case.
        """
        last_signs, heard, pause = None, time.monotonic(), _FIRST_PAUSE_SECONDS
        while not (is_locked := try_to_lock(self._file)) and self._is_current():
            self.holder = self._note().holder or "another process"
            if (signs := self._signs_of_life()) != last_signs:
                # The jitter keeps waiters that began together from all taking over together.
                last_signs, heard = signs, time.monotonic() - os.urandom(1)[0] / 256 * HEARTBEAT_SECONDS
            if time.monotonic() - heard >= SILENCE_SECONDS:
                # The stopped holder keeps its lock on a file with no name; the waiters race for a new one.
                self._remove()
                return BUSY if self._is_current() else STOPPED
            raise_if_interrupted()
            if not may_wait_for(self.holder):
                return BUSY
            time.sleep(pause)
            pause = min(pause * 1.5, _MAX_PAUSE_SECONDS)
        note = self._note()
        if not (is_locked and self._is_current()):
            return note.ending
        self.is_held, self.holder = True, note.holder
        self.write_note()
        in_background(self._beat, "lock")
        return DIED if note.holder and not note.ending else ""

    def write_note(self, *, awaits: str = "", ending: str = "") -> None:
        """Names this process as the holder, if it is that and the disk has room."""
        note = Note(
            f"process {os.getpid()} on {os.uname().nodename}", str(os.getpid()), _pid_namespace(), awaits, ending
        )
        with suppress(OSError, ValueError):
            if self.is_held:
                os.pwrite(self._file.fileno(), os.fsencode("\n".join([*note, ""])).ljust(_NOTE_BYTES), 0)

    def end(self, ending: str = RELEASED) -> None:
        """Closes the file. If it holds the lock, the waiters learn how that ended. A second call does nothing."""
        if self.is_held:
            self.write_note(ending=ending)
            self._remove()
        self._file.close()
        self._closed.set()

    def _is_current(self) -> bool:
        """Whether it is still the entry's lock file. A holder removes it when it is done."""
        return not self._file.closed and is_same_file(self._file, self._path)

    def _remove(self) -> None:
        if self._is_current():
            remove_file(self._path)

    def _note(self) -> Note:
        return _parse(os.pread(self._file.fileno(), _NOTE_BYTES, 0))

    def _beat(self) -> None:
        while not self._closed.wait(HEARTBEAT_SECONDS):
            with suppress(OSError, ValueError):
                os.utime(self._file.fileno())

    def _signs_of_life(self) -> object:
        """Returns a value that changes for as long as the holder runs.

        A compiler that keeps Python's interpreter lock stops the heartbeat, so the holder's CPU time counts too.
        """
        note, ticks = self._note(), None
        if note.process.isdigit() and note.pid_namespace == _pid_namespace():
            with suppress(OSError), open(f"/proc/{note.process}/stat", "rb") as status:
                ticks = status.read().rpartition(b")")[2].split()[11:15]
        return os.fstat(self._file.fileno()).st_mtime_ns, ticks


def note_of(folder: Folder, entry_id: str) -> Note:
    """Reads the note of an entry's holder. It is blank if there is none."""
    with suppress(OSError), open(os.path.join(folder.root, _LOCKS, entry_id), "rb") as file:
        return _parse(file.read(_NOTE_BYTES))
    return Note()


def sweep(folder: Folder) -> None:
    """Deletes the lock files of killed processes."""
    for name in filter(ID.fullmatch, names_in(os.path.join(folder.root, _LOCKS))):
        with suppress(OSError):
            file = LockFile(folder, name)
            file.take(lambda _: False)
            file.end()


def _parse(data: bytes) -> Note:
    note = Note(*(printable(line.strip()) for line in data.decode(errors="replace").split("\n")[: len(Note._fields)]))
    return note if re.fullmatch("[0-9a-f]*", note.awaits) else note._replace(awaits="")


def _pid_namespace() -> str:
    try:
        return os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def _close_in_child() -> None:
    """Closes a forked child's copies, which would hold each lock on after its parent was killed."""
    for file in list(_open_files):
        file._file.close()


os.register_at_fork(after_in_child=_close_in_child)
