"""The store's records, each in a file of its own."""

import os
import re
import time
from contextlib import suppress

from kernelcache.entries.record import MAX_RECORD_BYTES, DamagedRecord
from kernelcache.settings.folder import Folder, is_real_folder, read_file

STORE_NAME = "store"
_RECORD_NAME = re.compile(r"[0-9a-f]{2}/[0-9a-f]{32}\.kce")
# diskcache's mode for bytes in a file.
_IN_A_FILE = 2


class RecordFiles:
    """Stands in for diskcache's Disk. Nothing is unpickled, and no other file is opened."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.directory = os.path.join(folder.root, STORE_NAME)
        self.last_written: str | None = None

    def path(self, name: object) -> str | None:
        if isinstance(name, str) and _RECORD_NAME.fullmatch(name) and is_real_folder(f"{self.directory}/{name[:2]}"):
            return f"{self.directory}/{name}"
        return None

    def put(self, key: str) -> tuple[str, bool]:
        return key, True

    def store(self, value: bytes, read: bool, key: str = "") -> tuple[int, int, str, None]:
        name = self.last_written = f"{key[:2]}/{os.urandom(16).hex()}.kce"
        if not is_real_folder(shelf := f"{self.directory}/{key[:2]}"):
            with suppress(FileNotFoundError):
                os.unlink(shelf)
            os.mkdir(shelf)
            self._folder.share(shelf)
        with open(self._folder.open(f"{self.directory}/{name}"), "wb") as file:
            file.write(value)
        self._mark_used(f"{self.directory}/{name}")
        return len(value), _IN_A_FILE, name, None

    def fetch(self, mode: object, filename: object, touch: bool) -> bytes:
        """With `touch`, the fetch counts as a use."""
        path = self.path(filename)
        if mode != _IN_A_FILE or path is None:
            raise DamagedRecord("its row does not name a record file")
        try:
            record = read_file(path, MAX_RECORD_BYTES)
        except OSError as error:
            raise DamagedRecord(f"its file cannot be read ({error.strerror or error})") from error
        if touch:
            self._mark_used(path)
        return record

    def remove(self, name: object) -> None:
        if path := self.path(name):
            with suppress(OSError):
                os.unlink(path)

    def last_used(self, name: object) -> float:
        try:
            return os.lstat(self.path(name) or "").st_mtime
        except OSError:
            return 0.0

    @staticmethod
    def _mark_used(path: str) -> None:
        """A use is kept as the file's time, so that a reader never needs the database's write lock."""
        try:
            os.utime(path, (time.time(),) * 2)
        except OSError:
            # Only the owner may name a time; a group member may ask for the kernel's coarser "now".
            with suppress(OSError):
                os.utime(path)
