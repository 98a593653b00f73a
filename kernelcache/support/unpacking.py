"""Reads MessagePack and JSON that anyone may have written, within limits on its shape.

An empty map takes a few bytes in a file and some 70 in memory, so a limit on bytes alone is not enough.
"""

import re
from typing import TYPE_CHECKING, Any

import msgpack

from kernelcache.support.imports import late

if TYPE_CHECKING:
    import json
else:
    json = late("json")

# Shorter MessagePack cannot take much memory, and is not looked over first.
_SHORT_BYTES = 8192
_ARRAYS = frozenset((*range(0x90, 0xA0), 0xDC, 0xDD))
_MAPS = frozenset((*range(0x80, 0x90), 0xDE, 0xDF))
_MAX_JSON_LEVELS = 32
_JSON_STRING = r'(?s)"[^"\\]*+(?:\\.[^"\\]*+)*+"?'
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class OverLimit(ValueError):
    """Data has more items, or is nested more deeply, than a stated limit."""


def unpack(data: bytes | memoryview, max_items: int) -> Any:
    """Reads MessagePack. Raises OverLimit, or whatever msgpack raises for other bytes."""
    try:
        if len(data) > _SHORT_BYTES:
            check_shape(data, max_items)
        return msgpack.unpackb(data)
    except msgpack.StackError:
        raise OverLimit("it is nested too deeply") from None


def check_shape(data: bytes | memoryview, max_items: int) -> None:
    """Steps through MessagePack and builds nothing. Raises OverLimit if it has too many items or levels."""
    unpacker = msgpack.Unpacker(max_buffer_size=len(data), read_size=len(data))
    unpacker.feed(data)
    try:
        # This also finds an array that claims more items than follow, for which msgpack would reserve room.
        unpacker.skip()
    except msgpack.StackError:
        raise OverLimit("it is nested too deeply") from None
    if len(data) <= max_items:
        return
    unpacker = msgpack.Unpacker(max_buffer_size=len(data), read_size=len(data))
    unpacker.feed(data)
    items, done = 1, 0
    while done < items:
        if (marker := data[unpacker.tell()]) in _ARRAYS:
            items += unpacker.read_array_header()
        elif marker in _MAPS:
            items += 2 * unpacker.read_map_header()
        else:
            unpacker.skip()
        done += 1
        if items > max_items:
            raise _too_many(max_items)


def parse_json(data: bytes, max_items: int) -> Any:
    """Reads JSON. Raises OverLimit, or ValueError if it is none."""
    text = data.decode(json.detect_encoding(data), "surrogatepass")
    # Commas and brackets in strings are counted at first, which is quick and mostly enough.
    if _items_in(text) > max_items or text.count("[") + text.count("{") > _MAX_JSON_LEVELS:
        # An item has at most two strings: its name and its value.
        skeleton, strings = re.subn(_JSON_STRING, "", text, count=2 * max_items + 1)
        if strings > 2 * max_items or _items_in(skeleton) > max_items:
            raise _too_many(max_items)
        _check_levels(skeleton)
    return json.loads(text)


def _items_in(text: str) -> int:
    return sum(map(text.count, ",[{"))


def _check_levels(skeleton: str) -> None:
    brackets = skeleton.encode("ascii", "ignore").translate(bytes.maketrans(b"{}", b"[]"), _ALL_BUT_BRACKETS)
    level = 0
    for mark in brackets:
        level += 1 if mark == ord("[") else -1
        if level > _MAX_JSON_LEVELS:
            raise OverLimit(f"it is nested past the limit of {_MAX_JSON_LEVELS} levels")
        if level <= 0:
            return


def _too_many(max_items: int) -> OverLimit:
    return OverLimit(f"it is over the limit of {max_items:,} items")
