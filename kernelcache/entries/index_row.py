"""An index row: what a store or a bundle keeps beside each record, so that listing needs to open none."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgpack

from kernelcache.entries.entry import KERNEL, Entry, require, role_of, stated_role
from kernelcache.entries.envelope import MALFORMED
from kernelcache.entries.key import digest
from kernelcache.entries.versions import FORMAT_VERSION
from kernelcache.support.units import encodable
from kernelcache.support.unpacking import unpack

# Longer key parts and details stand in an index row as their digest, so that listing stays cheap.
MAX_INDEXED_PART = 16_384
# Of a record's header, and so of its row.
MAX_HEADER_ITEMS = 500_000
# A key part that only this origin's entries had in format version 1, which recorded no origin.
_TELLING_PARTS = {
    "triton key": "triton",
    "cuda.core key": "cuda.core",
    "loops": "jit",
    "installed headers cupy": "cupy",
    "name expressions": "cuda",
}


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
    origin: str = ""
    role: str = KERNEL
    details: Mapping[str, str] = {}
    # The bundle or the remote that holds it, if it is not in the store.
    bundle: str = ""
    remote: str = ""


def is_traced(row: IndexRow) -> bool:
    """Whether an entry is a kernel of `kc.jit`."""
    return "loops" in row.parts


def ops_of(row: IndexRow) -> list[str]:
    """Lists the ops of a traced kernel, but for its casts. It is empty for any other entry."""
    return ops_in(row.parts)


def ops_in(parts: Mapping[str, str]) -> list[str]:
    """Does what `ops_of` does, from an entry's key parts."""
    statements = parts.get("graph", "").split("\n") if "loops" in parts else []
    ops = (statement.partition(" = ")[2].partition("(")[0] for statement in statements if "(" in statement)
    return [op for op in ops if op != "cast"]


def indexed(parts: Mapping[str, str]) -> dict[str, str]:
    """Returns key parts or details as an index row holds them."""
    return {name: text if len(text) <= MAX_INDEXED_PART else digest(text.encode()) for name, text in parts.items()}


def origin_in_version_1(parts: Mapping[str, str]) -> str:
    """Tells from its key parts what made an entry of format version 1."""
    return next((origin for part, origin in _TELLING_PARTS.items() if part in parts), "")


def encode_index(entry: Entry) -> bytes:
    """Makes an entry's index row."""
    row: dict[str, object] = {
        "name": entry.name,
        "target": entry.target,
        "toolchain": entry.toolchain,
        "parts": indexed(entry.key.parts),
        "labels": dict(entry.labels),
        "created": entry.created,
        "compile_seconds": entry.compile_seconds,
        "origin": entry.origin,
        "role": stated_role(entry),
        "details": indexed(entry.details),
        "format": FORMAT_VERSION,
    }
    packed: bytes = msgpack.packb(row)
    return packed


def start_of_index(name: str, target: str | None = None) -> bytes:
    """Returns the first bytes of the index rows with a name, or a name and a target, after the map's marker."""
    texts = ["name", name] if target is None else ["name", name, "target", target]
    return b"".join(msgpack.packb(encodable(text)) for text in texts)


def decode_index(data: Any, entry_id: str, size: int, last_used: float) -> IndexRow:
    """Reads an index row. One that does not decode comes back blank, so that it can still be listed and removed."""
    try:
        row = unpack(data, MAX_HEADER_ITEMS)
        if "format" not in row:
            row |= {"origin": origin_in_version_1(row["parts"]), "role": KERNEL, "details": {}}
        texts = {name: require(name, row[name], str) for name in ("name", "target", "toolchain", "origin", "role")}
        texts["role"] = role_of(entry_id, texts["role"])
        maps = {name: row[name] for name in ("parts", "labels", "details")}
        for mapping in maps.values():
            for text in (*mapping, *mapping.values()):
                require("part", text, str)
        created, seconds = float(row["created"]), float(row["compile_seconds"])
        if 0 <= created < 1e11 and 0 <= seconds < 1e11:
            numbers: dict[str, Any] = {"created": created, "compile_seconds": seconds}
            return IndexRow(entry_id, **texts, **maps, **numbers, bytes=size, last_used=last_used)
    except MALFORMED:
        pass
    return IndexRow(entry_id, "", "", "", {}, {}, 0.0, 0.0, size, last_used)
