"""A folder that many machines mount: one file for each entry, published by rename if it can be, with no lock."""

import errno
import io
import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress

from kernelcache.entries.record import MAX_RECORD_BYTES
from kernelcache.errors import DamagedRecord
from kernelcache.settings.address import Address
from kernelcache.settings.folder import Folder, remove_tree
from kernelcache.storage.remote import progress
from kernelcache.storage.remote.backend import Listed, Refusal, Remote, RemoteFault
from kernelcache.storage.remote.backends import folder_files
from kernelcache.storage.remote.backends.folder_files import (
    FIRST_SUCCESSOR,
    PASSING,
    UNSUPPORTED,
    names_in,
    passing,
    series_of,
)
from kernelcache.storage.remote.backends.names import SHARED, id_of, name_of
from kernelcache.storage.remote.downloads import receive
from kernelcache.storage.remote.headers import read_length
from kernelcache.support.blob import Blob, Scratch
from kernelcache.support.files import ABANDONED_SECONDS, age_of, open_plain_file, remove_file

_REFUSED = (*PASSING, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_TRIES = 3
_SHARD = re.compile(r"[0-9a-f]{2}")
_DRAFT = re.compile(r"[0-9a-f]{2}/\.draft-[0-9a-f]{16}")
_RENAME_TEST = ".rename-test"


class FolderRemote(Remote):
    """A remote in a shared folder."""

    def __init__(self, address: Address, socket_timeout: float) -> None:
        super().__init__(address, socket_timeout)
        self._folder = Folder(address.path, address.private, layout=address.layout)
        self._root = os.path.join(self._folder.root, SHARED)
        self._can_rename: bool | None = None

    def get(self, entry_id: str, *, use: bool = True, scratch: Scratch = None) -> Blob | None:
        """Returns a copy of a record, so that a mount that hangs later cannot hold up its reader."""
        with self.faults(), passing():
            self._folder.check_owner()
            return _copy_of(self._series(entry_id)[-1], scratch)
        return None

    def read_part(self, entry_id: str, start: int, stop: int) -> bytes:
        """Returns some bytes of a record."""
        with self.faults(), passing():
            self._folder.check_owner()
            return _open_record(self._series(entry_id)[-1]).part(start, stop).read()
        return b""

    def put(self, entry_id: str, data: Blob, *, replace: bool = False) -> bool:
        """Stores a record. If two writers both find its name free, one whole file replaces the other."""
        with self.faults():
            for _ in range(_TRIES - 1):
                with passing():
                    return self._publish(entry_id, data, replace)
            return self._publish(entry_id, data, replace)

    def list(self, prefix: str = "") -> list[Listed]:
        """Lists the records whose ids start with a prefix of two digits or more, or all."""
        with self.faults():
            return [*self._list(prefix)]

    def remove(self, entry_ids: Collection[str]) -> None:
        """Removes entries."""
        with self.faults():
            for entry_id in entry_ids:
                for path in reversed(self._series(entry_id)):
                    self._unlink(path)

    def sweep(self) -> None:
        """Deletes the drafts of killed writers."""
        with self.faults():
            for name in filter(_DRAFT.fullmatch, self._names()):
                if age_of(path := f"{self._root}/{name}") > ABANDONED_SECONDS:
                    remove_file(path)

    def cause(self, error: BaseException) -> tuple[type[RemoteFault], str]:
        """Tells a folder that is closed or full from one that is gone."""
        return Refusal if getattr(error, "errno", None) in _REFUSED else RemoteFault, super().cause(error)[1]

    def _list(self, prefix: str) -> Iterator[Listed]:
        for shard in self._shards(prefix[:2]):
            names = set(names_in(f"{self._root}/{shard}"))
            for entry_id in {id_of(f"{shard}/{name.removesuffix(FIRST_SUCCESSOR)}") for name in names}:
                if entry_id and entry_id.startswith(prefix):
                    with passing():
                        status = os.lstat(series_of(f"{self._root}/{name_of(entry_id)}", names)[-1])
                        progress.listed(0, 1)
                        yield Listed(entry_id, status.st_size, status.st_mtime)

    def _unlink(self, path: str) -> None:
        try:
            with passing():
                os.unlink(path)
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
            hint = "Mountpoint for S3 removes files only with --allow-delete"
            raise self.fault(Refusal, f"{error.strerror} ({hint})") from None

    def _publish(self, entry_id: str, data: Blob, replace: bool) -> bool:
        series = self._series(entry_id)
        latest, mode = series[-1], 0
        with suppress(FileNotFoundError):
            mode = os.lstat(latest).st_mode
        if mode and not replace and _is_whole(latest):
            return False
        shard = self._folder.make(SHARED, entry_id[:2])
        if self._can_rename is None:
            self._can_rename = self._test_rename(shard)
        # Only where files are written in place can a part of a record be a killed writer's.
        if mode and not replace and self._can_rename:
            return False
        if stat.S_ISDIR(mode):
            remove_tree(latest)
        progress.expect(len(data))
        if not (self._can_rename and self._write_and_rename(_draft_in(shard), latest, data)):
            folder_files.write_in_place(self._folder, series, data, is_whole=replace and _is_whole(latest))
        return True

    def _test_rename(self, shard: str) -> bool:
        """Renames a file of a fixed name. Where nothing can be removed either, each writer would leave its draft."""
        test, draft = f"{os.path.dirname(shard)}/{_RENAME_TEST}", _draft_in(shard)
        with suppress(OSError), self._folder.open(test) as file:
            # Mountpoint uploads an empty file only some time after it is closed, and removes none before.
            file.write(b"\n")
        try:
            os.rename(test, draft)
        except OSError as error:
            return error.errno not in UNSUPPORTED
        finally:
            for path in (test, draft):
                remove_file(path)
        return True

    def _write_and_rename(self, draft: str, path: str, data: Blob) -> bool:
        """Returns False if this rename is not supported. Some mounts rename only to a free name."""
        try:
            with io.BufferedWriter(self._folder.open(draft)) as file:
                file.writelines(progress.watched(data.chunks()))
            with folder_files.suppress_errors(*UNSUPPORTED, errno.EEXIST):
                os.rename(draft, path)
                return True
        except BaseException:
            remove_file(draft)
            raise
        remove_file(draft)
        self._can_rename = False
        return False

    def _series(self, entry_id: str) -> Sequence[str]:
        return series_of(f"{self._root}/{name_of(entry_id)}")

    def _shards(self, shard: str) -> Iterable[str]:
        self._folder.check_owner()
        return [shard] if shard else filter(_SHARD.fullmatch, names_in(self._root))

    def _names(self) -> Iterator[str]:
        for shard in self._shards(""):
            yield from (f"{shard}/{name}" for name in names_in(f"{self._root}/{shard}"))


def _open_record(path: str) -> Blob:
    """Opens a record's file, and reads none of it yet."""
    try:
        return Blob.in_file(open_plain_file(path), MAX_RECORD_BYTES)
    except OSError as error:
        # If the file can be seen, the fault is its own and not the folder's.
        if error.errno in (None, errno.EACCES, errno.ELOOP, errno.EISDIR) and os.path.lexists(path):
            raise DamagedRecord(f"its file cannot be read ({error.strerror or error})") from None
        if error.errno == errno.EPERM and os.path.lexists(path):
            raise OSError(errno.EBUSY, "Mountpoint opens no file that is being written") from None
        raise


def _copy_of(path: str, scratch: Scratch) -> Blob | None:
    """Returns a copy of a record, or None if it was overwritten while it was being read."""
    record = _open_record(path)
    try:
        return receive(progress.watched(record.chunks(progress.PIECE_BYTES)), len(record), scratch)
    except OSError:
        if os.lstat(path).st_size == len(record):
            raise
        return None


def _is_whole(path: str) -> bool:
    """Whether a file is as long as the record in it says."""
    with suppress(OSError, DamagedRecord):
        record = _open_record(path)
        return read_length(lambda start, stop: record.part(start, stop).read()) == len(record)
    return False


def _draft_in(shard: str) -> str:
    return f"{shard}/.draft-{os.urandom(8).hex()}"


connect = FolderRemote
