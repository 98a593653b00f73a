"""A record: the bytes of an entry, as cache_schema.md specifies them. Both format versions are read."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import msgpack
import xxhash

from kernelcache.entries.entry import Content, Entry, Recipe, as_stream, contents_of, entry_of, size_of, stated_role
from kernelcache.entries.envelope import MALFORMED, Envelope, check_signature, checksum_of, enclose, open_envelope
from kernelcache.entries.index_row import MAX_HEADER_ITEMS, origin_in_version_1
from kernelcache.entries.key import Key
from kernelcache.entries.signing import Keys
from kernelcache.entries.versions import FORMAT_VERSION, MAX_HEADER_BYTES
from kernelcache.errors import ArgumentError, DamagedRecord, UnreadableRecord
from kernelcache.support.blob import MAX_IN_MEMORY, Blob, Scratch, Spool, TooLarge
from kernelcache.support.imports import late
from kernelcache.support.limits import cause_of
from kernelcache.support.units import format_size
from kernelcache.support.unpacking import OverLimit, check_shape, unpack

if TYPE_CHECKING:
    from kernelcache.entries import compression
else:
    compression = late("kernelcache.entries.compression")

# Of all of an entry's files together, unpacked.
MAX_ENTRY_BYTES = 8 << 30
ENTRY_LIMIT = "8 GiB"
# A record unpacks to at most this much, and this many times its own size.
_UNPACKED_BYTES, _UNPACKED_RATIO = 256 << 20, 50
# With room for the header, and for files that compression makes a little longer.
MAX_RECORD_BYTES = 9 << 30
# An entry up to this size is not compressed, so that a warm start of small kernels need not import zstd.
MAX_PLAIN_BYTES = 128 << 10

_ZSTD = "zstd"
_META_IN_VERSION_1 = ("name", "built_for", "created", "compile_seconds", "labels", "lowered_names")
_META = (*_META_IN_VERSION_1, "origin", "role", "details")


class Record(NamedTuple):
    """An entry together with its bytes, which go from tier to tier as they are."""

    entry: Entry
    data: Blob


# Returns the record that it is given, or raises DamagedRecord if that is not to be used.
Check = Callable[[Record], Record]


def encode(entry: Entry, scratch: Scratch = None) -> Record:
    """Makes an entry's record. A long one is kept in a nameless file, where `scratch` says.

    Raises TooLarge before any work if the entry is past MAX_ENTRY_BYTES, and OSError if `decode` would refuse it.
    """
    if (size := size_of(entry)) > MAX_ENTRY_BYTES:
        raise TooLarge(MAX_ENTRY_BYTES)
    is_packed = size > MAX_PLAIN_BYTES
    files, checksum, listed = Spool(MAX_RECORD_BYTES, scratch), xxhash.xxh3_128(), []
    for name, content in contents_of(entry).items():
        stream, stored = as_stream(content), 0
        least = len(stream) // _UNPACKED_RATIO if size > _UNPACKED_BYTES else 0
        for chunk in compression.compress(stream, least) if is_packed else stream.chunks():
            files.write(chunk)
            checksum.update(chunk)
            stored += len(chunk)
        listed.append([name, len(stream), stored])
    described = {"files": listed, "compression": _ZSTD if is_packed else None, "checksum": checksum.digest()}
    try:
        header = msgpack.packb(_header_fields(entry) | described)
    except (TypeError, ValueError, OverflowError) as error:
        raise ArgumentError(f"the entry {entry.name!r} holds what a record cannot: {error}") from None
    if len(header) > MAX_HEADER_BYTES[FORMAT_VERSION]:
        raise TooLarge(MAX_HEADER_BYTES[FORMAT_VERSION])
    try:
        check_shape(header, MAX_HEADER_ITEMS)
    except OverLimit as error:
        raise OSError(f"its header cannot be stored, as {error}") from None
    return Record(entry, enclose(Blob(header)) + files.finish())


def decode(data: Blob, entry_id: str, keys: Keys | None = None) -> Record:
    """Checks all of a record, and returns its entry exactly as it was encoded. Otherwise raises DamagedRecord."""
    try:
        envelope = open_envelope(data := data.loaded())
        if keys is not None:
            check_signature(data, envelope, entry_id, keys)
        header = read_header(data, envelope)
        if envelope.version == 1 and envelope.end != len(data):
            raise ValueError("its length is wrong")
        contents = header["files"] if envelope.version == 1 else _contents(header, data, envelope.end)
        return Record(entry_in(header, envelope.version, contents, entry_id), data)
    except MALFORMED as error:
        raise malformed(error) from None
    except (OSError, MemoryError) as error:
        raise UnreadableRecord(f"it cannot be read ({cause_of(error)})") from None


def entry_in(header: Mapping[str, Any], version: int, contents: Mapping[str, Content], entry_id: str) -> Entry:
    """Makes the entry that a header describes. Raises one of MALFORMED, or DamagedRecord if it has another id."""
    key, recipe = header["key"], header["recipe"]
    meta = {name: header["meta"][name] for name in (_META_IN_VERSION_1 if version == 1 else _META)}
    if version == 1:
        meta["origin"] = origin_in_version_1(key["parts"])
    entry = entry_of(
        Key(key["parts"], key["target"], key["toolchain"], sibling=key.get("sibling", "")),
        contents,
        recipe=None if recipe is None else Recipe(recipe["kind"], recipe["version"], recipe["data"]),
        log=header["log"],
        **meta,
    )
    if entry.id != entry_id:
        raise DamagedRecord("it is filed under another key")
    return entry


def is_sound(read: Callable[[], Blob | None], entry_id: str, keys: Keys | None = None) -> bool:
    """Whether `read` gives a record that `decode` accepts. Raises UnreadableRecord if that cannot be told."""
    try:
        return (data := read()) is not None and bool(decode(data, entry_id, keys))
    except UnreadableRecord:
        raise
    except DamagedRecord:
        return False


def check_unpacked_size(unpacked: int, packed: int) -> None:
    """Raises DamagedRecord if an entry's files are too large, at all or for the bytes that they came in."""
    if unpacked > MAX_ENTRY_BYTES:
        raise DamagedRecord(f"it would unpack to more than the limit of {ENTRY_LIMIT} on an entry")
    if unpacked > (limit := _UNPACKED_BYTES + _UNPACKED_RATIO * packed):
        raise DamagedRecord(f"it would unpack to over the limit of {format_size(limit)} for a record of its size")


