"""Members: the processes that a run of KERNELCACHE_AUTO waits for, and how its job ended."""

import os
from contextlib import suppress
from pathlib import Path

from kernelcache.integrations.early import processes, roots


class Members:
    """The processes that have joined a run, and their roots."""

    def __init__(self) -> None:
        self._present: set[str] = set()
        self._left: set[str] = set()
        self._roots: set[str] = set()
        # The roots that say so when they exit.
        self._expected: set[str] = set()
        self._parents_wait = b""
        # The exit status of the first root that is known to have failed.
        self.status: int | None = None

    def add(self, process: str, root: str, kind: str) -> None:
        """Takes in a process, and its root unless that has left."""
        self._present.add(process)
        if root not in self._left:
            self._present.add(root)
            self._roots.add(root)
            if kind not in (roots.RAY_WORKER, roots.WORKER) and _runs_python(root):
                self._expected.add(root)

    def remove(self, process: str, status: int | None) -> None:
        """Notes that a process is exiting."""
        if process in self._roots and self.status is None:
            self.status = status
        self._present.discard(process)
        self._left.add(process)

    def has(self, process_id: int) -> bool:
        """Whether a living member has this id."""
        return any(processes.id_of(each) == str(process_id) and processes.is_alive(each) for each in self._present)

    def drop_a_waiting_parent(self) -> None:
        """Lets go of a member that has, since the last call, been waiting for this process to end.

        A container's first process adopts every orphan, the watcher too, and may wait for all of its children.
        """
        parent = os.getppid()
        before, self._parents_wait = self._parents_wait, _wait_for_us_alone(parent) if self.has(parent) else b""
        if before and before == self._parents_wait:
            self.remove(next(each for each in self._present if processes.id_of(each) == str(parent)), None)

    def are_gone(self) -> bool:
        """Whether each has left or died."""
        self._present = set(filter(processes.is_alive, self._present))
        return not self._present

    def end_with(self, process: str) -> bool:
        """Whether the run ends as this process leaves. A container or a Slurm step may not outlast the last root."""
        if self.are_gone() or processes.id_of(process) == "1":
            return True
        return process in self._roots and not self._roots & self._present

    @property
    def is_lost(self) -> bool:
        """Whether a root has died without a word, as when it is killed, and no other tells how the job ended."""
        return self.status is None and not all(map(processes.is_alive, self._expected - self._left))


def _wait_for_us_alone(parent: int) -> bytes:
    """If our parent waits for a child and has no other, returns its counts of context switches. Else returns b""."""
    with suppress(OSError):
        if Path(f"/proc/{parent}/wchan").read_bytes() == b"do_wait" and _children_of(parent) == [os.getpid()]:
            return Path(f"/proc/{parent}/status").read_bytes().partition(b"voluntary_ctxt_switches")[2]
    return b""


def _children_of(parent: int) -> list[int]:
    children = []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            if int((path / "stat").read_bytes().rpartition(b")")[2].split()[1]) == parent:
                children.append(int(path.name))
    return children


def _runs_python(process: str) -> bool:
    """A root may have replaced itself with another program, such as a shell."""
    try:
        return os.path.basename(os.readlink(f"/proc/{processes.id_of(process)}/exe")).startswith("python")
    except OSError:
        return True
