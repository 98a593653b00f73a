"""Counters, for this process and summed over all that use a folder."""

import os
from typing import NamedTuple

from kernelcache.events.slots import SlotFile
from kernelcache.settings.folder import Folder
from kernelcache.support import forks
from kernelcache.support.job_signals import passed_on
from kernelcache.support.locks import Lock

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
    "bypassed": "Kernels that no key could cover, left to their compiler.",
    "uploads": "Entries that a remote took.",
    "refused": "Entries from outside the machine that were not signed with the signing key.",
    "retraced": "Graphs that could not be proven whole, and were served from their parts.",
}

# Set by `kernelcache run`: the folders of the runs that are under way, separated as in PATH.
RUN_VARIABLE = "_KERNELCACHE_RUNS"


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
    bypassed: int
    uploads: int
    refused: int
    retraced: int


class Counters:
    """This process's counts for one folder."""

    def __init__(self, folder: Folder | None) -> None:
        self._file = folder and _slot_file(folder)
        self.reset()

    def reset(self) -> None:
        """Starts this process's counts from zero."""
        # Hot calls add to this directly, with no lock or I/O. It is written with the next other count.
        self.memory_hits = 0
        self._counts = dict.fromkeys(COUNTERS, 0.0)

    def add(self, **amounts: float) -> None:
        """Adds to the named counters, here and in the folder's counter file."""
        with forks.no_fork(), _mutex:
            amounts["memory_hits"] = self.memory_hits - self._counts["memory_hits"]
            if any(amounts.values()):
                for name, amount in amounts.items():
                    self._counts[name] += amount
                if self._file:
                    _keep_open(self._file)
                    self._file.add([amounts.get(name, 0) for name in COUNTERS])

    def close(self) -> None:
        """Writes what is still unwritten, and closes the folder's counter file until the next count."""
        with forks.no_fork(), _mutex:
            self.add()
            if self._file:
                self._file.release()

    def counts(self) -> list[float]:
        """Returns this process's counts, in the order of COUNTERS."""
        return list((self._counts | {"memory_hits": self.memory_hits}).values())


# Re-entrant, as a signal handler may count too.
_mutex = Lock()
_counters: dict[Folder | None, Counters] = {}
_slot_files: dict[str, SlotFile] = {}
# The files that were used last, in that order. A process that goes through many folders closes the others.
_open_files: list[SlotFile] = []
_MAX_OPEN_FILES = 2


def counters_for(folder: Folder | None) -> Counters:
    """Returns this process's one set of counters for a folder."""
    if not _counters:
        forks.at_any_exit(_flush)
    return _counters.get(folder) or _counters.setdefault(folder, Counters(folder))


@passed_on
def stats() -> Stats:
    """Returns this process's counters, summed over all of its caches."""
    return _summed([each.counts() for each in list(_counters.values())])


def totals(folder: Folder) -> Stats:
    """Sums the counts of every process since they were last zeroed."""
    _flush()
    with forks.no_fork(), _mutex:
        return _summed(_slot_file(folder).read())


def zero(folder: Folder) -> None:
    """Sets a folder's counters to zero."""
    _flush()
    _slot_file(folder).delete()


def _slot_file(folder: Folder) -> SlotFile:
    return _slot_files.setdefault(os.path.realpath(folder.root), SlotFile(folder))


def _keep_open(file: SlotFile) -> None:
    if _open_files[-1:] != [file]:
        _open_files[:] = [*(each for each in _open_files if each is not file), file]
        if len(_open_files) > _MAX_OPEN_FILES:
            _open_files.pop(0).release()


def _summed(slots: list[list[float]]) -> Stats:
    # A hit can be taken back after the counters were zeroed, and its seconds can leave a rounding error.
    sums = {name: max(sum(slot[index] for slot in slots), 0) for index, name in enumerate(COUNTERS)}
    return Stats._make(float(total) if name.endswith("seconds") else int(total) for name, total in sums.items())


def _flush() -> None:
    for each in list(_counters.values()):
        each.add()


def _start_child() -> None:
    for counters in _counters.values():
        counters.reset()
    for file in _slot_files.values():
        file.forget()


os.register_at_fork(after_in_child=_start_child)
