"""Bundle: entries in one immutable ZIP file, read in place."""

import copy
import io
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, TYPE_CHECKING, Any

import msgpack
import xxhash

from kernelcache.entries import record
from kernelcache.entries.entry import Entry
from kernelcache.entries.record import DamagedRecord, IndexRow, RefusedRecord
from kernelcache.errors import ArgumentError, BundleError
from kernelcache.support import forks
from kernelcache.support.imports import late
from kernelcache.support.units import Secret, format_size

if TYPE_CHECKING:
    import zipfile
else:
    zipfile = late("zipfile", "encodings.cp437")


MAGIC = "kernelcache bundle"
VERSION = 1
INDEX = "index"
# Room for some 200,000 entries.
MAX_INDEX_BYTES = 256 << 20
_MEMBER = r"index|entries/(?:[0-9a-f]{64}\.kce)?"


class Bundle:
    """Opening one reads its index and no entry. It is safe from threads and across fork."""

    def __init__(self, source: Any, signing_key: Secret | None = None) -> None:
        """`source` is a path, or a package's resource from importlib.resources."""
        self._signing_key = signing_key
        is_path = isinstance(source, str | os.PathLike)
        if not is_path and not hasattr(source, "read_bytes"):
            raise ArgumentError(f"a bundle is named by one path or package resource, not {source!r:.80}")
        self.place = os.path.abspath(os.path.expanduser(source)) if is_path else str(source)
        with self._refusing():
            file = io.BufferedReader(_Unshared(self.place)) if is_path else io.BytesIO(source.read_bytes())
            self._zip = zipfile.ZipFile(file)
            self._index = self._read_index()

    def checked_with(self, signing_key: Secret | None) -> "Bundle":
        """The same open file, for a cache with a key of its own."""
        checked = copy.copy(self)
        checked._signing_key = signing_key
        return checked

    def get(self, entry_id: str, *, touch: bool = False) -> Entry | None:
        if entry_id not in self._index:
            return None
        try:
            with self._refusing(), forks.no_fork():
                data = self._zip.read(_member(entry_id))
        except BundleError as error:
            raise DamagedRecord(f"it cannot be read ({error.__cause__})") from None
        return record.decode(data, entry_id, self._signing_key)

    def entries(self) -> Iterator[Entry]:
        """Raises BundleError at the first damaged one."""
        for entry_id in self._index:
            try:
                yield from filter(None, [self.get(entry_id)])
            except DamagedRecord as damage:
                verdict = "refused" if isinstance(damage, RefusedRecord) else "damaged"
                raise BundleError(f"entry {entry_id[:8]} in the bundle {self.place} is {verdict}: {damage}") from damage

    def ids(self, prefix: str = "") -> list[str]:
        return [entry_id for entry_id in self._index if entry_id.startswith(prefix)]

    def rows(self, prefix: str = "") -> Iterator[IndexRow]:
        for entry_id in self.ids(prefix):
            row = record.decode_index(
                self._index[entry_id], entry_id, self._zip.getinfo(_member(entry_id)).file_size, 0
            )
            # A bundle does not know when an entry was last used.
            yield row._replace(last_used=row.created, bundle=self.place)

    def _read_index(self) -> dict[str, bytes]:
        members = self._zip.infolist()
        if INDEX not in self._zip.NameToInfo:
            raise ValueError("it is a ZIP file, but has no kernelcache index")
        for member in members:
            limit = MAX_INDEX_BYTES if member.filename == INDEX else record.MAX_RECORD_BYTES
            if max(member.file_size, member.compress_size) > limit:
                raise ValueError(f"its member {member.filename!r} is over the limit of {format_size(limit)}")
        magic, version, *rest = msgpack.unpackb(self._zip.read(INDEX))
        if magic != MAGIC:
            raise ValueError("it is a ZIP file, but has no kernelcache index")
        if version != VERSION:
            raise ValueError(f"it has format version {version}, and this kernelcache reads {VERSION}; upgrade it")
        checksum, body = rest
        if checksum != xxhash.xxh3_128_digest(body):
            raise ValueError("its index is damaged")
        index = dict(msgpack.unpackb(body)["entries"])
        for member in members:
            if not re.fullmatch(_MEMBER, member.orig_filename):
                raise ValueError(f"it has a member named {member.orig_filename!r}, which no bundle has")
        names = sorted(member.filename for member in members if not member.is_dir())
        if names != sorted([INDEX, *map(_member, index)]):
            raise ValueError("its index does not match its members")
        return index

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        # zipfile alone has a dozen ways to fail on damaged input.
        except Exception as error:
            cause = getattr(error, "strerror", None) or error
            raise BundleError(f"the bundle {self.place} cannot be used: {cause}") from error


