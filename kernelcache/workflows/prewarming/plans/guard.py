"""The guard: the parent of all of a cell's processes, which kills them once the cell or its driver has ended.

A driver or a Ray worker that is killed can end nothing itself. The guard's input is a pipe from it, which then closes.
"""

import ctypes
import os
import select
import shutil
import warnings
from contextlib import suppress
from typing import NoReturn

from kernelcache.support import interrupts
from kernelcache.workflows.run.supervising import processes

_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.05


def go_on_under_a_guard(scratch: str) -> None:
    """Returns in a descendant, which has no input. This process becomes its guard, and ends as that does."""
    # There are two, one above the other, since a Ray worker that has lost its node kills its own children as it ends.
    for _ in range(2):
        # An orphan then becomes the guard's child, even if it has left for a session of its own.
        with suppress(AttributeError):
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        # Python warns of a fork beside the threads of NumPy's BLAS, which is ready for one.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if child:
            _guard(child, scratch)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)


def _guard(child: int, scratch: str) -> NoReturn:
    status = None
    while status is None and not select.select([0], [], [], _POLL_SECONDS)[0]:
        while status is None and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            status = os.waitstatus_to_exitcode(ended[1]) if ended[0] == child else None
    left = processes.children_of(os.getpid()) or ([child] if status is None else [])
    tried = set[int]()
    while left:
        for pid in left:
            processes.kill_tree(pid)
            # One that has become another user's cannot be killed, and is not waited for.
            with suppress(OSError):
                os.kill(pid, 0)
                os.waitpid(pid, 0)
        tried.update(left)
        left = [pid for pid in processes.children_of(os.getpid()) if pid not in tried]
    if status is None:
        shutil.rmtree(scratch, ignore_errors=True)
    elif status < 0:
        interrupts.die_of(-status)
    os._exit(1 if status is None else status)
