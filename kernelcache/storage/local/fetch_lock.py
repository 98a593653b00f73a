"""One download for each entry and machine. The lock only saves requests: nothing is wrong without it."""

import hashlib
from contextlib import suppress

from kernelcache.settings.folder import Folder
from kernelcache.storage.local.lock_file import RELEASED, LockFile

# What came of a fetch: the entry is on this machine, the remote lacks it, or the remote does not answer.
FETCHED, MISSING, UNANSWERED = "fetched", "missing", "unanswered"


class FetchLock:
    """The right to ask one remote for one entry. Its holder sets `outcome`, which the waiters then read."""

    def __init__(self, folder: Folder, remote: str, entry_id: str) -> None:
        self._folder = folder
        self._name = hashlib.sha256(f"{remote!a} {entry_id}".encode()).hexdigest()
        self._file: LockFile | None = None
        self.outcome = RELEASED

    def __enter__(self) -> "FetchLock":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        """Lets the waiters go on. A thread that can be interrupted calls it once more after its `with` block."""
        if self._file:
            self._file.end(self.outcome)

    def take_if_free(self) -> bool:
        """Takes the lock, and returns whether it could without waiting."""
        self._take(wait=False)
        return self._file is not None and self._file.is_held

    def take_or_join(self) -> str:
        """Takes the lock, or else waits for its holder, whose own timeout bounds its fetch. Returns that outcome."""
        return self._take(wait=True)

    def _take(self, *, wait: bool) -> str:
        # It fails in a folder that is read-only, or if a holder removes the file while it is being opened.
        with suppress(OSError):
            self._file = LockFile(self._folder, self._name)
            return self._file.take(lambda _: wait)
        return ""
