"""Notes that a job's process shares with Inductor's compile workers.

They are files, in a temporary folder that the workers learn of through a variable.
"""

import os
import shutil
import tempfile
from contextlib import suppress

from kernelcache.entries.entry import Entry
from kernelcache.support import forks

_VARIABLE = "_KERNELCACHE_WORKER_NOTES"


def start() -> None:
    """Chooses the folder, unless a parent has. It goes with this process."""
    if _VARIABLE not in os.environ:
        notes, process = os.path.join(tempfile.gettempdir(), f"kernelcache-{os.urandom(12).hex()}"), os.getpid()
        os.environ[_VARIABLE] = notes
        forks.at_any_exit(lambda: shutil.rmtree(notes, ignore_errors=True) if os.getpid() == process else None)


def add(name: str, text: str = "") -> None:
    """Makes a note, or adds to it. Where nobody has called `start`, there is no reader, and this does nothing."""
    if folder := os.environ.get(_VARIABLE):
        os.makedirs(folder, mode=0o700, exist_ok=True)
        with open(os.path.join(folder, name), "a") as file:
            file.write(text)


def read(name: str) -> str | None:
    """Returns a note's text, or None if there is no such note."""
    with suppress(KeyError, FileNotFoundError), open(os.path.join(os.environ[_VARIABLE], name)) as file:
        return file.read()
    return None


def note_build(place: str, entry: Entry) -> None:
    """Notes that an entry has gone into a kernel, which is known by the name of its folder or of its source file."""
    add(f"{place}.builds", f"{entry.stamp}\n")


def builds_in(place: str) -> set[str]:
    """Returns the stamps of the entries that have gone into a kernel."""
    return set((read(f"{place}.builds") or "").split())
