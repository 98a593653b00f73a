"""Whose code a module is, which decides how closely it is watched."""

import enum
import os
import sys
from collections.abc import Mapping
from typing import Any

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_ARRAY_LIBRARIES = frozenset({"numpy", "scipy", "cupy", "cupyx", "cupy_backends", "torch", "jax", "ml_dtypes"})
_QUIET_STANDARD = frozenset(
    {"logging", "warnings", "_py_warnings", "traceback", "linecache", "pprint", "pdb", "bdb"}
    | {"importlib", "_frozen_importlib", "_frozen_importlib_external"}
)
_QUIET_PACKAGES = frozenset({"loguru", "structlog", "absl", "rich", "tqdm", "IPython", "ipykernel"})
_IMMUTABLE_TYPE = 1 << 8


class Author(enum.Enum):
    """Who wrote a module."""

    # All that its code reads is noted.
    USER = enum.auto()
    # The same, but it may fill caches of its own.
    PACKAGE = enum.auto()
    # Python's library and the array libraries. Their globals are their own, and only what they are given is watched.
    LIBRARY = enum.auto()
    # It only logs, imports or debugs, so neither it nor what it calls is watched.
    QUIET = enum.auto()
    KERNELCACHE = enum.auto()


def author_of(namespace: Mapping[str, Any]) -> Author:
    """Returns the author of the module that has these globals."""
    name, file = str(namespace.get("__name__")), str(namespace.get("__file__", _STANDARD_LIBRARY))
    package = name.partition(".")[0]
    # The constructor of a named tuple has globals of its own. The demo's functions are like any user's.
    if (package == "kernelcache" and not name.startswith("kernelcache.cli.")) or package.startswith("namedtuple_"):
        return Author.KERNELCACHE
    if "site-packages" in file or "dist-packages" in file:
        installed = Author.LIBRARY if package in _ARRAY_LIBRARIES else Author.PACKAGE
        return Author.QUIET if package in _QUIET_PACKAGES else installed
    if package in sys.stdlib_module_names and file.startswith(_STANDARD_LIBRARY):
        return Author.QUIET if package in _QUIET_STANDARD else Author.LIBRARY
    return Author.LIBRARY if package in _ARRAY_LIBRARIES else Author.USER


def author_of_class(kind: type) -> Author:
    """Returns the author of a class's module. A class that cannot be changed counts as a library's."""
    if kind.__flags__ & _IMMUTABLE_TYPE:
        return Author.LIBRARY
    module = sys.modules.get(str(kind.__module__))
    return Author.USER if module is None else author_of(vars(module))


def is_watched(author: Author) -> bool:
    """Whether the globals and classes of this author can be a function's state."""
    return author is Author.USER or author is Author.PACKAGE


def native_base(kind: type) -> type:
    """Returns the nearest base of a class that is not written in Python, which is `object` for most."""
    return next(each for each in kind.__mro__ if each.__flags__ & _IMMUTABLE_TYPE or _has_native_constructor(each))


def _has_native_constructor(kind: type) -> bool:
    return type(vars(kind).get("__new__")) is type(len)
