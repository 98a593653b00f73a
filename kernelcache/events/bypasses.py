"""Notes each bypass for the runs that are under way, so that `kernelcache run` can name what was not cached."""

import os
from contextlib import suppress
from typing import NamedTuple

from kernelcache.events.counters import RUN_VARIABLE

_FILE = "bypasses"
# A job may bypass without end, so its notes stop here. The counters go on.
_MAX_FILE_BYTES = 1 << 20
_MAX_FIELD = 300


class Bypass(NamedTuple):
    """What a bypass event says."""

    name: str
    origin: str
    reason: str


# By run folder, so that a bypass in a loop is written once.
_noted: set[tuple[str, Bypass]] = set()


def note(bypass: Bypass) -> None:
    """Adds a bypass to each run's notes, if it can."""
    for folder in filter(None, os.environ.get(RUN_VARIABLE, "").split(os.pathsep)):
        if (folder, bypass) in _noted:
            continue
        line = "\t".join(" ".join(field.split())[:_MAX_FIELD] for field in bypass) + "\n"
        # One short append is never mixed with another process's.
        with suppress(OSError), open(os.path.join(folder, _FILE), "ab", buffering=0) as file:
            if file.tell() < _MAX_FILE_BYTES:
                file.write(line.encode(errors="backslashreplace"))
                _noted.add((folder, bypass))


def noted(folder: str) -> list[Bypass]:
    """Lists a run's distinct bypasses, in the order in which they first happened."""
    try:
        with open(os.path.join(folder, _FILE), encoding="utf-8", errors="replace") as file:
            rows = [line.rstrip("\n").split("\t") for line in dict.fromkeys(file)]
    except OSError:
        return []
    return [Bypass(*row) for row in rows if len(row) == len(Bypass._fields)]
