"""Bundle: entries in one immutable ZIP file, read in place."""

import copy
import io
import os
import re
import stat
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import IO, TYPE_CHECKING, Any

import msgpack
import xxhash

from kernelcache.entries.entry import size_of
from kernelcache.entries.envelope import sign
from kernelcache.entries.index_row import IndexRow, decode_index, encode_index
from kernelcache.entries.key import HALF_ID
from kernelcache.entries.record import MAX_RECORD_BYTES, Record, check_unpacked_size, decode
from kernelcache.entries.signing import Keys
from kernelcache.entries.versions import FORMAT_VERSION, VERSIONS
from kernelcache.errors import ArgumentError, BundleError, DamagedRecord, RefusedRecord, UnreadableRecord
from kernelcache.events.event import BUNDLE
from kernelcache.storage import bundle_table
from kernelcache.support import forks
from kernelcache.support.blob import CHUNK_BYTES, MAX_IN_MEMORY, Blob, NoRoom
from kernelcache.support.files import abandoned_drafts, draft_in, open_file
from kernelcache.support.imports import late
from kernelcache.support.limits import cause_of
from kernelcache.support.units import format_size
from kernelcache.support.unpacking import OverLimit, unpack

if TYPE_CHECKING:
    import zipfile
else:
    zipfile = late("zipfile", "encodings.cp437")


MAGIC = "kernelcache bundle"
INDEX = "index"
# Room for some 200,000 entries.
MAX_INDEX_BYTES = 256 << 20
# A member that another tool has compressed unpacks to at most this much, and this many times the bundle's size.
_UNPACKED_BYTES, _UNPACKED_RATIO = 8 << 20, 50
# Room for what a later release adds to an index.
_SPARE_ITEMS = 1000
_LOCAL_HEADER_BYTES = 30
# How many entries of a miss's name, in a large bundle, it is compared with.
_NAMESAKES = 1000
_MEMBER = r"index|table|entries/(?:[0-9a-f]{64}\.kce)?"


