"""Reads and acts on processes through /proc."""

import os
import signal
from contextlib import suppress
from typing import NamedTuple

# Places in /proc/PID/stat, counted from the field after the name.
_STATE, _PARENT, _GROUP, _HANDLED, _ARGUMENTS_START, _ARGUMENTS_END = 0, 1, 2, 31, 45, 46


class Process(NamedTuple):
    """What /proc says of a process."""

    name: bytes
    is_stopped: bool
    parent: int
    group: int


def can_be_read() -> bool:
    """Whether /proc is there, and numbers processes as we do. After `unshare --pid` alone it does not."""
    try:
        return os.readlink("/proc/self") == str(os.getpid())
    except OSError:
        return False


def read(pid: int) -> Process | None:
    """Describes a process. Returns None if it is gone, or /proc cannot be read."""
    with suppress(OSError, IndexError):
        if can_be_read():
            name, fields = _stat(str(pid))
            return Process(name, fields[_STATE] == b"T", int(fields[_PARENT]), int(fields[_GROUP]))
    return None


def is_any_stopped_in(group: int) -> bool:
    """Whether a process group has a stopped member."""
    return any(each.group == group and each.is_stopped for each in _all().values())


def own_handled_signals() -> set[int]:
    """Lists the standard signals that this process has a handler for, including those that C code has installed."""
    with suppress(OSError, IndexError):
        bits = int(_stat("self")[1][_HANDLED])
        return {at + 1 for at in range(bits.bit_length()) if bits >> at & 1}
    return set()


def command_line(pid: int) -> bytes:
    """Returns a process's arguments, each followed by a NUL, or b"" if they cannot be read."""
    with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return file.read()
    return b""


def rename_self(name: bytes) -> None:
    """Sets the name that `pkill` and `killall` match."""
    with suppress(OSError), open("/proc/self/comm", "wb", buffering=0) as file:
        file.write(name)


def retitle_self(*titles: bytes) -> None:
    """Sets the command line that `pkill -f` matches: to the first title that fits, or else the start of the last."""
    with suppress(OSError, IndexError), open("/proc/self/mem", "r+b", buffering=0) as memory:
        _, fields = _stat("self")
        start = int(fields[_ARGUMENTS_START])
        if (room := int(fields[_ARGUMENTS_END]) - start) > 0:
            title = next((each for each in titles if len(each) <= room), titles[-1])
            os.pwrite(memory.fileno(), title[: room - 1].ljust(room, b"\0"), start)


def send(pid: int, number: int) -> None:
    """Sends a signal, unless the process is gone or has become another user's."""
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def kill_tree(root: int) -> None:
    """Kills a process and its descendants, including those in sessions of their own, as torchrun's workers are."""
    doomed: list[int] = []
    found = [root]
    # A stopped process starts no child, and its children stay its own.
    while found:
        for pid in found:
            send(pid, signal.SIGSTOP)
        doomed += found
        found = [pid for pid, process in _all().items() if process.parent in doomed and pid not in doomed]
    for pid in reversed(doomed):
        send(pid, signal.SIGKILL)


def children_of(parent: int) -> list[int]:
    """Lists a process's children."""
    return [pid for pid, process in _all().items() if process.parent == parent]


def _all() -> dict[int, Process]:
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit()] if can_be_read() else []
    return {pid: process for pid in pids if (process := read(pid))}


def _stat(pid: str) -> tuple[bytes, list[bytes]]:
    with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
        name, _, rest = file.readall().partition(b"(")[2].rpartition(b")")
    return name, rest.split()
