"""The bytes of an entry and of its index row, as cache_schema.md specifies them."""

from collections.abc import Mapping
from typing import NamedTuple

import msgpack
import xxhash

from kernelcache.cache.entry import BINARY, Entry, Recipe, require
from kernelcache.cache.key import Key, digest
from kernelcache.errors import ArgumentError

FORMAT_VERSION = 1
MAGIC = "kernelcache"
# Far above any real kernel; it bounds the memory that one damaged or foreign file can claim.
MAX_RECORD_BYTES = 1 << 30
# Longer key parts stand in an index row as their digest, so that listing stays cheap.
MAX_INDEXED_PART = 16_384

# What msgpack, or picking its result apart, raises for bytes of another shape.
_MALFORMED = (ValueError, TypeError, KeyError, AttributeError, msgpack.UnpackException)


class DamagedRecord(Exception):
    """Stored bytes are not what was written. The message says how."""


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


def encode(entry: Entry) -> bytes:
    contents = {
        "key": {"parts": dict(entry.key.parts), "target": entry.target, "toolchain": entry.toolchain},
        "files": {BINARY: entry.binary, **entry.files},
        "recipe": entry.recipe and entry.recipe._asdict(),
        "meta": {
            "name": entry.name,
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


def decode(record: bytes, entry_id: str) -> Entry:
    """Returns the entry with that id exactly as it was encoded, or raises DamagedRecord."""
    try:
        magic, version, checksum, _signature, body = msgpack.unpackb(record)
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
            **{name: meta[name] for name in ("name", "created", "compile_seconds", "labels", "lowered_names")},
        )
    except _MALFORMED as error:
        raise DamagedRecord(f"it is cut short or malformed ({error})") from None
    if entry.id != entry_id:
        raise DamagedRecord("it is filed under another key")
    return entry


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
