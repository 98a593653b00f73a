"""Counters, for this process and summed over all that use a folder.

Each process locks one slot of the counter file and adds to it. A later process takes over a free slot
with what it holds, so the file grows only with the number of processes alive at once.
"""

import atexit
import errno
import fcntl
import os
import struct
import sys
import threading
from contextlib import suppress
from typing import NamedTuple

import xxhash

from kernelcache.cache import forks
from kernelcache.cache.folder import Folder, is_same_file, read_file

# A slot holds these in this order, so new ones go at the end.
COUNTERS = {
    "memory_hits": "Kernels found in a process's own memory.",
    "disk_hits": "Kernels read from the local store.",
    "bundle_hits": "Kernels read from a bundle.",
    "remote_hits": "Kernels fetched from a remote.",
    "misses": "Kernels found in no tier.",
    "compiles": "Kernels compiled.",
    "errors": "Cache faults that were worked around.",
    "evictions": "Entries removed to keep the size limit.",
    "compile_seconds": "Time spent compiling.",
    "saved_seconds": "Compile time that hits outside memory avoided.",
}

_VALUES = struct.Struct("<31d")
_SLOT_BYTES = _VALUES.size + 8
_MAX_SLOTS = 4096


class Stats(NamedTuple):
    """A snapshot of the counters."""

    memory_hits: int
    disk_hits: int
    bundle_hits: int
    remote_hits: int
    misses: int
    compiles: int
    errors: int
    evictions: int
    compile_seconds: float
    saved_seconds: float


class Counters:
    """This process's counts for one folder."""

    def __init__(self, folder: Folder | None) -> None:
        self._folder = folder
        self._descriptor: int | None = None
        self._offset = 0
        self.reset()

    def reset(self) -> None:
        # Hot calls add to this directly, with no lock or I/O. It is written with the next other count.
        self.memory_hits = 0
        self._counts = dict.fromkeys(COUNTERS, 0.0)
        self._written = dict(self._counts)
        self._mutex = threading.Lock()
        self._release_slot()

    def add(self, **amounts: float) -> None:
        with forks.no_fork(), self._mutex:
            for name, amount in amounts.items():
                self._counts[name] += amount
            counts = self.counts()
            if self._folder is not None and counts != self._written:
                # The store warns of whatever keeps this folder from being written.
                with suppress(OSError):
                    self._write(self._folder, [counts[name] - self._written[name] for name in COUNTERS])
                    self._written = counts

    def counts(self) -> dict[str, float]:
        return self._counts | {"memory_hits": self.memory_hits}

    def totals(self) -> Stats:
        """The sum over every process since the counters were last zeroed."""
        if self._folder is None:
            return _summed([list(self.counts().values())])
        self.add()
        with forks.no_fork(), self._mutex:
            # Closing any descriptor of the file drops this process's lock on it.
            self._release_slot()
            try:
                data = read_file(_path(self._folder), _MAX_SLOTS * _SLOT_BYTES)
            except OSError:
                data = b""
        return _summed([_unpack(data[at : at + _SLOT_BYTES]) for at in range(0, len(data), _SLOT_BYTES)])

    def zero(self) -> None:
        """Running processes notice that the file is gone, and write only their later counts to a new one."""
        self.add()
        if self._folder is not None:
            with suppress(FileNotFoundError):
                os.unlink(_path(self._folder))

    def _write(self, folder: Folder, amounts: list[float]) -> None:
        if self._descriptor is None or not is_same_file(self._descriptor, _path(folder)):
            self._release_slot()
            self._descriptor, self._offset = _claim_slot(folder)
        values = _unpack(os.pread(self._descriptor, _SLOT_BYTES, self._offset))
        for index, amount in enumerate(amounts):
            values[index] += amount
        data = _VALUES.pack(*values)
        os.pwrite(self._descriptor, data + xxhash.xxh3_64_digest(data), self._offset)

    def _release_slot(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


_counters: dict[str | None, Counters] = {}


def counters_for(folder: Folder | None) -> Counters:
    """One Counters for each real folder, since a process's record locks do not exclude each other."""
    if not _counters:
        atexit.register(_flush)
        _flush_when_worker_ends()
    path = folder and os.path.realpath(folder.path)
    return _counters.get(path) or _counters.setdefault(path, Counters(folder))


def stats() -> Stats:
    """This process's counters, over all of its caches."""
    return _summed([list(each.counts().values()) for each in list(_counters.values())])


def _summed(slots: list[list[float]]) -> Stats:
    sums = {name: sum(slot[index] for slot in slots) for index, name in enumerate(COUNTERS)}
    return Stats._make(float(total) if name.endswith("seconds") else int(total) for name, total in sums.items())


def _path(folder: Folder) -> str:
    return os.path.join(folder.root, "counters")


def _unpack(slot: bytes) -> list[float]:
    """A slot that is new, cut short or damaged counts as zeros."""
    if len(slot) == _SLOT_BYTES and xxhash.xxh3_64_digest(slot[:-8]) == slot[-8:]:
        return list(_VALUES.unpack(slot[:-8]))
    return [0.0] * (_VALUES.size // 8)


def _claim_slot(folder: Folder) -> tuple[int, int]:
    folder.make()
    descriptor = folder.open(_path(folder))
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


def _flush() -> None:
    for each in list(_counters.values()):
        each.add()


def _flush_when_worker_ends() -> None:
    """multiprocessing ends a forked worker without running atexit, but it does run its own finalizers."""
    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, _flush, exitpriority=0)
        # A starting worker clears the finalizers, then calls these.
        util.register_after_fork(_flush, lambda flush: util.Finalize(None, flush, exitpriority=0))


def _start_child() -> None:
    for each in _counters.values():
        each.reset()
    if _counters:
        _flush_when_worker_ends()


os.register_at_fork(after_in_child=_start_child)
