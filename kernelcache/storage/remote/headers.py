"""Reads what a record says of its entry in a few short reads, and leaves its files where they are."""

from collections.abc import Callable
from typing import Any

import msgpack

from kernelcache.entries.entry import Entry
from kernelcache.entries.envelope import MAGIC, MALFORMED, open_envelope
from kernelcache.entries.index_row import MAX_HEADER_ITEMS, origin_in_version_1
from kernelcache.entries.key import Key
from kernelcache.entries.record import MAX_HEADER_BYTES, malformed, read_header
from kernelcache.entries.versions import VERSIONS
from kernelcache.errors import DamagedRecord
from kernelcache.support.blob import Blob
from kernelcache.support.unpacking import OverLimit, unpack

# Most headers fit, so that one read describes an entry.
_FIRST_READ_BYTES = 4096
_MAX_BYTES = MAX_HEADER_BYTES[2]
# With room for what a later release adds to a header.
_MAX_FIELDS = 100
_DESCRIBING = ("name", "built_for", "created", "compile_seconds", "labels", "origin", "role", "details")
# MessagePack's three markers of a bin, and the width of the length that follows each.
_BIN_LENGTH_BYTES = {0xC4: 1, 0xC5: 2, 0xC6: 4}


def read_description(read: Callable[[int, int], bytes], entry_id: str) -> Entry:
    """Returns an entry with no files, from `read(start, stop)` of its record, or raises DamagedRecord.

    A signature covers the files too, so none is checked. The result is for showing and choosing, never for running.
    """
    try:
        version, fields = _read_fields(_Cursor(read))
        key = fields["key"]
        meta = {name: value for name, value in fields["meta"].items() if name in _DESCRIBING}
        if version == 1:
            meta["origin"] = origin_in_version_1(key["parts"])
        entry = Entry(Key(key["parts"], key["target"], key["toolchain"], sibling=key.get("sibling", "")), b"", **meta)
    except MALFORMED as error:
        raise malformed(error) from None
    if entry.id != entry_id:
        raise DamagedRecord("it is filed under another key")
    return entry


def read_length(read: Callable[[int, int], bytes]) -> int:
    """Returns how long a record says that it is, from `read(start, stop)` of it, or raises DamagedRecord."""
    try:
        cursor = _Cursor(read)
        version, header_bytes = _read_envelope(cursor)
        if header_bytes > MAX_HEADER_BYTES[version]:
            raise ValueError("its header is over the limit")
        length = cursor.position + header_bytes
        if version > 1:
            head = Blob(read(0, length))
            length += sum(stored for _, _, stored in read_header(head, open_envelope(head))["files"])
        if type(length) is not int:
            raise ValueError("its list of files is wrong")
    except MALFORMED as error:
        raise malformed(error) from None
    return length


def _read_envelope(cursor: "_Cursor") -> tuple[int, int]:
    """Steps to a record's header, and returns the format version and the header's length."""
    cursor.step(msgpack.Unpacker.read_array_header)
    magic, version, _checksum, _signature = (cursor.take() for _ in range(4))
    if magic != MAGIC or version not in VERSIONS:
        raise ValueError("it is no record of a known format version")
    return version, cursor.bin_length()


def _read_fields(cursor: "_Cursor") -> tuple[int, dict[str, Any]]:
    """Returns a record's format version, and its header's fields as far as `key` and `meta`."""
    version, header_bytes = _read_envelope(cursor)
    if version > 1:
        cursor.expect(header_bytes)
    fields: dict[str, Any] = {}
    for _ in range(cursor.map_length(_MAX_FIELDS)):
        name = cursor.take()
        if version == 1 and name == "files":
            # They lie in the middle of the header.
            for _ in range(cursor.map_length(MAX_HEADER_ITEMS // 2)):
                cursor.take()
                cursor.skip(cursor.bin_length())
        elif name in ("key", "meta"):
            fields[name] = cursor.take()
        else:
            cursor.step(msgpack.Unpacker.skip)
        if "key" in fields and "meta" in fields:
            break
    return version, fields


class _Cursor:
    """A place in a record, with the bytes that have been read from there on."""

    def __init__(self, read: Callable[[int, int], bytes]) -> None:
        self._read = read
        self.position = 0
        self._ahead = memoryview(b"")

    def take(self) -> Any:
        """Unpacks the next item."""
        return unpack(self.step(msgpack.Unpacker.skip)[1], MAX_HEADER_ITEMS)

    def map_length(self, most: int) -> int:
        """Steps to the first key of a map, and returns how many it has."""
        count: int = self.step(msgpack.Unpacker.read_map_header)[0]
        if count > most:
            raise OverLimit(f"a map in it is over the limit of {most:,} keys")
        return count

    def step(self, method: Callable[[Any], Any]) -> tuple[Any, memoryview]:
        """Calls a method of an Unpacker, and reads as much as that takes. Returns its result, and the bytes it used."""
        window = 256
        while True:
            unpacker = msgpack.Unpacker(max_buffer_size=window, read_size=window)
            unpacker.feed(self._ahead[:window])
            try:
                result = method(unpacker)
            except msgpack.OutOfData:
                if window < len(self._ahead):
                    window *= 4
                else:
                    self._read_on(max(len(self._ahead), _FIRST_READ_BYTES))
            except msgpack.StackError:
                raise OverLimit("it is nested too deeply") from None
            else:
                used = self._ahead[: unpacker.tell()]
                self.skip(len(used))
                return result, used

    def bin_length(self) -> int:
        """Steps to the first byte of a bin, and returns its length."""
        while not self._ahead or len(self._ahead) <= _BIN_LENGTH_BYTES[self._ahead[0]]:
            self._read_on(_FIRST_READ_BYTES)
        end = 1 + _BIN_LENGTH_BYTES[self._ahead[0]]
        length = int.from_bytes(self._ahead[1:end])
        self.skip(end)
        return length

    def expect(self, count: int) -> None:
        """Fetches the next `count` bytes in one read."""
        if count > len(self._ahead):
            self._read_on(count - len(self._ahead))

    def skip(self, count: int) -> None:
        """Steps over bytes without reading them."""
        self.position += count
        self._ahead = self._ahead[count:]

    def _read_on(self, count: int) -> None:
        if len(self._ahead) + count > _MAX_BYTES:
            raise ValueError("its header is over the limit")
        start = self.position + len(self._ahead)
        if not (more := self._read(start, start + count)):
            raise ValueError("it ends too early")
        self._ahead = memoryview(b"".join((self._ahead, more)))
