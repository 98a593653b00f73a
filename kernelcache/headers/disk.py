"""Disk: the files as one lookup sees them. Each is asked about once, so that the answers agree with each other."""

import os
import stat
import time
from typing import NamedTuple

from kernelcache.entries.key import digest
from kernelcache.errors import Unknowable
from kernelcache.headers.source import MAX_SOURCE_BYTES

# File times come from a clock that lags by up to one tick of the kernel.
_TICK_SECONDS = 0.011
# A file system with whole seconds may round down by this much, and a file server's clock may be ahead by it.
_SLACK_NS = 2_000_000_000

# A device and an inode, which is how `#pragma once` tells files apart.
Inode = tuple[int, int]


class Status(NamedTuple):
    """What `stat` says of a path."""

    inode: Inode
    is_file: bool
    is_folder: bool
    size: int
    # No program can set this back.
    changed_ns: int


class Disk:
    """Remembers what it has found out about files and folders."""

    def __init__(self) -> None:
        self._statuses: dict[str, Status | None] = {}
        self._listings: dict[str, frozenset[str] | None] = {}
        self._contents: dict[Inode, bytes] = {}
        self._digests: dict[Inode, str] = {}
        self._bytes_read = 0

    def status(self, path: str) -> Status | None:
        """Returns None where there is nothing. It follows links."""
        if path not in self._statuses:
            try:
                found = os.stat(path)
            except (OSError, ValueError):
                self._statuses[path] = None
            else:
                kinds = stat.S_ISREG(found.st_mode), stat.S_ISDIR(found.st_mode)
                self._statuses[path] = Status((found.st_dev, found.st_ino), *kinds, found.st_size, found.st_ctime_ns)
        return self._statuses[path]

    def inode(self, path: str) -> Inode | None:
        """Identifies the file or folder at a path."""
        status = self.status(path)
        return status.inode if status else None

    def is_file(self, path: str) -> bool:
        """Whether there is a plain file at a path."""
        status = self.status(path)
        return status is not None and status.is_file

    def is_folder(self, path: str) -> bool:
        """Whether there is a folder at a path."""
        status = self.status(path)
        return status is not None and status.is_folder

    def listing(self, folder: str) -> frozenset[str] | None:
        """Returns the names in a folder, or None if it is there and cannot be listed."""
        if folder not in self._listings:
            try:
                self._listings[folder] = frozenset(os.listdir(folder))
            except (FileNotFoundError, NotADirectoryError):
                self._listings[folder] = frozenset()
            except OSError:
                self._listings[folder] = None
        return self._listings[folder]

    def folders_seen(self) -> set[str]:
        """Returns the folders that it has listed, or in which it has looked for a file."""
        return {*self._listings, *map(os.path.dirname, self._statuses)}

    def may_hold(self, folder: str, name: str) -> bool:
        """Whether a name may lead anywhere from a folder. For many names it is quicker than `is_file`."""
        listing, first = self.listing(folder), name.partition("/")[0]
        return listing is None or first in listing or first in ("", ".", "..")

    def read(self, path: str) -> bytes:
        """Returns a file's bytes. Raises OSError, or Unknowable once too much has been read."""
        if (status := self.status(path)) is None:
            raise FileNotFoundError(f"{path} is gone")
        if status.inode not in self._contents:
            if self._bytes_read + status.size > MAX_SOURCE_BYTES:
                raise Unknowable(f"its headers come to more than {MAX_SOURCE_BYTES >> 20} MiB")
            self._bytes_read += status.size
            with open(path, "rb", buffering=0) as file:
                self._contents[status.inode] = file.readall()
        return self._contents[status.inode]

    def digest(self, path: str) -> str:
        """Hashes a file's bytes."""
        data, inode = self.read(path), self.inode(path)
        assert inode is not None
        if inode not in self._digests:
            self._digests[inode] = digest(data)
        return self._digests[inode]

    def changed_since(self, started_ns: int, before: "Disk", probed: tuple[str, ...]) -> str | None:
        """Returns a path, of those asked about, that has changed since `before` was filled and `started_ns` was taken.

        Times decide only for what `before` did not see, as a file server's clock may be wrong. A missing file
        matters only if its name is among those `probed`, since an include of it would have failed.
        """
        now = Disk()
        for path, status in self._statuses.items():
            if status.is_file if status else path.endswith(probed):
                if now.status(path) != status or before._statuses.get(path, status) != status:
                    return path
                if path not in before._statuses and now._is_new(path, started_ns, before):
                    return path
        return None

    def _is_new(self, path: str, started_ns: int, before: "Disk") -> bool:
        """Whether a file may have been written since a time, or a missing one removed."""
        while (status := self.status(path)) is None:
            folder, name = os.path.split(path)
            if (listing := before._listings.get(folder or ".")) is not None and name not in listing:
                return False
            if (folder or ".") == path:
                return False
            path = folder or "."
        latest = status.changed_ns if status.changed_ns % 1_000_000_000 else status.changed_ns + _SLACK_NS
        return latest > started_ns and status.changed_ns < time.time_ns() + _SLACK_NS


def start_time() -> int:
    """Returns a time that is after that of every file written so far, and before that of any written from now on."""
    started = time.time_ns()
    time.sleep(_TICK_SECONDS)
    return started
