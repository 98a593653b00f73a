"""Imports that wait for their first use, so that a warm start pays only for what a hit needs.

A module declares one at its top, in a form that mypy and import-linter can follow:

    if TYPE_CHECKING:
        import zipfile
    else:
        zipfile = late("zipfile")
"""

import errno
import functools
import importlib
import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

import xxhash

from kernelcache.support import forks, interrupts
from kernelcache.support.limits import cause_of

_declared: list["_LateModule"] = []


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


def import_all_before_root_is_dropped() -> None:
    """Has `os.setuid` and its like import every late module first, if no other user could read them.

    All that is under /root, where pyenv and uv put root's Python, is closed to others. xxhash stands for the installed
    packages.
    """
    if os.geteuid() == 0 and not all(map(_is_open_to_all, (__file__, os.__file__, xxhash.__file__))):
        for name in vars(os).keys() & {"setuid", "seteuid", "setreuid", "setresuid"}:
            setattr(os, name, _after_importing_all(getattr(os, name)))


def _after_importing_all(change_user: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(change_user)
    def wrapper(*ids: int) -> None:
        # In a child that was forked during another thread's import, that module's lock is held for ever.
        is_safe = not (forks.inherited_modules and sys.modules["_frozen_importlib"]._module_locks)
        # Each import may declare more, which this loop then reaches too.
        for module in _declared if is_safe else ():
            # Whoever needs a module that does not import gets the error.
            with suppress(Exception):
                module._module or module._load()
        change_user(*ids)

    # So that it can still be pickled.
    wrapper.__module__ = os.__name__
    return wrapper


def _is_open_to_all(path: str) -> bool:
    while path != (path := os.path.dirname(path)):
        if os.path.isdir(path) and not os.stat(path).st_mode & stat.S_IXOTH:
            return False
    return True
