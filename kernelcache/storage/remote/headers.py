"""Reads what a record says of itself in a short read or two, and leaves its files where they are.

A record of format version 1 has its files in its header, so describing one reads all of it.
"""

from collections.abc import Callable
from typing import Any

from kernelcache.entries.entry import BINARY, Entry
from kernelcache.entries.envelope import MALFORMED, MAX_ENVELOPE_BYTES, Envelope, open_envelope
from kernelcache.entries.record import entry_in, malformed, read_header
from kernelcache.support.blob import Blob

# Gives a record's bytes from one offset up to another, or as many of them as there are.
Read = Callable[[int, int], bytes]


def read_description(read: Read, entry_id: str) -> Entry:
    """Returns a record's entry with no files, or raises DamagedRecord.

    A signature covers the files too, so none is checked. The result is for showing and choosing, never for running.
    """
    try:
        envelope = open_envelope(head := Blob(read(0, MAX_ENVELOPE_BYTES)))
        return entry_in(_header(read, head, envelope), envelope.version, {BINARY: b""}, entry_id)
    except MALFORMED as error:
        raise malformed(error) from None


def read_length(read: Read) -> int:
    """Returns how long a record says that it is, or raises DamagedRecord."""
    try:
        envelope = open_envelope(head := Blob(read(0, MAX_ENVELOPE_BYTES)))
        files = _header(read, head, envelope)["files"] if envelope.version > 1 else []
        if type(length := envelope.end + sum(stored for _, _, stored in files)) is not int:
            raise ValueError("its list of files is wrong")
    except MALFORMED as error:
        raise malformed(error) from None
    return length


def _header(read: Read, head: Blob, envelope: Envelope) -> dict[str, Any]:
    # Most headers lie within the first read.
    if envelope.end > len(head):
        head += Blob(read(len(head), envelope.end))
    return read_header(head, envelope)
