"""Tells the other processes of a run that a remote is down, so that a job of many waits and warns only once.

The note lies in the run's folder, so it ends with the run, and no other job is kept cold by it.
"""

import fcntl
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import xxhash

from kernelcache.events import membership


class Outage(NamedTuple):
    """Why a remote is being left alone, until when, and for how many back-offs in a row."""

    trouble: str = ""
    until: float = 0.0
    back_offs: int = 0

    @property
    def seconds_left(self) -> float:
        """How much longer it is left alone, or 0."""
        return max(self.until - time.time(), 0.0)


class OutageNote:
    """What a run knows of one remote's outage. Outside a run it knows of none. No method raises."""

    def __init__(self, place: str, timeout: float) -> None:
        # A process with a longer timeout may get the answer that another did not.
        self._name = f"down-{xxhash.xxh3_64_hexdigest(ascii((place, timeout)).encode())}"

    def read(self) -> Outage:
        """Returns the latest outage, which may be over."""
        with suppress(OSError), open(self._path(), "rb") as file:
            return _parsed(file.read())
        return Outage()

    def begin(self, trouble: str, seconds_after: Callable[[int], float]) -> bool:
        """Notes a back-off, whose length follows from the number before it. Returns False if one is under way."""
        with suppress(OSError), open(self._path(), "a+b") as file:
            # Of processes that time out together, only one is first.
            fcntl.lockf(file, fcntl.LOCK_EX)
            file.seek(0)
            if (last := _parsed(file.read())).seconds_left:
                return False
            file.truncate(0)
            outage = Outage(trouble, time.time() + seconds_after(last.back_offs), last.back_offs + 1)
            file.write(json.dumps(outage).encode())
        return True

    def end(self) -> None:
        """Notes that the remote has answered."""
        with suppress(OSError):
            os.unlink(self._path())

    def _path(self) -> str:
        # Of runs within runs, the outermost is named last.
        if folder := membership.runs().rpartition(os.pathsep)[2]:
            return os.path.join(folder, self._name)
        raise FileNotFoundError


def _parsed(data: bytes) -> Outage:
    # It is empty while it is being written.
    with suppress(ValueError, TypeError):
        return Outage(*json.loads(data))
    return Outage()