class Bundle:
    """A bundle file as a Tier. Opening one reads its index, or a large one's table, and no entry.

    It is safe from threads and across fork.
    """

    kind = BUNDLE

    def __init__(self, source: Any, signing_key: Keys | None = None) -> None:
        """`source` is a path, or a package's resource from importlib.resources."""
        self._signing_key = signing_key
        self._all_rows: list[IndexRow] = []
        is_path = isinstance(source, str | os.PathLike)
        if not is_path and not hasattr(source, "read_bytes"):
            raise ArgumentError(f"a bundle is named by one path or package resource, not {source!r:.80}")
        self.place = os.path.abspath(os.path.expanduser(source)) if is_path else str(source)
        try:
            if is_path and not stat.S_ISREG(os.stat(self.place).st_mode):
                raise ValueError("it is not a plain file")
            self._bytes = Blob.in_file(open_file(self.place, os.O_RDONLY)) if is_path else Blob(source.read_bytes())
            self._table = bundle_table.table_in(self._bytes)
            if self._table is None:
                self._zip = zipfile.ZipFile(io.BufferedReader(_BlobFile(self._bytes)))
                self._index = self._read_index()
        # zipfile alone has a dozen ways to fail on damaged input.
        except Exception as error:
            raise BundleError(f"the bundle {self.place} cannot be used: {cause_of(error)}") from error

    def checked_with(self, signing_key: Keys | None) -> "Bundle":
        """Returns the same open file, for a cache with a key of its own."""
        checked = copy.copy(self)
        checked._signing_key = signing_key
        return checked

    def get(self, entry_id: str, *, use: bool = False, insist: bool = False) -> Record | None:
        """Returns a checked record, or raises DamagedRecord."""
        if not (self._table.starting_with(entry_id) if self._table else entry_id in self._index):
            return None
        try:
            data = self._record_bytes(entry_id)
        except (NoRoom, MemoryError) as shortage:
            raise UnreadableRecord(cause_of(shortage)) from None
        # zipfile alone has a dozen ways to fail on damaged input.
        except Exception as error:
            raise DamagedRecord(f"it cannot be read ({cause_of(error)})") from None
        record = decode(data, entry_id, self._signing_key)
        if not self._table:
            # Another tool may have compressed the record once more.
            check_unpacked_size(size_of(record.entry), len(self._bytes))
        return record

    def records(self, entry_ids: Iterable[str] | None = None) -> Iterator[Record]:
        """Yields these records, or all. Raises BundleError at the first that is damaged."""
        for entry_id in self.ids() if entry_ids is None else entry_ids:
            try:
                if record := self.get(entry_id):
                    yield record
            except DamagedRecord as damage:
                verdict = "refused" if isinstance(damage, RefusedRecord) else "damaged"
                raise BundleError(f"entry {entry_id[:8]} in the bundle {self.place} is {verdict}: {damage}") from damage

    def ids(self, prefix: str = "") -> list[str]:
        """Lists the ids that start with `prefix`."""
        if self._table:
            return list(map(self._table.id_at, self._table.starting_with(prefix)))
        return [entry_id for entry_id in self._index if entry_id.startswith(prefix)]

    def rows(self, prefix: str = "") -> Iterator[IndexRow]:
        """Lists entries without opening any record."""
        if self._table:
            yield from self._rows_at(self._table, self._table.starting_with(prefix))
            return
        for entry_id in self.ids(prefix):
            yield self._row(entry_id, self._index[entry_id], self._zip.getinfo(_member(entry_id)).file_size)

    def dated_ids(self, prefix: str, *, insist: bool) -> list[tuple[float, str]]:
        """Lists the ids with a prefix, each after the time when it was compiled."""
        return [(row.created, row.id) for row in self.rows(prefix)]

    def rows_near(self, wanted: IndexRow, *, widely: bool = True) -> list[IndexRow]:
        """Lists every entry. Of a large bundle it lists some with the same name, and one of each target."""
        if not (table := self._table):
            if not self._all_rows:
                self._all_rows = list(self.rows())
            return self._all_rows
        namesakes = (islice(table.named(wanted.name, target), _NAMESAKES) for target in (wanted.target, None))
        positions = {*table.starting_with(wanted.id[:HALF_ID]), *table.samples[:_NAMESAKES]}.union(*namesakes)
        return list(self._rows_at(table, sorted(positions)))

    def _rows_at(self, table: bundle_table.Table, positions: Iterable[int]) -> Iterator[IndexRow]:
        # Rows do not overlap, so together they are shorter than the file. Past that, a table is wrong.
        left = len(self._bytes)
        for position in positions:
            row, size = table.row_at(position)
            yield self._row(table.id_at(position), row, size)
            if (left := left - table.row_length(position)) < 0:
                return

    def _row(self, entry_id: str, index_row: bytes, size: int) -> IndexRow:
        row = decode_index(index_row, entry_id, size, 0)
        # A bundle does not know when an entry was last used.
        return row._replace(last_used=row.created, bundle=self.place)

    def _record_bytes(self, entry_id: str) -> Blob:
        if self._table:
            return self._table.record_at(self._table.starting_with(entry_id)[0])
        member = self._zip.getinfo(_member(entry_id))
        if member.compress_type == zipfile.ZIP_STORED and member.file_size > MAX_IN_MEMORY:
            # It is read in place. A member's local header ends with the lengths of the two fields that follow it.
            fixed_end = member.header_offset + _LOCAL_HEADER_BYTES
            start = fixed_end + sum(struct.unpack("<HH", self._bytes.view(fixed_end - 4, fixed_end)))
            return self._bytes.part(start, start + member.file_size)
        with forks.no_fork(), self._zip.open(member) as file:
            return Blob.collect(iter(lambda: file.read(CHUNK_BYTES), b""), MAX_RECORD_BYTES)

    def _check_size(self, member: "zipfile.ZipInfo") -> None:
        limit = MAX_INDEX_BYTES if member.filename == INDEX else MAX_RECORD_BYTES
        name = f"its member {member.filename[:100]!r}"
        if max(member.file_size, member.compress_size) > limit:
            raise ValueError(f"{name} is over the limit of {format_size(limit)}")
        if member.file_size > (limit := _UNPACKED_BYTES + _UNPACKED_RATIO * len(self._bytes)):
            raise ValueError(f"{name} would unpack to over the limit of {format_size(limit)} for a bundle of its size")
        # zipfile cannot unpack the other methods a piece at a time.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name} is compressed with another method than deflate")

    def _read_index(self) -> dict[str, bytes]:
        members = self._zip.infolist()
        if INDEX not in self._zip.NameToInfo:
            raise ValueError("it is a ZIP file, but has no kernelcache index")
        for member in members:
            self._check_size(member)
        with self._zip.open(INDEX) as file:
            # A read of it all would unpack more than the member says that it has.
            packed = b"".join(iter(lambda: file.read(CHUNK_BYTES), b""))
        magic, version, *rest = _unpack_index(packed, _SPARE_ITEMS)
        if magic != MAGIC:
            raise ValueError("it is a ZIP file, but has no kernelcache index")
        if version not in VERSIONS:
            raise ValueError(
                f"it has format version {version!r:.20}, and this kernelcache reads up to {FORMAT_VERSION}; upgrade it"
            )
        checksum, body = rest
        if checksum != xxhash.xxh3_128_digest(body):
            raise ValueError("its index is damaged")
        index = dict(_unpack_index(body, 2 * len(members) + _SPARE_ITEMS)["entries"])
        for member in members:
            if not re.fullmatch(_MEMBER, member.orig_filename):
                raise ValueError(f"it has a member named {member.orig_filename[:100]!r}, which no bundle has")
        names = sorted(
            member.filename for member in members if not member.is_dir() and member.filename != bundle_table.MEMBER
        )
        if names != sorted([INDEX, *map(_member, index)]):
            raise ValueError("its index does not match its members")
        return index


