"""Members: the processes that a run of KERNELCACHE_AUTO waits for, and how its job ended."""

import os

from kernelcache.integrations.early import processes, roots


class Members:
    """The processes that have joined a run, and their roots."""

    def __init__(self) -> None:
        self._present: set[str] = set()
        self._left: set[str] = set()
        # The roots that say so when they exit.
        self._roots: set[str] = set()
        # The exit status of the first root that is known to have failed.
        self.status: int | None = None

    def add(self, process: str, root: str, kind: str) -> None:
        """Takes in a process, and its root unless that has left."""
        self._present.add(process)
        if root not in self._left:
            self._present.add(root)
            if kind != roots.RAY_WORKER and _runs_python(root):
                self._roots.add(root)

    def remove(self, process: str, status: int | None) -> None:
        """Notes that a process is exiting."""
        if process in self._roots and self.status is None:
            self.status = status
        self._present.discard(process)
        self._left.add(process)

    def are_gone(self) -> bool:
        """Whether each has left or died."""
        self._present = set(filter(processes.is_alive, self._present))
        return not self._present

    @property
    def is_lost(self) -> bool:
        """Whether a root has died without a word, as when it is killed, and no other tells how the job ended."""
        return self.status is None and not self._roots <= self._left


def _runs_python(process: str) -> bool:
    """A root may have replaced itself with another program, such as a shell."""
    try:
        return os.path.basename(os.readlink(f"/proc/{processes.id_of(process)}/exe")).startswith("python")
    except OSError:
        return True
