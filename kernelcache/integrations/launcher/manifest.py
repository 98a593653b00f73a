"""Manifest: every file whose content or existence decided a compile. With the command, their states are its key."""

import os
import stat
from typing import NamedTuple

import msgpack
import xxhash

from kernelcache.integrations.launcher.places import Places

ABSENT = ""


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

    def packed(self) -> bytes:
        """Returns the bytes that `unpacked` reads."""
        data: bytes = msgpack.packb(self, unicode_errors="surrogateescape")
        return data


def unpacked(data: bytes) -> Manifest:
    """Reads a stored manifest."""
    return Manifest(*msgpack.unpackb(data, unicode_errors="surrogateescape"))


class States:
    """What is at each name on this node. Each file is read once, and no time is trusted."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self._digests: dict[str, str] = {}

    def of(self, manifest: Manifest) -> dict[str, str]:
        """Returns a digest for each file that was read, and "file", "folder" or ABSENT for each that was sought."""
        kinds = {name: kind_at(self._places.path(name)) for name in manifest.sought}
        return kinds | {name: self.digest(name) for name in manifest.read}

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


def kind_at(path: str) -> str:
    """Returns "file", "folder" or ABSENT."""
    if not os.access(path, os.F_OK):
        return ABSENT
    return "folder" if os.path.isdir(path) else "file"
