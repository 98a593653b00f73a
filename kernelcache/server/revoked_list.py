"""The service's list of revocations. It is its folder's own, so a `revoke` on that machine reaches every node.

An upload can only add to it, so not even the token that may write brings a build back.
"""

import os
from contextlib import suppress
from typing import NamedTuple

from kernelcache.entries.revocations import Revocation, record_of, revocations_in
from kernelcache.entries.revoked import Revoked
from kernelcache.entries.signing import Keys
from kernelcache.errors import RefusedRecord
from kernelcache.settings.folder import Folder
from kernelcache.storage.local import revoked
from kernelcache.support.blob import Blob


class _Read(NamedTuple):
    # What tells that the file has been written since.
    stamp: object
    revoked: Revoked
    record: Blob | None


class RevokedList:
    """Reads the list again only when it has changed. Any method may raise OSError."""

    def __init__(self, folder: Folder, keys: Keys | None) -> None:
        self._folder, self._keys = folder, keys
        self._read = _Read(None, Revoked([], [], keys), None)

    @property
    def revoked(self) -> Revoked:
        """What is revoked now."""
        return self._current().revoked

    def record(self) -> Blob | None:
        """Returns the list as a node fetches it, or None while it is empty."""
        return self._current().record

    def add(self, entry_id: str, data: Blob) -> bool:
        """Takes in an uploaded list, and returns whether it had any news. Raises DamagedRecord."""
        earlier, uploaded = revoked.read(self._folder, revoked.HERE), revocations_in(data, entry_id)
        held = {each.body for each in earlier}
        trusted = [each for each in uploaded if each.is_trusted(self._keys)]
        if not held.union(each.body for each in trusted).issuperset(each.body for each in uploaded):
            raise RefusedRecord("only a machine that signs with a trusted key can revoke, or undo that")
        return revoked.add(self._folder, revoked.HERE, trusted) != earlier

    def _current(self) -> _Read:
        stamp = None
        with suppress(FileNotFoundError):
            status = os.stat(revoked.path_of(self._folder, revoked.HERE))
            stamp = status.st_ino, status.st_size, status.st_mtime_ns
        if (read := self._read).stamp != stamp:
            listed = [*map(self._vouched_for, revoked.read(self._folder, revoked.HERE))]
            read = self._read = _Read(stamp, Revoked(listed, [], self._keys), record_of(listed) if listed else None)
        return read

    def _vouched_for(self, revocation: Revocation) -> Revocation:
        """Signs what the service would sign of an entry, since a node may trust the service's key alone."""
        is_sound = not revocation.signatures or revocation.is_trusted(self._keys)
        return revocation.signed(self._keys) if is_sound else revocation
