"""The bytes of an entry and of its index row, as cache_schema.md specifies them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import msgpack
import xxhash

from kernelcache.entries.entry import BINARY, Entry, Recipe, require
from kernelcache.entries.key import Key, digest
from kernelcache.errors import ArgumentError
from kernelcache.support.imports import late
from kernelcache.support.units import Secret

if TYPE_CHECKING:
    import hmac
else:
    hmac = late("hmac")

FORMAT_VERSION = 1
MAGIC = "kernelcache"
# Far above any real kernel; it bounds the memory that one damaged or foreign file can claim.
MAX_RECORD_BYTES = 1 << 30
# Longer key parts stand in an index row as their digest, so that listing stays cheap.
MAX_INDEXED_PART = 16_384

# Keeps a signature from meaning anything to another user of the same key.
_SIGNED_AS = b"kernelcache record 1\0"
# Room for all of the envelope that comes before the body.
_MAX_HEAD_BYTES = 4096
# MessagePack's three markers of a bin, and the width of the length that follows each.
_BIN_LENGTH_BYTES = {b"\xc4": 1, b"\xc5": 2, b"\xc6": 4}

# What msgpack, or picking its result apart, raises for bytes of another shape.
_MALFORMED = (ValueError, TypeError, KeyError, AttributeError, msgpack.UnpackException)
_META = ("name", "built_for", "created", "compile_seconds", "labels", "lowered_names")


class DamagedRecord(Exception):
    """Stored bytes are not what was written. The message says how."""


class RefusedRecord(DamagedRecord):
    """A signing key is set, and a record from outside the machine was not signed with it."""


class IndexRow(NamedTuple):
    """What is known of a stored entry without reading its record."""

    id: str
    name: str
    target: str
    toolchain: str
    parts: Mapping[str, str]
    labels: Mapping[str, str]
    created: float
    compile_seconds: float
    bytes: int
    last_used: float
    # The bundle or the remote that holds it, if it is not in the store.
    bundle: str = ""
    remote: str = ""


def encode(entry: Entry) -> bytes:
    contents = {
        "key": {"parts": dict(entry.key.parts), "target": entry.key.target, "toolchain": entry.toolchain},
        "files": {BINARY: entry.binary, **entry.files},
        "recipe": entry.recipe and entry.recipe._asdict(),
        "meta": {
            "name": entry.name,
            "built_for": entry.built_for,
            "created": entry.created,
            "compile_seconds": entry.compile_seconds,
            "labels": dict(entry.labels),
            "lowered_names": dict(entry.lowered_names),
        },
        "log": entry.log,
    }
    try:
        body = msgpack.packb(contents)
    except (TypeError, ValueError, OverflowError) as error:
        raise ArgumentError(f"the entry {entry.name!r} holds what a record cannot: {error}") from None
    record: bytes = msgpack.packb([MAGIC, FORMAT_VERSION, xxhash.xxh3_128_digest(body), None, body])
    return record


def sign(record: bytes, entry_id: str, signing_key: Secret | None) -> bytes:
    """Takes a sound record. Without a key it stays as it is."""
    if signing_key is None:
        return record
    magic, version, checksum, _, body = _open_envelope(record)
    signed: bytes = msgpack.packb([magic, version, checksum, _signature(entry_id, body, signing_key), body])
    return signed


def decode(record: bytes, entry_id: str, signing_key: Secret | None = None) -> Entry:
    """Returns the entry with that id exactly as it was encoded, or raises DamagedRecord."""
    try:
        magic, version, checksum, signature, body = _open_envelope(record)
        if signing_key is not None:
            _check_signature(signature, _signature(entry_id, body, signing_key))
        if magic != MAGIC or version != FORMAT_VERSION:
            raise DamagedRecord(f"it is not a kernelcache record of format version {FORMAT_VERSION}")
        if checksum != xxhash.xxh3_128_digest(body):
            raise DamagedRecord("its checksum does not match")
        contents = msgpack.unpackb(body)
        key, files, recipe, meta = (contents[name] for name in ("key", "files", "recipe", "meta"))
        entry = Entry(
            Key(key["parts"], key["target"], key["toolchain"]),
            files.pop(BINARY),
            files=files,
            recipe=recipe and Recipe(recipe["kind"], recipe["version"], recipe["data"]),
            log=contents["log"],
            **{name: meta[name] for name in _META},
        )
    except _MALFORMED as error:
        raise DamagedRecord(f"it is cut short or malformed ({error})") from None
    if entry.id != entry_id:
        raise DamagedRecord("it is filed under another key")
    return entry


def _signature(entry_id: str, body: memoryview, signing_key: Secret) -> bytes:
    signer = hmac.new(signing_key.value, _SIGNED_AS + entry_id.encode(), "sha256")
    signer.update(body)
    return signer.digest()


def _check_signature(found: object, expected: bytes) -> None:
    if not isinstance(found, bytes):
        raise RefusedRecord("it is not signed, and KERNELCACHE_SIGNING_KEY is set")
    if not hmac.compare_digest(found, expected):
        raise RefusedRecord("it was altered, or signed with another KERNELCACHE_SIGNING_KEY")


def _open_envelope(record: bytes) -> tuple[object, object, object, object, memoryview]:
    """Gives the body as a view: copying megabytes would take longer than all the rest of a hit."""
    head = msgpack.Unpacker(max_buffer_size=_MAX_HEAD_BYTES)
    head.feed(record[:_MAX_HEAD_BYTES])
    items = head.read_array_header()
    magic, version, checksum, signature = (head.unpack() for _ in range(4))
    start = head.tell() + 1 + _BIN_LENGTH_BYTES[record[head.tell() : head.tell() + 1]]
    if items != 5 or int.from_bytes(record[head.tell() + 1 : start]) != len(record) - start:
        raise ValueError("its length is wrong")
    return magic, version, checksum, signature, memoryview(record)[start:]


def indexed_parts(key: Key) -> dict[str, str]:
    return {name: text if len(text) <= MAX_INDEXED_PART else digest(text.encode()) for name, text in key.parts.items()}


def encode_index(entry: Entry) -> bytes:
    row: bytes = msgpack.packb(
        {
            "name": entry.name,
            "target": entry.target,
            "toolchain": entry.toolchain,
            "parts": indexed_parts(entry.key),
            "labels": dict(entry.labels),
            "created": entry.created,
            "compile_seconds": entry.compile_seconds,
        }
    )
    return row


def decode_index(data: object, entry_id: str, size: int, last_used: float) -> IndexRow:
    """A row that does not decode comes back blank, so that it can still be listed and removed."""
    try:
        row = msgpack.unpackb(data)
        name, target, toolchain = (require(field, row[field], str) for field in ("name", "target", "toolchain"))
        parts, labels = row["parts"], row["labels"]
        for text in (*parts, *parts.values(), *labels.values()):
            require("part", text, str)
        created, seconds = float(row["created"]), float(row["compile_seconds"])
        if 0 <= created < 1e11 and 0 <= seconds < 1e11:
            return IndexRow(entry_id, name, target, toolchain, parts, labels, created, seconds, size, last_used)
    except _MALFORMED:
        pass
    return IndexRow(entry_id, "", "", "", {}, {}, 0.0, 0.0, size, last_used)
