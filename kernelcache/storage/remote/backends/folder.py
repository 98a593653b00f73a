"""A folder that many machines mount: one immutable file for each entry, published by rename, with no lock."""

import errno
import io
import os
import re
import stat
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from kernelcache.entries.record import MAX_RECORD_BYTES
from kernelcache.entries.versions import FORMAT_VERSION, VERSIONS
from kernelcache.errors import DamagedRecord
from kernelcache.settings.address import Address
from kernelcache.settings.folder import Folder, remove_tree
from kernelcache.storage.remote import progress
from kernelcache.storage.remote.backend import Listed, Refusal, Remote, RemoteFault
from kernelcache.storage.remote.backends.names import SHARED, id_of, name_of
from kernelcache.storage.remote.downloads import receive
from kernelcache.support.blob import Blob, Scratch, TooLarge
from kernelcache.support.files import ABANDONED_SECONDS, open_plain_file

# What a network file system says when another machine has just replaced or removed something.
_PASSING = (errno.ESTALE, errno.EBUSY, errno.ENOENT)
_REFUSED = (*_PASSING, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_TRIES = 3
# A listing declares no size. It is allowed a second for this many files.
_LISTED_A_SECOND = 100
_SHARD = re.compile(r"[0-9a-f]{2}")
_DRAFT = re.compile(r"[0-9a-f]{2}/\.draft-[0-9a-f]{16}")


class FolderRemote(Remote):
    """A remote in a shared folder."""

    def __init__(self, address: Address, socket_timeout: float) -> None:
        super().__init__(address, socket_timeout)
        self._folder = Folder(address.path, address.private)
        self._roots = {version: os.path.join(self._folder.of_version(version).root, SHARED) for version in VERSIONS}

    def get(self, entry_id: str, *, use: bool = True, scratch: Scratch = None) -> Blob | None:
        """Returns a copy of a record, so that a mount that hangs later cannot hold up its reader."""
        with self.faults():
            self._folder.check_owner()
            for root in self._roots.values():
                with _passing():
                    record = _open_record(f"{root}/{name_of(entry_id)}")
                    return receive(progress.watched(record.chunks(progress.PIECE_BYTES)), len(record), scratch)
        return None

    def read_part(self, entry_id: str, version: int, start: int, stop: int) -> bytes:
        """Returns some bytes of a record."""
        with self.faults(), _passing():
            self._folder.check_owner()
            return _open_record(f"{self._roots[version]}/{name_of(entry_id)}").part(start, stop).read()
        return b""

    def put(self, entry_id: str, data: Blob, *, version: int = FORMAT_VERSION, replace: bool = False) -> bool:
        """Stores a record. If two writers both find its name free, one whole file replaces the other."""
        with self.faults():
            for _ in range(_TRIES - 1):
                with _passing():
                    return self._publish(entry_id, data, version, replace)
            return self._publish(entry_id, data, version, replace)

    def list(self, prefix: str = "") -> list[Listed]:
        """Lists the records whose ids start with a prefix of two digits or more, or all."""
        listed = []
        with self.faults():
            for version, root in self._roots.items():
                for name in self._names(root, prefix[:2]):
                    if (entry_id := id_of(name)) and entry_id.startswith(prefix):
                        with _passing():
                            status = os.lstat(f"{root}/{name}")
                            progress.moved()
                            progress.allow(1 / _LISTED_A_SECOND)
                            listed.append(Listed(entry_id, status.st_size, status.st_mtime, version))
        return listed

    def holds_version_1(self) -> bool:
        """Whether it has any record of format version 1. The others are not listed."""
        with self.faults():
            return any(map(id_of, self._names(self._roots[1], "")))

    def remove(self, entry_ids: Collection[str]) -> None:
        """Removes entries, in every version."""
        with self.faults():
            for root in self._roots.values():
                for entry_id in entry_ids:
                    with _passing():
                        os.unlink(f"{root}/{name_of(entry_id)}")

    def sweep(self) -> None:
        """Deletes the drafts of killed writers."""
        with self.faults():
            for root in self._roots.values():
                for name in filter(_DRAFT.fullmatch, self._names(root, "")):
                    with suppress(OSError):
                        if os.lstat(f"{root}/{name}").st_mtime < time.time() - ABANDONED_SECONDS:
                            os.unlink(f"{root}/{name}")

    def cause(self, error: BaseException) -> tuple[type[RemoteFault], str]:
        """Tells a folder that is closed or full from one that is gone."""
        return Refusal if getattr(error, "errno", None) in _REFUSED else RemoteFault, super().cause(error)[1]

    def _publish(self, entry_id: str, data: Blob, version: int, replace: bool) -> bool:
        path = f"{self._roots[version]}/{name_of(entry_id)}"
        with suppress(FileNotFoundError):
            mode = os.lstat(path).st_mode
            if not replace:
                return False
            if stat.S_ISDIR(mode):
                remove_tree(path)
        draft = f"{self._folder.of_version(version).make(SHARED, entry_id[:2])}/.draft-{os.urandom(8).hex()}"
        progress.expect(len(data))
        try:
            with io.BufferedWriter(self._folder.open(draft)) as file:
                file.writelines(progress.watched(data.chunks()))
            os.rename(draft, path)
        except BaseException:
            with suppress(OSError):
                os.unlink(draft)
            raise
        return True

    def _names(self, root: str, shard: str) -> Iterator[str]:
        self._folder.check_owner()
        for each in [shard] if shard else filter(_SHARD.fullmatch, _names_in(root)):
            yield from (f"{each}/{name}" for name in _names_in(f"{root}/{each}"))


def _open_record(path: str) -> Blob:
    try:
        if len(record := Blob.in_file(open_plain_file(path))) > MAX_RECORD_BYTES:
            raise TooLarge(MAX_RECORD_BYTES)
        return record
    except OSError as error:
        # If the file can be seen, the fault is its own and not the folder's.
        if error.errno in (None, errno.EACCES, errno.ELOOP, errno.EISDIR) and os.path.lexists(path):
            raise DamagedRecord(f"its file cannot be read ({error.strerror or error})") from None
        raise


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
