"""Disk: the files as one lookup sees them. Each is asked about once, so that the answers agree with each other."""

import os
import stat
from typing import NamedTuple

from kernelcache.entries.key import digest
from kernelcache.errors import Uncacheable
from kernelcache.headers.source import MAX_SOURCE_BYTES

# A device and an inode, which is how `#pragma once` tells files apart.
Inode = tuple[int, int]


class Status(NamedTuple):
    """What `stat` says of a path."""

    inode: Inode
    is_file: bool
    is_folder: bool
    size: int
    modified_ns: int
    # No program can set this back.
    changed_ns: int


# What was at each of some paths, at one time.
Statuses = dict[str, Status | None]


def status_of(path: str) -> Status | None:
    """Returns None where there is nothing. It follows links."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    kinds = stat.S_ISREG(found.st_mode), stat.S_ISDIR(found.st_mode)
    return Status((found.st_dev, found.st_ino), *kinds, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


class Disk:
    """Remembers what it has found out about files and folders."""

    def __init__(self) -> None:
        self.statuses: Statuses = {}
        self.listings: dict[str, frozenset[str] | None] = {}
        self._contents: dict[Inode, bytes] = {}
        self._digests: dict[Inode, str] = {}
        self._bytes_read = 0

    def status(self, path: str) -> Status | None:
        """Returns what `status_of` first said."""
        if path not in self.statuses:
            self.statuses[path] = status_of(path)
        return self.statuses[path]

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
        if folder not in self.listings:
            try:
                self.listings[folder] = frozenset(os.listdir(folder))
            except (FileNotFoundError, NotADirectoryError):
                self.listings[folder] = frozenset()
            except OSError:
                self.listings[folder] = None
        return self.listings[folder]

    def may_hold(self, folder: str, name: str) -> bool:
        """Whether a name may lead anywhere from a folder. For many names it is quicker than `is_file`."""
        listing, first = self.listing(folder), name.partition("/")[0]
        return listing is None or first in listing or first in ("", ".", "..")

    def read(self, path: str) -> bytes:
        """Returns a file's bytes. Raises OSError, or Uncacheable once too much has been read."""
        if (status := self.status(path)) is None:
            raise FileNotFoundError(f"{path} is gone")
        if status.inode not in self._contents:
            if self._bytes_read + status.size > MAX_SOURCE_BYTES:
                raise Uncacheable(f"its headers come to more than {MAX_SOURCE_BYTES >> 20} MiB")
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
