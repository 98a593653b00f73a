"""Tries whether KERNELCACHE_AUTO would work in this environment, for `doctor`."""

import os
import subprocess
import sys

from kernelcache.integrations.early import processes, roots, wire
from kernelcache.integrations.early.starting import AUTO_VARIABLE
from kernelcache.support.limits import cause_of

_TIMEOUT_SECONDS = 120
_PROGRAM = f"import os; print(os.environ.get({roots.VARIABLE!r}, ''))"


def why_auto_fails() -> str:
    """Starts a Python as a job would be started. Returns why that could have no run, or "" if it could."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("_KERNELCACHE_")}
    environment[AUTO_VARIABLE] = "1"
    try:
        command = [sys.executable, "-c", _PROGRAM]
        root = subprocess.run(command, env=environment, capture_output=True, timeout=_TIMEOUT_SECONDS).stdout
        listener = wire.new_socket()
        try:
            listener.bind(wire.address_of(os.urandom(16).hex()))
        finally:
            listener.close()
    except subprocess.TimeoutExpired:
        return f"Python took over {_TIMEOUT_SECONDS} s to start"
    except OSError as error:
        return f"a job could not start or reach its watcher: {cause_of(error)}"
    if b"@" not in root:
        return f"{sys.executable} does not run kernelcache.pth; install kernelcache with its pip, and without --target"
    return "" if processes.is_alive(processes.this()) else "/proc does not show this user's processes"
