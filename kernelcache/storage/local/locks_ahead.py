"""The fetch locks of the records that a batch will bring next.

A lookup of one of those waits for it, as a job that goes through its kernels in the usual order does. A lookup of a
later one asks the remote itself, so that none waits behind a whole batch.
"""

from collections import deque
from collections.abc import Iterable

from kernelcache.settings.folder import Folder
from kernelcache.storage.local.fetch_lock import FETCHED, FetchLock
from kernelcache.support.locks import Lock

AHEAD = 4


class LocksAhead:
    """Holds the locks within its `with` block. Another thread may call `move_on`, even after the block has ended."""

    def __init__(self, folder: Folder, remote: str, entry_ids: Iterable[str]) -> None:
        self._to_come = deque(FetchLock(folder, remote, entry_id) for entry_id in entry_ids)
        self._held: deque[FetchLock] = deque()
        self._mutex = Lock()

    def __enter__(self) -> "LocksAhead":
        for _ in range(AHEAD):
            self._take_next()
        return self

    def __exit__(self, *_: object) -> None:
        with self._mutex:
            self._to_come.clear()
            while self._held:
                self._held.popleft().release()

    def move_on(self, *, is_fetched: bool) -> None:
        """Notes that the batch has passed one more id, and lets those go on who wait for it."""
        with self._mutex:
            self._take_next()
            if self._held:
                with self._held.popleft() as lock:
                    if is_fetched:
                        lock.outcome = FETCHED

    def _take_next(self) -> None:
        if self._to_come:
            self._held.append(self._to_come.popleft())
            # Whoever has it is fetching the entry too, which is no harm.
            self._held[-1].take_if_free()
