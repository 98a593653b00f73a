"""Lends the terminal to a job that has made a process group of its own, as `timeout` does.

Alone, a shell's job leads the foreground group already, so that changes nothing. Under `run` it puts the job in the
background, where reading the terminal stops it.
"""

import os
import signal
from contextlib import suppress

from kernelcache.workflows.run.supervising import processes


def has_own_group(job: int) -> bool:
    """Whether a job leads a group that, alone, would have been the one that this process leads."""
    with suppress(OSError):
        return os.getpgrp() == os.getpid() and os.getpgid(job) == job and os.getsid(job) == os.getsid(0)
    return False


def lend_if_needed(job: int) -> bool:
    """Brings the job's group to the foreground if one of it is stopped, and returns whether it did.

    Not sooner, since the rest of a pipeline, such as a pager, may be using the terminal.
    """
    if not (has_own_group(job) and _foreground() == os.getpid() and processes.is_any_stopped_in(job)):
        return False
    _bring_to_foreground(job)
    processes.send(-job, signal.SIGCONT)
    return True


def take_back(job: int) -> None:
    """Returns the terminal to this process's group, if the job's has it."""
    if _foreground() == job:
        _bring_to_foreground(os.getpgrp())


def _foreground() -> int | None:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno())
    return None


def _bring_to_foreground(group: int) -> None:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        os.tcsetpgrp(terminal.fileno(), group)
