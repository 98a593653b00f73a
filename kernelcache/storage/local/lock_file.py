"""The file by which one process tells the others on its machine that it is compiling or fetching an entry."""

import os
import re
import weakref
from contextlib import suppress
from typing import NamedTuple

from kernelcache.settings.folder import Folder
from kernelcache.support import forks
from kernelcache.support.files import is_same_file, try_to_lock
from kernelcache.support.log import printable

# How a holder ended: with nothing left for a waiter to take over, or with the compile still to be done.
FINISHED, RELEASED = "finished", "released"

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
    """One open lock file. Its lock ends when it is closed, and so with its process."""

    def __init__(self, folder: Folder, entry_id: str) -> None:
        """Opens the entry's lock file, or creates it. Raises OSError if it cannot."""
        self._path = os.path.join(folder.make(_LOCKS), entry_id)
        with forks.no_fork():
            self._file = folder.open(self._path)
            _open_files.add(self)

    def try_to_lock(self) -> bool:
        """Takes the lock, unless another holds it."""
        return try_to_lock(self._file)

    def is_current(self) -> bool:
        """Whether it is still the entry's lock file. A holder removes it when it is done."""
        return is_same_file(self._file, self._path)

    def note(self) -> Note:
        """Reads the holder's note."""
        return _parse(os.pread(self._file.fileno(), _NOTE_BYTES, 0))

    def write_note(self, *, awaits: str = "", ending: str = "") -> None:
        """Names this process as the holder, if the disk has room."""
        note = Note(
            f"process {os.getpid()} on {os.uname().nodename}", str(os.getpid()), _pid_namespace(), awaits, ending
        )
        with suppress(OSError, ValueError):
            os.pwrite(self._file.fileno(), os.fsencode("\n".join([*note, ""])).ljust(_NOTE_BYTES), 0)

    def beat(self) -> None:
        """Shows that this process is alive."""
        with suppress(OSError, ValueError):
            os.utime(self._file.fileno())

    def signs_of_life(self) -> object:
        """Returns a value that changes for as long as the holder runs.

        A compiler that keeps Python's interpreter lock stops the heartbeat, so the holder's CPU time counts too.
        """
        note, ticks = self.note(), None
        if note.process.isdigit() and note.pid_namespace == _pid_namespace():
            with suppress(OSError), open(f"/proc/{note.process}/stat", "rb") as status:
                ticks = status.read().rpartition(b")")[2].split()[11:15]
        return os.fstat(self._file.fileno()).st_mtime_ns, ticks

    def remove(self) -> None:
        """Removes the file, unless another has taken its place."""
        if not self._file.closed and self.is_current():
            with suppress(OSError):
                os.unlink(self._path)

    def end(self, ending: str) -> None:
        """Tells the waiters how its holder ended, and frees the lock. A second call does nothing."""
        self.write_note(ending=ending)
        self.remove()
        self.close()

    def close(self) -> None:
        """Closes the file, which frees its lock."""
        self._file.close()


def note_of(folder: Folder, entry_id: str) -> Note:
    """Reads the note of an entry's holder. It is blank if there is none."""
    with suppress(OSError), open(os.path.join(folder.root, _LOCKS, entry_id), "rb") as file:
        return _parse(file.read(_NOTE_BYTES))
    return Note()


def sweep(folder: Folder) -> None:
    """Deletes the lock files of killed processes."""
    with suppress(OSError):
        for name in os.listdir(os.path.join(folder.root, _LOCKS)):
            if re.fullmatch("[0-9a-f]{64}", name):
                file = LockFile(folder, name)
                if file.try_to_lock():
                    file.remove()
                file.close()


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
        file.close()


os.register_at_fork(after_in_child=_close_in_child)
