"""Imports that wait for their first use, so that a warm start pays only for what a hit needs.

A module declares one at its top, in a form that mypy and import-linter can follow:

    if TYPE_CHECKING:
        import zipfile
    else:
        zipfile = late("zipfile")
"""

import errno
import importlib
import os
import stat
import sys
from types import ModuleType
from typing import Any

import xxhash

from kernelcache.support import forks, interrupts
from kernelcache.support.limits import cause_of
from kernelcache.support.program import is_our_command

_declared: list["_LateModule"] = []
# These import no outside module that the others do not, so they can wait wherever kernelcache itself stays readable.
_NEED_NOTHING_MORE = (
    "kernelcache.compilers.nvrtc.listed",
    "kernelcache.compilers.nvrtc.packs",
    "kernelcache.compilers.nvrtc.time_trace",
    "kernelcache.integrations.cupy",
    "kernelcache.integrations.installing",
    "kernelcache.storage.local.debts",
    "kernelcache.storage.local.leftovers",
    "kernelcache.storage.local.migration",
    "kernelcache.storage.remote.tier",
    "kernelcache.workflows.prewarming.load",
    "kernelcache.workflows.prewarming.prewarm",
)


class _LateModule:
    """Stands for a module, and imports it when one of its names is first read."""

    def __init__(self, name: str, companions: tuple[str, ...]) -> None:
        self._names = (*companions, name)
        self._module: ModuleType | None = None

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._module or self._load(), attribute)

    def _load(self) -> ModuleType:
        *_, module = map(import_now, self._names)
        self._module = module
        return module


def late(name: str, *companions: str) -> Any:
    """Returns a stand-in for a module. `companions` are those that the module itself would import later."""
    module = _LateModule(name, companions)
    _declared.append(module)
    return module


def import_now(name: str) -> ModuleType:
    """Imports a module while no fork can happen. A child forked in mid-import would wait for it for ever."""
    try:
        # A package whose import is cut short may never import again.
        with interrupts.put_off(), forks.no_fork():
            return importlib.import_module(name)
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        raise OSError(errno.EMFILE, cause_of(error)) from None


def import_all_if_root() -> None:
    """Imports every late module now, if this process could lose the right to read them.

    Root may drop its privileges later, and all that is under /root is closed to every other user. xxhash
    stands for the installed packages.
    """
    if os.geteuid() != 0 or is_our_command() or _is_for_an_adapter():
        return
    ours_is_open = _is_open_to_all(__file__)
    if not (ours_is_open and _is_open_to_all(os.__file__) and _is_open_to_all(xxhash.__file__)):
        # Each import may declare more, which this loop then reaches too.
        for module in _declared:
            if not (ours_is_open and module._names[-1] in _NEED_NOTHING_MORE):
                module._load()


def _is_for_an_adapter() -> bool:
    """Whether the start-up hook is importing us, and not the program.

    An adapter that can no longer import leaves its library to go on alone, so the job need not pay for that case.
    """
    return any(getattr(finder, "kernelcache_is_importing", False) for finder in sys.meta_path)


def _is_open_to_all(path: str) -> bool:
    while path != (path := os.path.dirname(path)):
        if os.path.isdir(path) and not os.stat(path).st_mode & stat.S_IXOTH:
            return False
    return True
