"""Names a process by its id and the time of its start, since an id alone is used again."""

import os


def this() -> str:
    """Names this process. The name is never alive if /proc is missing, or is that of another namespace."""
    return f"{os.getpid()}@{_start_of('self')}"


def id_of(process: str) -> str:
    """Returns the id in a process's name."""
    return process.partition("@")[0]


def is_alive(process: str) -> bool:
    """Whether a process still runs. One that only waits to be reaped does not."""
    number, _, start = process.partition("@")
    return bool(start) and _start_of(number) == start


def namespace() -> str:
    """Names the set of processes within which an id has its meaning: one boot of one machine, or a container."""
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb") as file:
            return f"{file.read().hex()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return os.uname().nodename


def _start_of(number: str) -> str:
    try:
        with open(f"/proc/{number}/stat", "rb") as file:
            # The program's name comes before these, and may hold anything.
            state, *fields = file.read().rpartition(b")")[2].split()
        return "" if state in b"ZX" else fields[18].decode()
    except (OSError, ValueError, IndexError):
        return ""
