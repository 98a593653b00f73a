"""What only a miss needs is imported at the first miss, unless the process might not be able to by then."""

import importlib
import os
import stat

import numpy as np

_FOR_A_MISS = (
    *("concurrent.futures.thread", "glob", "hashlib", "logging", "shutil", "traceback"),
    *("kernelcache.backends.cpu.compiler", "kernelcache.cache.writer"),
)


def preload_if_needed() -> None:
    """Root may drop its privileges later, and a Python under /root is closed to every other user."""
    if os.geteuid() == 0 and not all(_is_open_to_all(file) for file in (os.__file__, np.__file__, __file__)):
        for name in _FOR_A_MISS:
            importlib.import_module(name)


def _is_open_to_all(path: str) -> bool:
    while path != (path := os.path.dirname(path)):
        if os.path.isdir(path) and not os.stat(path).st_mode & stat.S_IXOTH:
            return False
    return True
