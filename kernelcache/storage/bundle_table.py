"""The table of a large bundle: its entries in columns of fixed width, so that opening it unpacks nothing.

The ZIP file's comment says where the table is. Any other tool that rewrites the file moves it, and the bundle is then
read by its index, as a small one is. cache_schema.md specifies both.
"""

import bisect
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgpack
import xxhash

from kernelcache.entries.envelope import MALFORMED
from kernelcache.entries.index_row import IndexRow, start_of_index
from kernelcache.support.blob import Blob
from kernelcache.support.unpacking import unpack

MEMBER = "table"
# A bundle with fewer entries opens quickly without one.
MIN_ENTRIES = 1000
_MAGIC = b"kernelcache table 1 "
# The table's offset and length, the length of the file before its comment, and the table's checksum: all as hex.
_COMMENT_BYTES = len(_MAGIC) + 3 * 16 + 32
_ID_BYTES = 32
_HASH_BYTES = 8
# The offset and length of a record, and the offset, length and checksum of its index row.
_PLACES = struct.Struct("<QQQII")
_WIDTHS = (_ID_BYTES, _HASH_BYTES, _HASH_BYTES, _PLACES.size)
_MAX_BYTES = 64 << 20
# Of its header, besides the samples.
_SPARE_ITEMS = 1000


class Placed(NamedTuple):
    """An entry's row, and where its record and the bytes of that row lie in the file."""

    row: IndexRow
    record_offset: int
    row_offset: int
    row_bytes: bytes


class Table:
    """A bundle's table, in memory. Its methods take and give positions in the order of the ids."""

    def __init__(self, bundle: Blob, data: bytes) -> None:
        """Raises one of MALFORMED if `data` is no table."""
        self._bundle = bundle
        start = 4 + int.from_bytes(data[:4], "little")
        header = unpack(data[4:start], (len(data) - start) // sum(_WIDTHS) + _SPARE_ITEMS)
        self.count: int = header["entries"]
        # The position of one entry of each target.
        self.samples: list[int] = header["samples"]
        if type(self.count) is not int or not 0 <= self.count * sum(_WIDTHS) <= len(data) - start:
            raise ValueError("its length is wrong")
        if type(self.samples) is not list or not all(type(at) is int and 0 <= at < self.count for at in self.samples):
            raise ValueError("a sample is no entry")
        columns = []
        for width in _WIDTHS:
            columns.append(memoryview(data)[start : (start := start + width * self.count)])
        self._ids, self._places = columns[0], columns[3]
        self._names, self._names_and_targets = bytes(columns[1]), bytes(columns[2])

    def id_at(self, position: int) -> str:
        """Returns an entry's id."""
        return self._ids[position * _ID_BYTES : (position + 1) * _ID_BYTES].hex()

    def starting_with(self, prefix: str) -> range:
        """Finds the ids that start with `prefix`."""
        first, last = (bisect.bisect_left(range(self.count), each, key=self.id_at) for each in (prefix, prefix + "g"))
        return range(first, last)

    def named(self, name: str, target: str | None = None) -> Iterator[int]:
        """Finds the entries with a name, or with a name and a target."""
        column, at = self._names if target is None else self._names_and_targets, -1
        wanted = _hash_of(name, target)
        while (at := column.find(wanted, at + 1)) >= 0:
            if at % _HASH_BYTES == 0:
                yield at // _HASH_BYTES

    def record_at(self, position: int) -> Blob:
        """Returns an entry's record, unchecked."""
        offset, length, *_ = _PLACES.unpack_from(self._places, position * _PLACES.size)
        return self._bundle.part(offset, offset + length)

    def row_at(self, position: int) -> tuple[bytes, int]:
        """Returns an entry's index row, which is empty if it is damaged, and the length of its record."""
        _, size, offset, length, checksum = _PLACES.unpack_from(self._places, position * _PLACES.size)
        row = bytes(self._bundle.view(offset, offset + length))
        return row if xxhash.xxh32_intdigest(row) == checksum else b"", size

    def row_length(self, position: int) -> int:
        """Returns the length that is stated for an entry's index row."""
        length: int = _PLACES.unpack_from(self._places, position * _PLACES.size)[3]
        return length


def table_in(bundle: Blob) -> Table | None:
    """Returns a bundle's table, or None if it has none that is sound and where its comment says."""
    end = max(len(bundle) - _COMMENT_BYTES, 0)
    magic, found, fields = bytes(bundle.view(end)).partition(_MAGIC)
    if magic or not found:
        return None
    try:
        offset, length, stated_end = (int(fields[at : at + 16], 16) for at in (0, 16, 32))
    except ValueError:
        return None
    if stated_end != end or not 0 <= offset <= offset + length <= min(end, offset + _MAX_BYTES):
        return None
    data = bytes(bundle.view(offset, offset + length))
    try:
        return Table(bundle, data) if xxhash.xxh3_128_hexdigest(data).encode() == fields[48:] else None
    except MALFORMED:
        return None


def pack(entries: Sequence[Placed]) -> bytes:
    """Makes the table of entries that are in the order of their ids."""
    rows = [each.row for each in entries]
    samples = list({row.target: at for at, row in enumerate(rows)}.values())
    header = msgpack.packb({"entries": len(rows), "samples": samples})
    places = (
        _PLACES.pack(record_offset, row.bytes, row_offset, len(data), xxhash.xxh32_intdigest(data))
        for row, record_offset, row_offset, data in entries
    )
    return b"".join(
        [
            len(header).to_bytes(4, "little"),
            header,
            *(bytes.fromhex(row.id) for row in rows),
            *(_hash_of(row.name, None) for row in rows),
            *(_hash_of(row.name, row.target) for row in rows),
            *places,
        ]
    )


def comment_for(table: bytes, offset: int, end: int) -> bytes:
    """Makes the comment of a ZIP file that has a table at `offset`, and `end` bytes before the comment."""
    return _MAGIC + f"{offset:016x}{len(table):016x}{end:016x}{xxhash.xxh3_128_hexdigest(table)}".encode()


def _hash_of(name: str, target: str | None) -> bytes:
    return xxhash.xxh3_64_digest(start_of_index(name, target))
