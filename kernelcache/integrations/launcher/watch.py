"""Watch: tells whether an input changed while the compiler ran. The output would then fit neither of its states."""

import os

from kernelcache.headers.watch import FolderWatch
from kernelcache.integrations.launcher.command import Uncacheable
from kernelcache.integrations.launcher.manifest import ABSENT, Manifest, Stamp, stamp_of
from kernelcache.integrations.launcher.places import Places


class Watch(FolderWatch):
    """Made just before a compile. Headers are not known yet, so they are judged by their change times afterwards."""

    def __init__(self, places: Places, source: Stamp, written: list[str]) -> None:
        """`source` is the source's stamp from when it was hashed. A tool may have written it only just before.

        `written` are the files that the compile itself makes.
        """
        self._places, self._source = places, source
        self._folders = self._inodes_of_folders()
        super().__init__([*places.folders.values(), *places.missing_folders, *map(os.path.dirname, written), "."])

    def check(self, manifest: Manifest, states: dict[str, str]) -> None:
        """Raises Uncacheable if any of a manifest's files, or a folder or link on the way to one, has changed."""
        places = self._places
        changed = [
            path for path, inode in self._inodes_of_folders().items() if not inode or inode != self._folders[path]
        ]
        changed += filter(os.path.isdir, places.missing_folders)
        changed += [places.path(name) for name in manifest.read if states[name] == ABSENT]
        if stamp_of(places.path(places.source)) != self._source:
            changed.append(places.path(places.source))
        on_the_way: set[str] = set()
        for path in (places.path(name) for name, state in states.items() if state not in (ABSENT, "folder")):
            if (stamp := stamp_of(path)) != self._source and (not stamp or self.is_recent(stamp[-1])):
                changed.append(path)
            while path not in on_the_way and path not in ("", "/"):
                on_the_way.add(path)
                path = os.path.dirname(path)
        changed += [path for path in on_the_way if os.path.islink(path) and self.is_recent(os.lstat(path).st_ctime_ns)]
        if manifest.tested:
            changed += filter(None, [self.came_or_went([*map(places.path, manifest.tested), *places.missing_folders])])
        if changed:
            raise Uncacheable(f"{changed[0]} may have changed during the compile")

    def _inodes_of_folders(self) -> dict[str, Stamp]:
        return {path: stamp_of(path or ".")[:1] for path in self._places.folders.values()}