def _unpack_index(data: bytes, max_items: int) -> Any:
    try:
        return unpack(data, max_items)
    except OverLimit as error:
        raise ValueError(f"its index is refused, as {error}") from None


def write_bundle(path: str | os.PathLike[str], records: Iterable[Record], signing_key: Keys | None = None) -> int:
    """Writes records, given in the order of their ids, and returns how many. The file appears whole or not at all."""
    path = real_path(path)
    try:
        check_destination(path)
        abandoned_drafts(os.path.dirname(path), delete=True)
        with draft_in(os.path.dirname(path)) as (file, draft):
            count = _write_zip(file, records, signing_key)
            file.flush()
            os.fsync(file.fileno())
            os.replace(draft, path)
    except OSError as error:
        raise BundleError(f"the bundle {path} cannot be written: {cause_of(error)}") from None
    return count


def check_destination(path: str | os.PathLike[str]) -> None:
    """Raises BundleError if a bundle cannot be written to `path`, so that long work need not come first."""
    path = real_path(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise BundleError(f"the bundle {path} cannot be written: it is not a plain file")
    if os.path.isfile(path) and not path.lower().endswith(".kcb") and not _is_empty_or_a_bundle(path):
        raise BundleError(f"{path} is not a bundle, so it is not overwritten; remove it, or choose another name")
    if not os.access(os.path.dirname(path), os.W_OK):
        raise BundleError(f"the bundle {path} cannot be written: its folder is missing or read-only")


def real_path(path: str | os.PathLike[str]) -> str:
    """Returns the file that writing a bundle to `path` would replace."""
    return os.path.realpath(os.path.expanduser(path))


def _is_empty_or_a_bundle(path: str) -> bool:
    with suppress(BundleError):
        return not os.path.getsize(path) or Bundle(path) is not None
    return False


def _write_zip(file: IO[bytes], records: Iterable[Record], signing_key: Keys | None) -> int:
    index: dict[str, bytes] = {}
    spans: dict[str, tuple[int, int]] = {}
    table, table_offset = b"", 0
    with zipfile.ZipFile(file, "w") as archive:
        for entry, data in records:
            index[entry.id], signed = encode_index(entry), sign(data, entry.id, signing_key)
            spans[entry.id] = _add(archive, file, _member(entry.id), signed), len(signed)
        body = msgpack.packb({"entries": index})
        if len(body) > MAX_INDEX_BYTES - 100:
            raise BundleError(f"{len(index):,} entries need an index over the limit of {format_size(MAX_INDEX_BYTES)}")
        packed = msgpack.packb([MAGIC, FORMAT_VERSION, xxhash.xxh3_128_digest(body), body])
        index_offset = _add(archive, file, INDEX, Blob(packed))
        if len(index) >= bundle_table.MIN_ENTRIES:
            placed, at = [], 0
            for entry_id, row in index.items():
                at = packed.index(row, at)
                offset, size = spans[entry_id]
                placed.append(bundle_table.Placed(decode_index(row, entry_id, size, 0), offset, index_offset + at, row))
            table = bundle_table.pack(sorted(placed, key=lambda each: each.row.id))
            table_offset = _add(archive, file, bundle_table.MEMBER, Blob(table))
            # This only keeps room, as the comment holds the length of all that comes before it.
            archive.comment = bundle_table.comment_for(table, 0, 0)
    if table:
        end = file.seek(-len(archive.comment), os.SEEK_END)
        file.write(bundle_table.comment_for(table, table_offset, end))
    return len(index)


def _add(archive: "zipfile.ZipFile", file: IO[bytes], name: str, data: Blob) -> int:
    """Adds a member to the archive in `file`, and returns the offset of its bytes.

    It has a fixed date and mode, and no compression, whose output would depend on the zlib at hand.
    """
    member = zipfile.ZipInfo(name)
    member.external_attr = 0o100644 << 16
    # This tells zipfile whether the member needs 64-bit sizes.
    member.file_size = len(data)
    with archive.open(member, "w") as written:
        offset = file.tell()
        data.write_to(written)
    return offset


def _member(entry_id: str) -> str:
    return f"entries/{entry_id}.kce"


class _BlobFile(io.RawIOBase):
    """Lets zipfile read a Blob. Unlike a descriptor's, its position is not shared with forked children."""

    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self._position = 0
        # zipfile reads the directory in one piece, and takes ten times that to list it. A bundle's is the smaller part.
        self._longest_read = min(max(len(blob) // 2, 2 * CHUNK_BYTES), MAX_INDEX_BYTES)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: len(self._blob)}
        position = offset + origins[whence]
        if position < 0:
            raise OSError("it is too short")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if len(buffer) > self._longest_read:
            raise ValueError(f"its ZIP directory is over the limit of {format_size(self._longest_read)}")
        data = self._blob.view(self._position, self._position + len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
