"""The objects outside a function that it has got hold of.

An object is outside if the function found it, and did not make it: it is the function itself, a static argument or a
module, or was read from one that is outside. Holding an object reads only its class's special methods.
"""

import contextlib
import re
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from kernelcache.jitting.state.authors import author_of, author_of_class, is_watched, native_base
from kernelcache.jitting.state.reads import (
    ABSENT,
)
from kernelcache.jitting.tracing.tracer import Traced, TracedArray

CONTAINERS = (list, dict, set, deque)
# Their methods are all written in C, so that it is known what each one does.
PLAIN_CONTAINERS = frozenset({*CONTAINERS, OrderedDict, defaultdict})
ATOMS = frozenset({int, float, complex, str, bytes, bool, type(None), range, slice, type(...), object})
_STATELESS = (
    *(np.number, np.bool_, np.dtype, np.ufunc, re.Pattern, types.CodeType, types.FrameType, types.GenericAlias),
    *(type(threading.Lock()), type(threading.RLock())),
)
# Stands for the `__dict__` of an object that has none.
NO_ATTRIBUTES: dict[str, Any] = {}


class Held:
    """The outside objects of one trace."""

    def __init__(self) -> None:
        # By id, each with its name.
        self._held: dict[int, tuple[Any, str]] = {}
        self._with_attributes: list[Any] = []
        self._cells: defaultdict[str, list[types.CellType]] = defaultdict(list)
        self._functions: defaultdict[types.CodeType, list[types.FunctionType]] = defaultdict(list)
        # The kc.constants of earlier traces that the function has kept.
        self.kept_constants: list[TracedArray] = []

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._held

    def name_of(self, value: Any) -> str:
        """Returns the name by which an object was first reached."""
        return self._held[id(value)][1]

    def instances_of(self, kinds: set[type]) -> dict[int, tuple[Any, str]]:
        """Returns by id, each with its name, the objects that are of just these classes."""
        return {key: pair for key, pair in self._held.items() if type(pair[0]) in kinds}

    def hold(self, value: Any, name: str) -> None:
        """Notes that a value is outside the function, and so is all that calling it would hand on."""
        kind = type(value)
        if kind in ATOMS or id(value) in self._held or issubclass(kind, _STATELESS):
            return
        if issubclass(kind, Traced):
            if kind is TracedArray and value.node.op == "constant":
                self.kept_constants.append(value)
            return
        if value is sys.stdout or value is sys.stderr:
            return
        self._held[id(value)] = value, name
        if kind not in PLAIN_CONTAINERS and kind is not tuple:
            self._with_attributes.append(value)
            for part, part_name in self._parts(value, name):
                self.hold(part, part_name)

    def _parts(self, value: Any, name: str) -> Iterator[tuple[Any, str]]:
        """Yields what Python code can get from an object without naming an attribute of it."""
        kind: Any = type(value)
        if kind is types.FunctionType:
            if is_watched(author_of(value.__globals__)):
                self._functions[value.__code__].append(value)
            yield from self._parts_of_function(value)
        elif kind is types.MethodType:
            yield from [(value.__self__, "self"), (value.__func__, name)]
        elif kind is property:
            yield from [(value.fget, name), (value.fset, name)]
        elif kind in (staticmethod, classmethod):
            yield value.__func__, name
        elif issubclass(kind, partial):
            yield from [(value.func, name), *[(each, f"{name}.args[{at}]") for at, each in enumerate(value.args)]]
            yield from [(each, keyword) for keyword, each in value.keywords.items()]
        elif issubclass(kind, weakref.ref):
            yield weakref.ref.__call__(value), name
        elif kind in weakref.ProxyTypes:
            yield value.__repr__.__self__, name
        elif issubclass(kind, type):
            if is_watched(author_of_class(value)):
                yield from [(base, base.__name__) for base in value.__bases__]
                # Python calls these for operators, and for attributes that have none of their own.
                self._read_special_methods(value)
                yield from [(each, key) for key, each in vars(value).items() if key[:2] == "__" and callable(each)]
        elif not issubclass(kind, types.ModuleType):
            yield from [(kind, kind.__name__), (attributes_of(value).get("__wrapped__"), name)]

    def _read_special_methods(self, kind: type) -> None:
        """Is told of each watched class, whose special methods no instruction names."""

    def _parts_of_function(self, function: types.FunctionType) -> Iterator[tuple[Any, str]]:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            self._cells[name].append(cell)
        yield from zip(reversed(function.__defaults__ or ()), reversed(code.co_varnames[: code.co_argcount]))
        yield from [(each, name) for name, each in (function.__kwdefaults__ or {}).items()]
        yield vars(function).get("__wrapped__"), function.__name__

    def cells_of(self, name: str, value: Any) -> list[types.CellType]:
        """Returns the cells of outside functions that a free variable with this name and value may be."""
        return [cell for cell in self._cells.get(name, ()) if _contents_of(cell) is value]


def attributes_of(value: Any) -> dict[str, Any]:
    """Returns an object's `__dict__` without running any code of its class."""
    with contextlib.suppress(AttributeError, TypeError):
        if type(attributes := native_base(type(value)).__getattribute__(value, "__dict__")) is dict:  # type: ignore[call-arg]
            return attributes
    return NO_ATTRIBUTES


def _contents_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT
