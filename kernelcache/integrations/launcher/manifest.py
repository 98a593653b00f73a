"""Manifest: every file whose content or existence decided a compile. With the command, their states are its key."""

import os
import stat
from typing import NamedTuple

import msgpack
import xxhash

from kernelcache.integrations.launcher.places import Places

ABSENT = ""


class Held(NamedTuple):
    """The user's files whose paths an output may hold, by their names."""

    # Those whose paths it has from __FILE__, and so after any prefix map.
    mapped: list[str]
    exact: list[str]
    # The folders whose files would be here too, were they not installed ones.
    installed: list[str]


class Manifest(NamedTuple):
    """Lists of names, as `Places` gives them."""

    # The files that the compiler read, under every name by which it may have reached them.
    read: list[str]
    # Paths where it may have looked, and read nothing. A file that appears there could hide one of `read`.
    sought: list[str]
    # The files of the depfile, in its order.
    listed: list[str]
    # Those of them that are found only as system headers, which -MMD leaves out.
    system: list[str]
    # Those of `sought` that __has_include may have asked for.
    tested: list[str]
    held: Held = Held([], [], [])

    def packed(self) -> bytes:
        """Returns the bytes that `unpacked` reads."""
        data: bytes = msgpack.packb(self, unicode_errors="surrogateescape")
        return data


def unpacked(data: bytes) -> Manifest:
    """Reads a stored manifest."""
    read, sought, listed, system, tested, held = msgpack.unpackb(data, unicode_errors="surrogateescape")
    return Manifest(read, sought, listed, system, tested, Held(*held))


class States:
    """What is at each name on this node. Each file is read once, and no time is trusted."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self._digests: dict[str, str] = {}

    def of(self, manifest: Manifest) -> dict[str, str]:
        """Returns a digest for each file that was read, and "file", "folder" or ABSENT for each that was sought."""
        kinds = {name: kind_at(self._places.path(name)) for name in manifest.sought}
        return kinds | {name: self.digest(name) for name in manifest.read}

    def paths(self, held: Held) -> dict[str, str]:
        """Returns this node's path for each file whose path would be in the output."""
        places = self._places
        paths = {name: places.in_output(name, is_mapped=name in held.mapped) for name in (*held.mapped, *held.exact)}
        return paths | {folder: places.path(folder) for folder in held.installed if not places.is_installed(folder)}

    def twins(self, manifest: Manifest, states: dict[str, str]) -> dict[str, str]:
        """Says, for each header that has the text of another, which of them `#pragma once` may take it for.

        clang goes by the inode, and gcc by the second in which the files were written. Installed headers are left out,
        since an installer sets both as it likes.
        """
        by_digest: dict[str, list[str]] = {}
        for name in manifest.read:
            by_digest.setdefault(states[name], []).append(name)
        twins = {}
        for names in by_digest.values():
            if len(names) > 1 and not all(self._places.is_installed(os.path.dirname(name)) for name in names):
                paths = list(map(self._places.path, names))
                if b"once" in (content_at(paths[0]) or b"").replace(b"\\\n", b""):
                    files, times = zip(*map(_file_and_time, paths))
                    for name, file, time in zip(names, files, times):
                        twins[name] = f"{files.index(file)} {times.index(time)}"
        return twins

    def digest(self, name: str) -> str:
        """Hashes a file, or returns ABSENT."""
        if name not in self._digests:
            content = content_at(self._places.path(name))
            self._digests[name] = ABSENT if content is None else xxhash.xxh3_128_hexdigest(content)
        return self._digests[name]


def content_at(path: str) -> bytes | None:
    """Reads a plain file. A manifest from another node may name a pipe or a device here, which gives None."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        status = os.fstat(descriptor)
        return os.read(descriptor, status.st_size + 1) if stat.S_ISREG(status.st_mode) else None
    finally:
        os.close(descriptor)


def _file_and_time(path: str) -> tuple[tuple[int, ...], int]:
    try:
        status = os.stat(path)
    except OSError:
        return (), 0
    return (status.st_dev, status.st_ino), status.st_mtime_ns // 1_000_000_000


def kind_at(path: str) -> str:
    """Returns "file", "folder" or ABSENT."""
    if not os.access(path, os.F_OK):
        return ABSENT
    return "folder" if os.path.isdir(path) else "file"
