"""The counter file.

Each process locks one slot and adds to it. A later process takes over a free slot with what it holds, so the
file grows only with the number of processes alive at once.
"""

import errno
import fcntl
import operator
import os
import struct
from contextlib import suppress

import xxhash

from kernelcache.settings.folder import Folder
from kernelcache.support.files import OpenFile, is_same_file, read_file

COUNTERS_NAME = "counters"
_VALUES = struct.Struct("<31d")
_SLOT_BYTES = _VALUES.size + 8
_MAX_SLOTS = 4096


class SlotFile:
    """One counter file. A process may have only one for each, as its own record locks do not exclude each other."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._path = os.path.join(folder.root, COUNTERS_NAME)
        self._file: OpenFile | None = None
        self._offset = 0
        self._unwritten = _zeros()

    def add(self, amounts: list[float]) -> None:
        """Adds to this process's slot. What cannot be written now goes with the next amounts."""
        for index, amount in enumerate(amounts):
            self._unwritten[index] += amount
        with suppress(OSError):
            if self._file is None or not is_same_file(self._file, self._path):
                self.release()
                self._file, self._offset = self._claim()
            held = _unpack(os.pread(self._file.fileno(), _SLOT_BYTES, self._offset))
            data = _VALUES.pack(*map(operator.add, held, self._unwritten))
            os.pwrite(self._file.fileno(), data + xxhash.xxh3_64_digest(data), self._offset)
            self._unwritten = _zeros()

    def read(self) -> list[list[float]]:
        """Returns the values of every slot."""
        # Closing any descriptor of the file drops this process's lock on it.
        self.release()
        slots = []
        for path in self._paths():
            with suppress(OSError):
                data = read_file(path, _MAX_SLOTS * _SLOT_BYTES)
                slots += [_unpack(data[start : start + _SLOT_BYTES]) for start in range(0, len(data), _SLOT_BYTES)]
        return slots

    def delete(self) -> None:
        """Removes every slot. Running processes notice, and write only their later counts to a new file."""
        for path in self._paths():
            with suppress(FileNotFoundError):
                os.unlink(path)

    def release(self) -> None:
        """Gives up this process's slot. The next `add` takes one again."""
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def forget(self) -> None:
        """Starts afresh in a forked child, whose parent still has both the slot and the counts."""
        self.release()
        self._unwritten = _zeros()

    def _paths(self) -> list[str]:
        """Lists this file and those that kernelcache 0.2 counted in, whether or not they could be moved beside it."""
        paths = []
        for root in (self._folder.root, self._folder.old_layout().root):
            with suppress(OSError):
                paths += [os.path.join(root, name) for name in os.listdir(root) if name.startswith(COUNTERS_NAME)]
        return paths

    def _claim(self) -> tuple[OpenFile, int]:
        self._folder.make()
        file = self._folder.open(self._path)
        for offset in range(0, _MAX_SLOTS * _SLOT_BYTES, _SLOT_BYTES):
            try:
                # Unlike flock, a record lock ends with its process and is not passed to a forked child.
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, _SLOT_BYTES, offset)
                return file, offset
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    break
        file.close()
        raise OSError(errno.ENOLCK, "no counter slot can be locked")


def _zeros() -> list[float]:
    return [0.0] * (_VALUES.size // 8)


def _unpack(slot: bytes) -> list[float]:
    """Reads a slot. One that is new, cut short or damaged counts as zeros."""
    if len(slot) == _SLOT_BYTES and xxhash.xxh3_64_digest(slot[:-8]) == slot[-8:]:
        values = list(_VALUES.unpack(slot[:-8]))
        if 0 <= sum(map(abs, values)) < 1e30:
            return values
    return _zeros()
