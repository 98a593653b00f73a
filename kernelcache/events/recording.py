"""Notes each entry that a process uses, for `run --record` and `prewarm`."""

import os
from collections.abc import Iterator
from contextlib import suppress

from kernelcache.entries import record
from kernelcache.entries.entry import REBUILT, Entry
from kernelcache.errors import KernelCacheError
from kernelcache.settings.folder import read_file

# The folders of the recordings that are under way, separated as in PATH.
RECORDING_VARIABLE = "_KERNELCACHE_RECORDINGS"
_INCOMPLETE = "incomplete"


def note(entry: Entry) -> None:
    """Keeps the whole record, as the store may be disabled, read-only, or evict it before the run ends."""
    for folder in filter(None, os.environ.get(RECORDING_VARIABLE, "").split(os.pathsep)):
        path = os.path.join(folder, f"{entry.id}.kce")
        # A rebuilt entry replaces the noted one, which may be the one that did not load.
        if os.path.exists(path) and REBUILT not in entry.labels:
            continue
        try:
            with open(draft := f"{path}.{os.urandom(8).hex()}", "xb") as file:
                file.write(record.encode(entry))
            os.replace(draft, path)
        except OSError:
            with suppress(OSError):
                open(os.path.join(folder, _INCOMPLETE), "wb").close()


def noted(folder: str) -> Iterator[Entry]:
    """In the order of their ids."""
    names = sorted(os.listdir(folder))
    if _INCOMPLETE in names:
        raise KernelCacheError(f"not every kernel could be recorded in {folder}; set TMPDIR to a folder with room")
    for name in names:
        if name.endswith(".kce"):
            yield record.decode(read_file(os.path.join(folder, name), record.MAX_RECORD_BYTES), name[:-4])
