"""Which entries have lately left a store, so that a later miss can say so. The log is two files of fixed records."""

import fcntl
import os
import struct
import time
from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING

from kernelcache.entries.key import SIBLING_PREFIX
from kernelcache.settings.folder import Folder
from kernelcache.support.files import read_file
from kernelcache.support.imports import late

if TYPE_CHECKING:
    from kernelcache.entries import explain
else:
    explain = late("kernelcache.entries.explain")

# The start of the id, which a new build of a sibling shares; the time; and whether it was an eviction.
_RECORD = struct.Struct(f"<{SIBLING_PREFIX // 2}sd?")
# Of each file. A full one becomes the older, so the last 30,000 removals are always there.
_MAX_BYTES = 1 << 20


def note(folder: Folder, entry_ids: Collection[str], *, is_eviction: bool) -> None:
    """Logs that entries have been removed, if it can."""
    newer, older = _paths(folder)
    with suppress(OSError, ValueError):
        data = b"".join(_RECORD.pack(_start_of(entry_id), time.time(), is_eviction) for entry_id in entry_ids)
        if data and os.path.isdir(os.path.dirname(newer)):
            with folder.open(newer) as file:
                fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
                file.write(data[-(_MAX_BYTES // _RECORD.size) * _RECORD.size :])
                if file.tell() >= _MAX_BYTES:
                    os.replace(newer, older)


def last_before(folder: Folder, entry_id: str, moment: float) -> "explain.Removal | None":
    """Returns the latest removal of an entry, or of one of its siblings, before a moment."""
    return latest_of(folder, [entry_id], moment).get(entry_id)


def latest_of(folder: Folder, entry_ids: Collection[str], moment: float) -> "dict[str, explain.Removal]":
    """Does what `last_before` does for many entries, and reads the log once."""
    found: dict[str, explain.Removal] = {}
    for path in reversed(_paths(folder)):
        with suppress(OSError):
            data = read_file(path, 4 * _MAX_BYTES)
            found |= {entry_id: each for entry_id in entry_ids if (each := _latest_in(data, entry_id, moment))}
    return found


def forget(folder: Folder) -> None:
    """Empties the log."""
    for path in _paths(folder):
        with suppress(OSError):
            os.unlink(path)


def _latest_in(data: bytes, entry_id: str, moment: float) -> "explain.Removal | None":
    at = len(data)
    with suppress(struct.error):
        while (at := data.rfind(_start_of(entry_id), 0, at)) >= 0:
            _, removed, is_eviction = _RECORD.unpack_from(data, at)
            if 0 < removed <= moment:
                return explain.Removal(removed, is_eviction)
    return None


def _start_of(entry_id: str) -> bytes:
    return bytes.fromhex(entry_id[:SIBLING_PREFIX])


def _paths(folder: Folder) -> tuple[str, str]:
    path = os.path.join(folder.root, "removed")
    return path, f"{path}.old"
