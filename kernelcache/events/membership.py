"""Which runs this process belongs to."""

import os

from kernelcache.events.counters import RUN_VARIABLE

# A job may clear its environment, and must still be heard after that.
_last_runs = ""


def runs() -> str:
    """Returns the folders of the runs that this process belongs to, separated as in PATH."""
    global _last_runs
    _last_runs = os.environ.get(RUN_VARIABLE, _last_runs)
    return _last_runs
