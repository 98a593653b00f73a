"""What only a miss needs is imported at the first miss, unless the process might not be able to by then."""

import importlib
import os
import stat

import numpy as np

# These bring in all of the other packages' modules that ours import late.
_OTHERS = ("base64", "glob", "hashlib", "kernelcache.compilers.cc.compiler", "kernelcache.storage.local.writer")
_OURS = (
    "kernelcache.storage.remote.tier",
    "kernelcache.integrations.cupy",
    "kernelcache.workflows.prewarm",
    "kernelcache.workflows.load",
)


def preload_if_needed() -> None:
    """Root may drop its privileges later, and all that is under /root is closed to every other user."""
    if os.geteuid() != 0:
        return
    if not _is_open_to_all(__file__):
        _import_all(*_OTHERS, *_OURS)
    elif not (_is_open_to_all(os.__file__) and _is_open_to_all(np.__file__)):
        _import_all(*_OTHERS)


def _import_all(*names: str) -> None:
    for name in names:
        importlib.import_module(name)


def _is_open_to_all(path: str) -> bool:
    while path != (path := os.path.dirname(path)):
        if os.path.isdir(path) and not os.stat(path).st_mode & stat.S_IXOTH:
            return False
    return True
