"""One download for each entry and machine. The lock only saves requests: nothing is wrong without it."""

import hashlib
import time
from contextlib import suppress

from kernelcache.settings.folder import Folder
from kernelcache.storage.local.compile_lock import HEARTBEAT_SECONDS, SILENCE_SECONDS
from kernelcache.storage.local.lock_file import RELEASED, LockFile
from kernelcache.support.locks import Flag
from kernelcache.support.threads import in_background, raise_if_interrupted

# What came of a fetch: the entry is on this machine, the remote lacks it, or the remote does not answer.
FETCHED, MISSING, UNANSWERED = "fetched", "missing", "unanswered"

_MAX_PAUSE_SECONDS = 0.01


class FetchLock:
    """The right to ask one remote for one entry. Its holder sets `outcome`, which the waiters then read."""

    def __init__(self, folder: Folder, remote: str, entry_id: str) -> None:
        self._folder = folder
        self._name = hashlib.sha256(f"{remote!a} {entry_id}".encode()).hexdigest()
        self._file: LockFile | None = None
        self._ended = Flag()
        self.outcome = RELEASED

    def __enter__(self) -> "FetchLock":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        """Lets the waiters go on. A thread that can be interrupted calls it once more after its `with` block."""
        self._ended.set()
        if self._file:
            self._file.end(self.outcome)

    def take_if_free(self) -> bool:
        """Takes the lock, and returns whether it could without waiting."""
        self._take(wait=False)
        return self._file is not None

    def take_or_join(self) -> str:
        """Takes the lock and returns "", or else waits for its holder and returns the outcome of that fetch."""
        return self._take(wait=True)

    def _take(self, *, wait: bool) -> str:
        # It fails in a folder that is read-only, or if a holder removes the file while it is being opened.
        with suppress(OSError):
            file = LockFile(self._folder, self._name)
            try:
                is_free = file.try_to_lock() or (wait and _wait_for(file))
                if not (is_free and file.is_current()):
                    return file.note().ending
                self._file = file
            finally:
                if self._file is None:
                    file.close()
            file.write_note()
            in_background(lambda: self._beat(file), "lock")
        return ""

    def _beat(self, file: LockFile) -> None:
        while not self._ended.wait(HEARTBEAT_SECONDS):
            file.beat()


def _wait_for(file: LockFile) -> bool:
    """Waits while the holder lives, whose own timeout bounds its fetch. Returns whether the file is now locked."""
    last_signs, heard, pause = None, time.monotonic(), 0.0005
    while file.is_current():
        if file.try_to_lock():
            return True
        if (signs := file.signs_of_life()) != last_signs:
            last_signs, heard = signs, time.monotonic()
        elif time.monotonic() - heard >= SILENCE_SECONDS:
            # The holder is stopped. It keeps its lock on a file with no name, so nobody else waits for it.
            file.remove()
            break
        raise_if_interrupted()
        time.sleep(pause)
        pause = min(pause * 1.5, _MAX_PAUSE_SECONDS)
    return False
