"""Where each entry's record file was last seen, so that a process that only hits never opens the database.

Opening SQLite costs as much as ten hits. A hint is only a file's name: the record is checked as any other is, and one
that is gone or bad sends the lookup to the database. Each write of an entry has another name, so no hint outlives it.
"""

import os
from contextlib import suppress

import xxhash

from kernelcache.settings.folder import Folder
from kernelcache.storage.local.record_files import STORE_NAME
from kernelcache.support.files import open_file

# An entry picks one slot and takes it over. A slot has a digest of the id, then the random part of the file's name.
_SLOTS, _TAG_BYTES, _SLOT_BYTES = 8192, 8, 24


class Hints:
    """One folder's hints. No method raises, and none needs a lock, as a torn slot names no file."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._path = f"{folder.root}/{STORE_NAME}/hints"

    def name_of(self, entry_id: str) -> str | None:
        """Returns the name that an entry's file had, as its row has it, or None."""
        tag, offset = _slot_of(entry_id)
        try:
            self._folder.check_owner()
            with open_file(self._path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK) as file:
                slot = os.pread(file.fileno(), _SLOT_BYTES, offset)
        except OSError:
            return None
        return f"{entry_id[:2]}/{slot[_TAG_BYTES:].hex()}.kce" if slot.startswith(tag) else None

    def note(self, entry_id: str, name: str) -> None:
        """Keeps the file name of a row that has been committed."""
        tag, offset = _slot_of(entry_id)
        self._write(tag + bytes.fromhex(name[3:35]), offset)

    def forget(self, entry_id: str) -> None:
        """Drops a hint. It goes before its row does, since a process can be killed before it has deleted the file."""
        if self.name_of(entry_id):
            self._write(bytes(_SLOT_BYTES), _slot_of(entry_id)[1])

    def _write(self, slot: bytes, offset: int) -> None:
        with suppress(OSError), self._folder.open(self._path) as file:
            os.pwrite(file.fileno(), slot, offset)


def _slot_of(entry_id: str) -> tuple[bytes, int]:
    tag = xxhash.xxh3_64_digest(entry_id.encode())
    return tag, int.from_bytes(tag) % _SLOTS * _SLOT_BYTES
