"""Notes each entry that a process uses, for `run --record` and `prewarm`."""

import os
from collections.abc import Iterator
from contextlib import suppress

from kernelcache.entries.entry import REBUILT, TUNING
from kernelcache.entries.record import Record, decode
from kernelcache.errors import KernelCacheError
from kernelcache.support.blob import Blob
from kernelcache.support.files import draft_in, open_plain_file

# The folders of the recordings that are under way, separated as in PATH.
RECORDING_VARIABLE = "_KERNELCACHE_RECORDINGS"
_INCOMPLETE = "incomplete"


def is_under_way() -> bool:
    """Whether this process is being recorded."""
    return bool(_folders())


def note(record: Record) -> None:
    """Copies a record into each recording, as the store may be disabled, or evict it before the run ends."""
    entry = record.entry
    for folder in _folders():
        path = os.path.join(folder, f"{entry.id}.kce")
        # A rebuilt entry replaces the noted one, which may be the one that did not load.
        if os.path.exists(path) and REBUILT not in entry.labels and entry.role != TUNING:
            continue
        try:
            with draft_in(folder) as (file, draft):
                record.data.write_to(file)
                os.replace(draft, path)
        except OSError:
            note_gap()


def note_gap() -> None:
    """Marks each recording as lacking an entry."""
    for folder in _folders():
        with suppress(OSError):
            open(os.path.join(folder, _INCOMPLETE), "wb").close()


def noted(folder: str) -> Iterator[Record]:
    """Yields the records of a recording, in the order of their ids."""
    if not os.path.isdir(folder):
        raise KernelCacheError(f"nothing was recorded, as the command removed {folder}; give it another TMPDIR")
    names = sorted(os.listdir(folder))
    if _INCOMPLETE in names:
        raise KernelCacheError(f"not every kernel could be recorded in {folder}; set TMPDIR to a folder with room")
    for name in names:
        if name.endswith(".kce"):
            yield decode(Blob.in_file(open_plain_file(os.path.join(folder, name))), name.removesuffix(".kce"))


def _folders() -> list[str]:
    return [folder for folder in os.environ.get(RECORDING_VARIABLE, "").split(os.pathsep) if folder]