def malformed(error: Exception) -> DamagedRecord:
    """Makes the error for a record that has raised one of MALFORMED."""
    if isinstance(error, OverLimit):
        return DamagedRecord(f"its header is refused, as {error}")
    return DamagedRecord(f"it is cut short or malformed ({str(error)[:200]})")


def read_header(data: Blob, envelope: Envelope) -> dict[str, Any]:
    """Checks and unpacks a header. In version 2 that takes none of the bytes of the files."""
    if envelope.end > len(data):
        raise ValueError("its length is wrong")
    packed = data.view(envelope.start, envelope.end)
    if envelope.checksum != xxhash.xxh3_128_digest(packed):
        raise DamagedRecord("its checksum does not match")
    header: dict[str, Any] = unpack(packed, MAX_HEADER_ITEMS)
    return header


def _header_fields(entry: Entry) -> dict[str, object]:
    """Returns all of a header but what describes the files."""
    key = {"parts": dict(entry.key.parts), "target": entry.key.target, "toolchain": entry.toolchain}
    if entry.key.sibling:
        key["sibling"] = entry.key.sibling
    meta = {name: getattr(entry, name) for name in _META} | {"role": stated_role(entry)}
    meta |= {name: dict(value) for name, value in meta.items() if isinstance(value, Mapping)}
    return {"key": key, "recipe": entry.recipe and entry.recipe._asdict(), "meta": meta, "log": entry.log}


def _contents(header: Mapping[str, Any], data: Blob, start: int) -> dict[str, Content]:
    """Checks the files that follow a header. Those of a small entry are unpacked now, and the others on demand."""
    spans, end, unpacked = {}, start, 0
    is_packed = {None: False, _ZSTD: True}[header["compression"]]
    for name, size, stored in header["files"]:
        if type(size) is not int or type(stored) is not int or min(size, stored) < 0 or name in spans:
            raise ValueError("its list of files is wrong")
        if size != stored and not is_packed:
            raise ValueError("a plain file has two sizes")
        spans[name] = (end, end + stored, size)
        end, unpacked = end + stored, unpacked + size
    check_unpacked_size(unpacked, len(data))
    if end != len(data):
        raise ValueError("its length is wrong")
    if checksum_of(data, start) != header["checksum"]:
        raise DamagedRecord("its checksum does not match")
    contents: dict[str, Content] = {}
    for name, (first, last, size) in spans.items():
        if is_packed:
            content = compression.Compressed(data.part(first, last), size)
            contents[name] = content if unpacked > MAX_IN_MEMORY else content.read()
        else:
            contents[name] = data.part(first, last) if unpacked > MAX_IN_MEMORY else bytes(data.view(first, last))
    return contents
