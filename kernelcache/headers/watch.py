"""FolderWatch: tells whether a file came or went during a compile.

A missing file has no time to judge it by, and its folder's time also changes with each output that a build puts there.
"""

import ctypes
import os
import struct
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

# The kernel stamps files by a clock that lags by up to one tick.
_TICK_NS = 20_000_000
_SECOND_NS = 1_000_000_000
# Of inotify: a name was moved out, moved in, made or deleted; events were lost; an event's start.
_NAMES_CHANGED, _OVERFLOW, _EVENT = 0x40 | 0x80 | 0x100 | 0x200, 0x4000, struct.Struct("iIII")

# A device and an inode.
_Folder = tuple[int, int]


class FolderWatch:
    """Made just before a compile, and closed by its `with` block. A folder that it was not given is judged by time."""

    def __init__(self, folders: Iterable[str]) -> None:
        """For a folder that is not there, it watches the nearest above that is."""
        self._numbers: dict[_Folder, int] = {}
        # A file server's other clients cause no events, so the names are also compared.
        self._listings: dict[_Folder, frozenset[str]] = {}
        self._events: set[tuple[int, str]] = set()
        library = ctypes.CDLL(None)
        self._descriptor = (
            library.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if hasattr(library, "inotify_init1") else -1
        )
        for folder in set(map(os.path.realpath, folders)) if self._descriptor >= 0 else ():
            while not os.path.isdir(folder):
                folder = os.path.dirname(folder)
            if (number := library.inotify_add_watch(self._descriptor, os.fsencode(folder), _NAMES_CHANGED)) >= 0:
                with suppress(OSError):
                    status = os.stat(folder)
                    self._listings[status.st_dev, status.st_ino] = frozenset(os.listdir(folder))
                    self._numbers[status.st_dev, status.st_ino] = number
        self._started = time.time_ns()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)

    def is_recent(self, change_time: int) -> bool:
        """Whether a change time may be from the compile. Some file systems keep it in whole seconds."""
        return change_time + (_TICK_NS if change_time % _SECOND_NS else _SECOND_NS) >= self._started

    def came_or_went(self, paths: Iterable[str]) -> str | None:
        """Returns a path that may have been there for only a part of the compile, or one on the way to such a path."""
        self._read_events()
        seen: set[str] = set()
        pending = list(map(_first_missing, paths))
        while pending:
            if (path := pending.pop()) and path not in seen:
                if self._has_changed(path):
                    return path
                seen.add(path)
                pending.append(os.path.dirname(path))
                if os.path.islink(path):
                    pending.append(_first_missing(os.path.realpath(path)))
        return None

    def _has_changed(self, path: str) -> bool:
        """Whether a name has been made, removed or replaced in its folder."""
        folder, name = os.path.split(path)
        if name in ("", ".", ".."):
            return False
        try:
            status = os.stat(folder or ".")
        except OSError:
            return True
        if (number := self._numbers.get(identity := (status.st_dev, status.st_ino))) is not None:
            return (number, name) in self._events or (name in self._listings[identity]) != os.path.lexists(path)
        if not self.is_recent(status.st_ctime_ns):
            return False
        try:
            own = os.lstat(path)
        except OSError:
            return True
        # Renaming a folder sets its change time alone, where a new file in it sets the other too.
        return self.is_recent(own.st_ctime_ns) and not (os.path.isdir(path) and own.st_ctime_ns == own.st_mtime_ns)

    def _read_events(self) -> None:
        with suppress(BlockingIOError):
            while self._numbers and (data := os.read(self._descriptor, 1 << 16)):
                offset = 0
                while offset < len(data):
                    number, kind, _, length = _EVENT.unpack_from(data, offset)
                    offset += _EVENT.size + length
                    self._events.add((number, os.fsdecode(data[offset - length : offset].rstrip(b"\0"))))
                    if kind & _OVERFLOW:
                        self._numbers.clear()


def _first_missing(path: str) -> str:
    """Returns the shortest start of a path that is not there, or all of one that is."""
    while (folder := os.path.dirname(path)) not in ("", path) and not os.path.isdir(folder):
        path = folder
    return path
