"""Recognizes a function that is plain array code, which can reach no state and so need not be watched.

Watching makes a trace several times as slow. Most functions name only NumPy, numbers and other such functions.
"""

import dis
import math
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from kernelcache.jitting.state.authors import Author, author_of_class
from kernelcache.jitting.state.reads import Field, Read, Slot
from kernelcache.jitting.tracing.dtypes import TYPES
from kernelcache.jitting.tracing.ops import OPS
from kernelcache.jitting.tracing.tracer import FUNCTIONS, METHODS

_VALUES = (int, float, str, type(None), np.number, np.bool_, np.dtype, np.ufunc)
_BUILTINS = frozenset(
    {"abs", "all", "any", "bool", "dict", "enumerate", "float", "int", "isinstance", "len", "list", "max", "min"}
    | {"range", "reversed", "slice", "sorted", "sum", "tuple", "zip"}
)
_ATTRIBUTES = frozenset(
    {"T", "mT", "dtype", "items", "keys", "values", "at", "reduce", "linalg", "norm", "constant"}
    | {"pi", "e", "inf", "nan", "newaxis", "abs", "ndarray"}
)
_TO_WATCH = frozenset(
    dis.opmap[name]
    for name in (
        "IMPORT_NAME",
        "STORE_GLOBAL",
        "DELETE_GLOBAL",
        "STORE_ATTR",
        "DELETE_ATTR",
        "LOAD_BUILD_CLASS",
        "IS_OP",
    )
)
_SETTING_CELLS = frozenset({dis.opmap["STORE_DEREF"], dis.opmap["DELETE_DEREF"]})


def reads_if_plain(roots: Iterable[Any]) -> list[Read] | None:
    """Returns all that the roots can read outside themselves, or None unless that is certain and none can change it."""
    reads: list[Read] = []
    pending, seen = list(roots), set[FunctionType]()
    while pending:
        value = pending.pop()
        if type(value) is tuple:
            pending += value
        elif type(value) is not FunctionType:
            if not _is_fixed(value):
                return None
        elif value not in seen:
            seen.add(value)
            if (found := _reads_of(value)) is None:
                return None
            reads += found
            pending += [read.found for read in found if type(read.found) is not CodeType]
    return reads


def _reads_of(function: FunctionType) -> list[Read] | None:
    codes, scope = list(_with_inner(function.__code__)), function.__globals__
    operations = set(b"".join([code.co_code[::2] for code in codes]))
    if operations & _TO_WATCH or (function.__closure__ and operations & _SETTING_CELLS) or vars(function):
        return None
    fields = [field for field in ("__code__", "__defaults__", "__kwdefaults__") if getattr(function, field)]
    reads: list[Read] = [Field(f"{function.__name__}.{field}", function, field) for field in fields]
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    reads += [Field(name, cell, "cell_contents") for name, cell in cells]
    for name in dict.fromkeys(name for code in codes for name in code.co_names):
        # The code does not say here whether it means a global or an attribute, so a name may be only one of them.
        if name not in scope:
            if name not in _known_names():
                return None
        elif name in _known_names() or name in vars(np) or name == "random" or name.startswith("__"):
            return None
        else:
            reads.append(Slot(name, scope, name))
    return reads


@cache
def _known_names() -> frozenset[str]:
    return _BUILTINS.union(_ATTRIBUTES, FUNCTIONS, METHODS, OPS, TYPES)


def _is_fixed(value: Any) -> bool:
    """Whether it cannot change, and leads by the known names only to NumPy's functions."""
    kind = type(value)
    if kind is type:
        return issubclass(value, (*_VALUES, tuple, list, dict)) and author_of_class(value) is Author.LIBRARY
    if issubclass(kind, _VALUES):
        return author_of_class(kind) is Author.LIBRARY
    return value is np or value is math or value is sys.modules["kernelcache"]


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if type(each) is CodeType:
            yield from _with_inner(each)
