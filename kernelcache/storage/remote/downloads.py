"""Takes in a record from a remote, and no more bytes than the record itself declares."""

import itertools
from collections.abc import Iterable

from kernelcache.entries.record import MAX_RECORD_BYTES
from kernelcache.errors import DamagedRecord
from kernelcache.storage.remote import progress
from kernelcache.storage.remote.headers import read_length
from kernelcache.support.blob import Blob, Chunk, Scratch

# Up to this size, looking inside first would take longer than it can save.
_SHORT_BYTES = 64 << 10


def receive(chunks: Iterable[Chunk], size: int | None, scratch: Scratch) -> Blob:
    """Returns a copy of a record, unchecked. `size` is what the remote says of it, if it says anything.

    Raises DamagedRecord as soon as its first bytes show that it is no record of that size.
    """
    if size is not None and size <= _SHORT_BYTES:
        progress.expect(size)
        return Blob.collect(chunks, size, scratch)
    if size is not None and size > MAX_RECORD_BYTES:
        raise DamagedRecord("it is larger than any record")
    rest, head, expected = iter(chunks), bytearray(), 0

    def expect(total: int) -> None:
        nonlocal expected
        progress.expect(max(total - expected, 0))
        expected = max(total, expected)

    def read(start: int, stop: int) -> bytes:
        expect(min(stop, size or stop))
        while len(head) < stop and (chunk := next(rest, None)) is not None:
            head.extend(chunk)
        return bytes(head[start:stop])

    length = read_length(read)
    if length > MAX_RECORD_BYTES or size not in (None, length):
        raise DamagedRecord("it is cut short or malformed (its length is wrong)")
    expect(length)
    return Blob.collect(itertools.chain([bytes(head)], rest), length, scratch)
