"""Watch: tells whether an input changed while the compiler ran. The output would then fit neither of its states."""

import os
import time

from kernelcache.integrations.launcher.command import Uncacheable
from kernelcache.integrations.launcher.manifest import ABSENT, Manifest
from kernelcache.integrations.launcher.places import Places

# The kernel stamps files by a clock that lags by up to one tick.
_TICK_NS = 20_000_000
_SECOND_NS = 1_000_000_000

# A file's inode, size, modification time and change time, or nothing if it is not there.
Stamp = tuple[int, ...]


class Watch:
    """Made just before a compile. Headers are not known yet, so they are judged by their change times afterwards."""

    def __init__(self, places: Places, source: Stamp) -> None:
        """`source` is the source's stamp from when it was hashed. A tool may have written it only just before."""
        self._places, self._source = places, source
        self._folders = self._inodes_of_folders()
        self._started = time.time_ns()

    def check(self, manifest: Manifest, states: dict[str, str]) -> None:
        """Raises Uncacheable if any of a manifest's files, or a folder or link on the way to one, has changed."""
        places = self._places
        changed = [path for path, inode in self._inodes_of_folders().items() if inode != self._folders[path]]
        changed += [places.path(name) for name in manifest.read if states[name] == ABSENT]
        if stamp_of(places.path(places.source)) != self._source:
            changed.append(places.path(places.source))
        on_the_way: set[str] = set()
        for path in (places.path(name) for name, state in states.items() if state not in (ABSENT, "folder")):
            if (stamp := stamp_of(path)) != self._source and (not stamp or self._is_recent(stamp[-1])):
                changed.append(path)
            while path not in on_the_way and path not in ("", "/"):
                on_the_way.add(path)
                path = os.path.dirname(path)
        changed += [path for path in on_the_way if os.path.islink(path) and self._is_recent(os.lstat(path).st_ctime_ns)]
        if changed:
            raise Uncacheable(f"{changed[0]} changed during the compile")

    def _inodes_of_folders(self) -> dict[str, Stamp]:
        return {path: stamp_of(path or ".")[:1] for path in self._places.folders.values()}

    def _is_recent(self, change_time: int) -> bool:
        """No program can set a change time back. Some file systems keep it in whole seconds."""
        return change_time + (_TICK_NS if change_time % _SECOND_NS else _SECOND_NS) >= self._started


def stamp_of(path: str) -> Stamp:
    """Returns the facts about a file that any change alters."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
