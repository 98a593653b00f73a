"""The envelope at the start of a record of any format version: its version, checksum and signature."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import msgpack
import xxhash

from kernelcache.entries.signing import Keys, only_trusts
from kernelcache.entries.versions import FORMAT_VERSION, MAX_HEADER_BYTES, VERSIONS
from kernelcache.errors import DamagedRecord, RefusedRecord
from kernelcache.support.blob import MAX_IN_MEMORY, Blob

MAGIC = "kernelcache"
# What msgpack, or picking its result apart, raises for bytes of another shape.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError, msgpack.UnpackException)

# Room for all that comes before the header.
MAX_ENVELOPE_BYTES = 4096
# MessagePack's marker of an array of five.
_FIVE_ITEMS = b"\x95"
# MessagePack's three markers of a bin, and the width of the length that follows each.
_BIN_LENGTH_BYTES = {b"\xc4": 1, b"\xc5": 2, b"\xc6": 4}
_FOUR_ITEMS, _NIL = b"\x94", b"\xc0"
# The length of an unsigned envelope, up to its header.
_UNSIGNED_BYTES = len(msgpack.packb((MAGIC, FORMAT_VERSION, bytes(16), None)))


class Envelope(NamedTuple):
    """The first fields of a record, and where its header lies. In version 1 the header holds the files too."""

    version: int
    checksum: bytes
    signature: object
    # The offsets of the header's marker, of its first byte, and of the byte after its last.
    marker: int
    start: int
    end: int


def enclose(header: Blob) -> Blob:
    """Puts a header in an unsigned envelope."""
    fields = (MAGIC, FORMAT_VERSION, checksum_of(header), None)
    marker, width = next(each for each in _BIN_LENGTH_BYTES.items() if len(header) < 256 ** each[1])
    return Blob(_FIVE_ITEMS + b"".join(map(msgpack.packb, fields)) + marker + len(header).to_bytes(width)) + header


def checksum_of(data: Blob, start: int = 0) -> bytes:
    """Hashes the bytes from `start` on."""
    if len(data) <= MAX_IN_MEMORY:
        return xxhash.xxh3_128_digest(data.view(start))
    checksum = xxhash.xxh3_128()
    for chunk in data.part(start).chunks():
        checksum.update(chunk)
    return checksum.digest()


def open_envelope(data: Blob) -> Envelope:
    """Reads the envelope from a record or its first bytes, or raises one of MALFORMED or DamagedRecord."""
    head = data.view(0, MAX_ENVELOPE_BYTES)
    # Making an Unpacker would take a tenth of a hit's time, so an unsigned envelope is read at its known length.
    if head[_UNSIGNED_BYTES - 1 : _UNSIGNED_BYTES] == _NIL:
        (magic, version, checksum, signature), marker = (
            msgpack.unpackb(_FOUR_ITEMS + head[1:_UNSIGNED_BYTES]),
            _UNSIGNED_BYTES,
        )
    else:
        fields = msgpack.Unpacker(max_buffer_size=MAX_ENVELOPE_BYTES)
        fields.feed(head[1:])
        magic, version, checksum, signature = fields.unpack(), fields.unpack(), fields.unpack(), fields.unpack()
        marker = 1 + fields.tell()
    if head[:1] != _FIVE_ITEMS or magic != MAGIC or type(version) is not int or version not in VERSIONS:
        raise DamagedRecord(f"it is not a kernelcache record of a format version up to {FORMAT_VERSION}")
    start = marker + 1 + _BIN_LENGTH_BYTES[bytes(head[marker : marker + 1])]
    end = start + int.from_bytes(head[marker + 1 : start])
    if end - start > MAX_HEADER_BYTES[version]:
        raise DamagedRecord(f"its header is over the limit of {MAX_HEADER_BYTES[version] >> 20} MiB")
    return Envelope(version, checksum, signature, marker, start, end)


def signature_in(read: Callable[[int, int], bytes]) -> object:
    """Returns a record's signature, or None. It reads only the first bytes, with `read(start, stop)`."""
    head = Blob(read(0, MAX_ENVELOPE_BYTES))
    with suppress(DamagedRecord, *MALFORMED):
        return open_envelope(head).signature
    return None


def sign(data: Blob, entry_id: str, keys: Keys | None) -> Blob:
    """Signs a sound record. Without a key that signs, it stays as it is."""
    if keys is None or only_trusts(keys):
        return data
    envelope = open_envelope(data)
    signature = keys.sign(_context(envelope, entry_id), data.part(envelope.start), envelope.signature)
    fields = (MAGIC, envelope.version, envelope.checksum, signature)
    return Blob(_FIVE_ITEMS + b"".join(map(msgpack.packb, fields))) + data.part(envelope.marker)


def check_signature(data: Blob, envelope: Envelope, entry_id: str, keys: Keys) -> None:
    """Raises RefusedRecord unless the record was signed for this id, with a key that is trusted."""
    keys.check(_context(envelope, entry_id), data.part(envelope.start), envelope.signature)


def is_trusted(data: Blob, entry_id: str, keys: Keys) -> bool:
    """Whether a sound record was signed for this id, with a key that is trusted."""
    try:
        check_signature(data, open_envelope(data), entry_id, keys)
    except RefusedRecord:
        return False
    return True


def check_can_share(data: Blob, entry_id: str, keys: Keys | None) -> None:
    """Raises RefusedRecord if a machine that only trusts would send a record that it would itself refuse."""
    if keys is not None and only_trusts(keys) and not is_trusted(data, entry_id, keys):
        raise RefusedRecord("no trusted key has signed it, and signing needs KERNELCACHE_PRIVATE_KEY")


def _context(envelope: Envelope, entry_id: str) -> bytes:
    # The first words keep a signature from meaning anything to another user of the same key.
    return f"kernelcache record {envelope.version}\0{entry_id}".encode()
