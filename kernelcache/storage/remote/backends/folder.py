"""A folder that many machines mount: one immutable file for each entry, published by rename, with no lock."""

import errno
import os
import re
import stat
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from kernelcache.entries.record import MAX_RECORD_BYTES, DamagedRecord
from kernelcache.settings.address import Address
from kernelcache.settings.folder import ABANDONED_SECONDS, Folder, read_file, remove_tree
from kernelcache.storage.remote.backend import Listed, Refusal, Remote, RemoteFault
from kernelcache.storage.remote.backends.names import SHARED, id_of, name_of

# What a network file system says when another machine has just replaced or removed something.
_PASSING = (errno.ESTALE, errno.EBUSY, errno.ENOENT)
_REFUSED = (*_PASSING, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_TRIES = 3
_SHELF = re.compile(r"[0-9a-f]{2}")
_DRAFT = re.compile(r"[0-9a-f]{2}/\.draft-[0-9a-f]{16}")


class FolderRemote(Remote):
    def __init__(self, address: Address, patience: float) -> None:
        super().__init__(address, patience)
        self._folder = Folder(address.path, address.private)
        self._root = os.path.join(self._folder.root, SHARED)

    def get(self, entry_id: str, *, use: bool = True) -> bytes | None:
        path = f"{self._root}/{name_of(entry_id)}"
        with self.faults(), _passing():
            self._folder.check_owner()
            try:
                return read_file(path, MAX_RECORD_BYTES)
            except OSError as error:
                # If the file can be seen, the fault is its own and not the folder's.
                if error.errno in (None, errno.EACCES, errno.ELOOP, errno.EISDIR) and os.path.lexists(path):
                    raise DamagedRecord(f"its file cannot be read ({error.strerror or error})") from None
                raise
        return None

    def put(self, entry_id: str, data: bytes, *, replace: bool = False) -> bool:
        """Two writers may both find the name free. Then one whole file replaces the other, and either is right."""
        with self.faults():
            for _ in range(_TRIES - 1):
                with _passing():
                    return self._publish(entry_id, data, replace)
            return self._publish(entry_id, data, replace)

    def list(self, prefix: str = "") -> list[Listed]:
        listed = []
        with self.faults():
            for name in self._names(prefix[:2]):
                if (entry_id := id_of(name)) and entry_id.startswith(prefix):
                    with _passing():
                        status = os.lstat(f"{self._root}/{name}")
                        listed.append(Listed(entry_id, status.st_size, status.st_mtime))
        return listed

    def remove(self, entry_ids: Collection[str]) -> None:
        with self.faults():
            for entry_id in entry_ids:
                with _passing():
                    os.unlink(f"{self._root}/{name_of(entry_id)}")

    def sweep(self) -> None:
        with self.faults():
            for name in filter(_DRAFT.fullmatch, self._names("")):
                with suppress(OSError):
                    if os.lstat(f"{self._root}/{name}").st_mtime < time.time() - ABANDONED_SECONDS:
                        os.unlink(f"{self._root}/{name}")

    def cause(self, error: BaseException) -> tuple[type[RemoteFault], str]:
        return Refusal if getattr(error, "errno", None) in _REFUSED else RemoteFault, super().cause(error)[1]

    def _publish(self, entry_id: str, data: bytes, replace: bool) -> bool:
        path = f"{self._root}/{name_of(entry_id)}"
        with suppress(FileNotFoundError):
            mode = os.lstat(path).st_mode
            if not replace:
                return False
            if stat.S_ISDIR(mode):
                remove_tree(path)
        draft = f"{self._folder.make(SHARED, entry_id[:2])}/.draft-{os.urandom(8).hex()}"
        try:
            with open(self._folder.open(draft), "wb") as file:
                file.write(data)
            os.rename(draft, path)
        except BaseException:
            with suppress(OSError):
                os.unlink(draft)
            raise
        return True

    def _names(self, shelf: str) -> Iterator[str]:
        self._folder.check_owner()
        for each in [shelf] if shelf else filter(_SHELF.fullmatch, _names_in(self._root)):
            yield from (f"{each}/{name}" for name in _names_in(f"{self._root}/{each}"))


def _names_in(path: str) -> list[str]:
    with _passing():
        return os.listdir(path)
    return []


@contextmanager
def _passing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _PASSING:
            raise


connect = FolderRemote
