"""Which runs this process belongs to."""

import os
import sys

from kernelcache.errors import describe
from kernelcache.events.counters import RUN_VARIABLE
from kernelcache.support import forks
from kernelcache.support.locks import Lock
from kernelcache.support.log import warn_once

# Loaded as Python starts, if KERNELCACHE_AUTO is on and `kernelcache run` has not started it.
_member = sys.modules.get("_kernelcache_early.integrations.early.member")
# A job may clear its environment, and must still be heard after that.
_last_runs = ""
_is_to_join = _member is not None
# Re-entrant, and `_is_joining` then ends the second call, as a signal handler may look a kernel up too.
_mutex = Lock()
_is_joining = False


def runs() -> str:
    """Returns the folders of the runs that this process belongs to, separated as in PATH."""
    global _last_runs
    _last_runs = os.environ.get(RUN_VARIABLE, _last_runs)
    return _last_runs


def join() -> None:
    """Under KERNELCACHE_AUTO, joins the job's run, once in each process. Call it before a lookup."""
    global _last_runs, _is_to_join, _is_joining
    if not _is_to_join:
        return
    # A child that was forked meanwhile would keep the watcher's socket open.
    with forks.no_fork(), _mutex:
        if _member and _is_to_join and not _is_joining:
            try:
                _is_joining = True
                _last_runs = _member.join()
            except Exception as error:
                warn_once("auto", f"this process is in no run's report, though it uses the cache: {describe(error)}.")
            finally:
                _is_joining = False
            _is_to_join = False


def _start_child() -> None:
    global _is_to_join
    _is_to_join = _member is not None


os.register_at_fork(after_in_child=_start_child)
