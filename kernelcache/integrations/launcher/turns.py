"""Has the cells of a plan take turns at an output file.

They run in one folder, each for its own target. One that read the object which another had just written would store
that under its own key.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from kernelcache.support.files import is_same_file, open_file, remove_file
from kernelcache.support.rehearsal import CELL_VARIABLE


@contextmanager
def turn_at(output: str) -> Iterator[None]:
    """In a plan's cell, holds a lock beside a compile's output, so that it serves a shared file system too."""
    folder, name = os.path.split(output)
    # Where the folder cannot be written to, nobody else writes that file either.
    if CELL_VARIABLE not in os.environ or not os.access(folder or ".", os.W_OK):
        yield
        return
    path = os.path.join(folder, f".{name[:200]}.kclock")
    while True:
        with open_file(path, os.O_RDWR | os.O_CREAT) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            # Whoever had the turn before has removed the file that was waited for.
            if is_same_file(file, path):
                try:
                    yield
                    return
                finally:
                    remove_file(path)
