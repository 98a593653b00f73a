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

from kernelcache.settings.folder import Folder, is_same_file, read_file

_VALUES = struct.Struct("<31d")
_SLOT_BYTES = _VALUES.size + 8
_MAX_SLOTS = 4096


class SlotFile:
    """A process may have only one for each file, as its own record locks do not exclude each other."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._path = os.path.join(folder.root, "counters")
        self._descriptor: int | None = None
        self._offset = 0
        self._unwritten = _zeros()

    def add(self, amounts: list[float]) -> None:
        """What cannot be written now goes with the next amounts. The store warns of the cause."""
        for index, amount in enumerate(amounts):
            self._unwritten[index] += amount
        with suppress(OSError):
            if self._descriptor is None or not is_same_file(self._descriptor, self._path):
                self.release()
                self._descriptor, self._offset = self._claim()
            held = _unpack(os.pread(self._descriptor, _SLOT_BYTES, self._offset))
            data = _VALUES.pack(*map(operator.add, held, self._unwritten))
            os.pwrite(self._descriptor, data + xxhash.xxh3_64_digest(data), self._offset)
            self._unwritten = _zeros()

    def read(self) -> list[list[float]]:
        # Closing any descriptor of the file drops this process's lock on it.
        self.release()
        try:
            data = read_file(self._path, _MAX_SLOTS * _SLOT_BYTES)
        except OSError:
            return []
        return [_unpack(data[start : start + _SLOT_BYTES]) for start in range(0, len(data), _SLOT_BYTES)]

    def delete(self) -> None:
        """Running processes notice that the file is gone, and write only their later counts to a new one."""
        with suppress(FileNotFoundError):
            os.unlink(self._path)

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def forget(self) -> None:
        """For a forked child, whose parent still has both the slot and the counts."""
        self.release()
        self._unwritten = _zeros()

    def _claim(self) -> tuple[int, int]:
        self._folder.make()
        descriptor = self._folder.open(self._path)
        for offset in range(0, _MAX_SLOTS * _SLOT_BYTES, _SLOT_BYTES):
            try:
                # Unlike flock, a record lock ends with its process and is not passed to a forked child.
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, _SLOT_BYTES, offset)
                return descriptor, offset
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    break
        os.close(descriptor)
        raise OSError(errno.ENOLCK, "no counter slot can be locked")


def _zeros() -> list[float]:
    return [0.0] * (_VALUES.size // 8)


def _unpack(slot: bytes) -> list[float]:
    """A slot that is new, cut short or damaged counts as zeros."""
    if len(slot) == _SLOT_BYTES and xxhash.xxh3_64_digest(slot[:-8]) == slot[-8:]:
        values = list(_VALUES.unpack(slot[:-8]))
        if 0 <= sum(map(abs, values)) < 1e30:
            return values
    return _zeros()
