"""Watch: tells whether an input changed while the compiler ran. The output would then fit neither of its states.

A file that was seen before the compile is judged by its status, as a file server's clock may be wrong, and any other by
its change time. A missing file has neither, and its folder's time changes with each output that a build puts there, so
the folder's names are watched.
"""

import ctypes
import os
import struct
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Self

from kernelcache.headers.disk import Inode, Statuses, status_of

# The kernel stamps files by a clock that lags by up to one tick.
_TICK_NS = 20_000_000
_SECOND_NS = 1_000_000_000
# Of inotify: a name was moved out, moved in, made or deleted; events were lost; an event's start.
_NAMES_CHANGED, _OVERFLOW, _EVENT = 0x40 | 0x80 | 0x100 | 0x200, 0x4000, struct.Struct("iIII")


class Watch:
    """Made just before a compile, and closed by its `with` block."""

    def __init__(self, before: Statuses, folders: Iterable[str] = ()) -> None:
        """It watches `folders`, and those of the paths in `before`. For one that is not there, the nearest above."""
        self._before = before
        self._inodes = _inodes_of({*folders, *map(os.path.dirname, before)})
        self._numbers: dict[Inode, int] = {}
        # A file server's other clients cause no events, so the names are also compared.
        self._listings: dict[Inode, frozenset[str]] = {}
        self._events: set[tuple[int, str]] = set()
        library = ctypes.CDLL(None)
        self._descriptor = (
            library.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if hasattr(library, "inotify_init1") else -1
        )
        for folder in set(map(os.path.realpath, self._inodes)) if self._descriptor >= 0 else ():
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

    def changed(self, found: Statuses, asked: Collection[str]) -> str | None:
        """Returns a path that may have changed, or None. Ask after hashing, so that what was hashed was compiled.

        `found` has the files that matter, as they were hashed. Of those `asked` for, it matters only if they are there.
        """
        self._read_events()
        replaced = (path for path, inode in _inodes_of(self._inodes).items() if inode != self._inodes[path])
        return next(chain(replaced, self._written(found), self._relinked(found), self._came_or_went(asked)), None)

    def _written(self, found: Statuses) -> Iterator[str]:
        known = set(self._before.values())
        for path, status in found.items():
            if path in self._before:
                is_old = status == self._before[path]
            else:
                is_old = status is not None and (status in known or not self._is_recent(status.changed_ns))
            if not is_old or status_of(path) != status:
                yield path

    def _relinked(self, found: Statuses) -> Iterator[str]:
        """Yields the new links on the way to any of the files."""
        seen = {"", "/"}
        for path in filter(found.get, found):
            while path not in seen:
                seen.add(path)
                if os.path.islink(path) and self._is_recent(os.lstat(path).st_ctime_ns):
                    yield path
                path = os.path.dirname(path)

    def _came_or_went(self, paths: Collection[str]) -> Iterator[str]:
        """Yields the paths that may have been there for only a part of the compile, or one on the way to each."""
        yield from (path for path in paths if path in self._before and bool(self._before[path]) != os.path.exists(path))
        seen: set[str] = set()
        pending = list(map(_first_missing, paths))
        while pending:
            if (path := pending.pop()) and path not in seen:
                if self._has_changed(path):
                    yield path
                seen.add(path)
                pending.append(os.path.dirname(path))
                if os.path.islink(path):
                    pending.append(_first_missing(os.path.realpath(path)))

    def _is_recent(self, change_time: int) -> bool:
        """Whether a change time may be from the compile. Some file systems round it down, by up to two seconds."""
        return change_time + (_TICK_NS if change_time % _SECOND_NS else 2 * _SECOND_NS) >= self._started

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
        if not self._is_recent(status.st_ctime_ns):
            return False
        try:
            own = os.lstat(path)
        except OSError:
            return True
        # Renaming a folder sets its change time alone, where a new file in it sets the other too.
        return self._is_recent(own.st_ctime_ns) and not (os.path.isdir(path) and own.st_ctime_ns == own.st_mtime_ns)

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


def wait_a_tick() -> None:
    """Waits until no file that has been written so far would look new to a Watch."""
    time.sleep(_TICK_NS / _SECOND_NS)


def _inodes_of(folders: Iterable[str]) -> dict[str, Inode | None]:
    statuses = {folder or ".": status_of(folder or ".") for folder in folders}
    return {folder: status.inode if status else None for folder, status in statuses.items()}


def _first_missing(path: str) -> str:
    """Returns the shortest start of a path that is not there, or all of one that is."""
    while (folder := os.path.dirname(path)) not in ("", path) and not os.path.isdir(folder):
        path = folder
    return path
