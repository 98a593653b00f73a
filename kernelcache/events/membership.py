"""Which runs this process belongs to."""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from kernelcache.errors import describe
from kernelcache.events.counters import RUN_VARIABLE
from kernelcache.support import forks, interrupts
from kernelcache.support.locks import Lock
from kernelcache.support.log import warn_once

# Loaded as Python starts, if KERNELCACHE_AUTO is on and `kernelcache run` has not started it.
_member = sys.modules.get("_kernelcache_early.integrations.early.member")
# A job may clear its environment, and must still be heard after that.
_last_runs = ""
_is_to_join = _member is not None
_mutex = Lock()
# The thread that is joining. A signal handler that interrupts it may look a kernel up too.
_joiner = 0
_MAX_WAITING = 1000
_waiting: list[Callable[[], None]] = []


def runs() -> str:
    """Returns the folders of the runs that this process belongs to, separated as in PATH."""
    global _last_runs
    _last_runs = os.environ.get(RUN_VARIABLE, _last_runs)
    return _last_runs


def join() -> None:
    """Under KERNELCACHE_AUTO, joins the job's run, unless this process is in it. Call it before a lookup."""
    if _member and (_is_to_join or _member.has_outlived_its_run()) and _joiner != threading.get_ident():
        # A child that was forked meanwhile would keep the watcher's socket open.
        with forks.no_fork():
            # On another thread, what a signal handler raises cannot be taken for a fault of the joining.
            interrupts.sheltered(partial(_join, _member.ray_job()))
        while _waiting and _last_runs:
            # Another thread may have taken the last.
            with suppress(IndexError):
                _waiting.pop()()


def once_joined(step: Callable[[], None]) -> None:
    """Keeps a step until this process joins a run of KERNELCACHE_AUTO, if it has yet to."""
    if _is_to_join and len(_waiting) < _MAX_WAITING:
        _waiting.append(step)


def _join(ray_job: list[str]) -> None:
    global _last_runs, _is_to_join, _joiner
    with _mutex:
        if _member and (_is_to_join or _member.has_outlived_its_run()):
            try:
                _joiner, _is_to_join = threading.get_ident(), True
                _last_runs = _member.join(ray_job)
            except Exception as error:
                warn_once("auto", f"this process is in no run's report, though it uses the cache: {describe(error)}.")
            finally:
                _joiner = 0
            _is_to_join = False


def _finish_joining() -> None:
    """A process that was interrupted as it joined must not leave before it has arrived."""
    with suppress(KeyboardInterrupt), _mutex:
        pass


def _start_child() -> None:
    global _is_to_join, _mutex, _joiner
    _is_to_join, _mutex, _joiner = _member is not None, Lock(), 0
    _waiting.clear()


atexit.register(_finish_joining)
os.register_at_fork(after_in_child=_start_child)