def write_bundle(path: str | os.PathLike[str], entries: Iterable[Entry], signing_key: Secret | None = None) -> int:
    """Takes entries in the order of their ids, and returns how many. The file appears whole or not at all."""
    path = real_path(path)
    draft = os.path.join(os.path.dirname(path), f".kernelcache-{os.urandom(8).hex()}")
    try:
        check_destination(path)
        with open(draft, "xb") as file:
            count = _write_zip(file, entries, signing_key)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except OSError as error:
        raise BundleError(f"the bundle {path} cannot be written: {error.strerror}") from None
    finally:
        with suppress(OSError):
            os.unlink(draft)
    return count


def check_destination(path: str | os.PathLike[str]) -> None:
    """For use before long work whose result goes there."""
    path = real_path(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise BundleError(f"the bundle {path} cannot be written: it is not a plain file")
    if os.path.isfile(path) and not path.lower().endswith(".kcb") and not _is_empty_or_a_bundle(path):
        raise BundleError(f"{path} is not a bundle, so it is not overwritten; remove it, or choose another name")
    if not os.access(os.path.dirname(path), os.W_OK):
        raise BundleError(f"the bundle {path} cannot be written: its folder is missing or read-only")


def real_path(path: str | os.PathLike[str]) -> str:
    """The file that writing a bundle to `path` would replace."""
    return os.path.realpath(os.path.expanduser(path))


def _is_empty_or_a_bundle(path: str) -> bool:
    with suppress(BundleError):
        return not os.path.getsize(path) or Bundle(path) is not None
    return False


def _write_zip(file: IO[bytes], entries: Iterable[Entry], signing_key: Secret | None) -> int:
    index = {}
    with zipfile.ZipFile(file, "w") as archive:
        for entry in entries:
            index[entry.id] = record.encode_index(entry)
            _add(archive, _member(entry.id), record.sign(record.encode(entry), entry.id, signing_key))
        body = msgpack.packb({"entries": index})
        if len(body) > MAX_INDEX_BYTES - 100:
            raise BundleError(f"{len(index):,} entries need an index over the limit of {format_size(MAX_INDEX_BYTES)}")
        _add(archive, INDEX, msgpack.packb([MAGIC, VERSION, xxhash.xxh3_128_digest(body), body]))
    return len(index)


def _add(archive: "zipfile.ZipFile", name: str, data: bytes) -> None:
    """With a fixed date and mode, and no compression, whose output would depend on the zlib at hand."""
    member = zipfile.ZipInfo(name)
    member.external_attr = 0o100644 << 16
    archive.writestr(member, data)


def _member(entry_id: str) -> str:
    return f"entries/{entry_id}.kce"


class _Unshared(io.RawIOBase):
    """A file with a position of its own. A descriptor's is shared with every forked child."""

    _descriptor = -1

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self._position = 0
        if not os.path.isfile(path):
            raise ValueError("it is not a plain file")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, os.fstat(self._descriptor).st_size)[whence]
        if position < 0:
            raise OSError("it is too short")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self._descriptor, [buffer], self._position)
        self._position += count
        return count

    def close(self) -> None:
        if not self.closed and self._descriptor >= 0:
            os.close(self._descriptor)
        super().close()
