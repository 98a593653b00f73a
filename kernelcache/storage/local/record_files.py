"""The store's records, each in a file of its own."""

import errno
import os
import re
import time
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from kernelcache.entries.record import MAX_RECORD_BYTES
from kernelcache.errors import DamagedRecord
from kernelcache.settings.folder import Folder, is_real_folder
from kernelcache.support.blob import Blob
from kernelcache.support.files import open_plain_file, remove_file
from kernelcache.support.imports import late

if TYPE_CHECKING:
    import shutil
else:
    shutil = late("shutil")

STORE_NAME = "store"
_RECORD_NAME = re.compile(r"[0-9a-f]{2}/[0-9a-f]{32}\.kce")
# diskcache's mode for bytes in a file.
IN_A_FILE = 2


class Draft(NamedTuple):
    """A record's finished file, outside the store but on its disk."""

    path: str
    size: int


class RecordFiles:
    """Stands in for diskcache's Disk. Nothing is unpickled, and no other file is opened."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.directory = f"{folder.root}/{STORE_NAME}"
        # Where the open transaction has moved a draft to, and from.
        self.moved: tuple[str, str] | None = None

    def path(self, name: object) -> str | None:
        """Returns the path for a row's file name, or None if that is not the name of a record."""
        if isinstance(name, str) and _RECORD_NAME.fullmatch(name) and is_real_folder(f"{self.directory}/{name[:2]}"):
            return f"{self.directory}/{name}"
        return None

    def put(self, key: str) -> tuple[str, bool]:
        """Tells diskcache to store a key as it is."""
        return key, True

    def store(self, value: Draft, read: bool, key: str = "") -> tuple[int, int, str, None]:
        """Moves a draft into the store, and gives diskcache the columns of its row."""
        name = f"{key[:2]}/{os.urandom(16).hex()}.kce"
        self._make_shard(key[:2])
        self.moved = (path := f"{self.directory}/{name}"), value.path
        os.rename(value.path, path)
        self._mark_used(path)
        return value.size, IN_A_FILE, name, None

    def link(self, source: str, name: str) -> None:
        """Gives another store's record file a name in this one. It keeps its time, which is that of its last use."""
        self._make_shard(name[:2])
        # An attempt that was cut short may have left it.
        with suppress(FileNotFoundError):
            os.unlink(path := f"{self.directory}/{name}")
        try:
            os.link(source, path)
        except OSError:
            # Not every file system has links, and most refuse one to another user's file.
            shutil.copy2(source, path)
            self._folder.share(path)

    def move_back(self) -> None:
        """Undoes `store` after a transaction has failed, so that another can take the same draft."""
        if self.moved:
            with suppress(OSError):
                os.rename(*self.moved)

    def fetch(self, mode: object, filename: object, use: bool) -> Blob:
        """Returns a row's record, unchecked. With `use`, it counts as recently used."""
        path = self.path(filename)
        if mode != IN_A_FILE or path is None:
            raise DamagedRecord("its row does not name a record file")
        try:
            record = Blob.in_file(open_plain_file(path), MAX_RECORD_BYTES)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise
            raise DamagedRecord(f"its file cannot be read ({error.strerror or error})") from error
        if use:
            self._mark_used(path)
        return record

    def remove(self, name: object) -> None:
        """Deletes a row's file, if it can."""
        if path := self.path(name):
            remove_file(path)

    def last_used(self, name: object) -> float:
        """Returns when a row's record was last stored or read, or 0 if its file is gone."""
        try:
            return os.lstat(self.path(name) or "").st_mtime
        except OSError:
            return 0.0

    def _make_shard(self, name: str) -> None:
        if not is_real_folder(shard := f"{self.directory}/{name}"):
            with suppress(FileNotFoundError):
                os.unlink(shard)
            os.mkdir(shard)
            self._folder.share(shard)

    @staticmethod
    def _mark_used(path: str) -> None:
        """Keeps a use as the file's time, so that a reader never needs the database's write lock."""
        try:
            os.utime(path, (time.time(),) * 2)
        except OSError:
            # Only the owner may name a time; a group member may ask for the kernel's coarser "now".
            with suppress(OSError):
                os.utime(path)
