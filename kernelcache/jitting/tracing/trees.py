"""Arguments and results as nested tuples, lists and dicts."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from kernelcache.errors import TraceError
from kernelcache.jitting.tracing.dtypes import is_ml_scalar
from kernelcache.jitting.tracing.libraries import library_of, subclass_advice
from kernelcache.jitting.tracing.operands import NUMBER_TYPES

STATIC_TYPES = (type(None), str, bool, np.bool_, np.dtype, type)


class Static:
    """Marks an argument named in `static=`."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Flat:
    """A call's arrays and numbers in order, and the tokens that are equal when a trace can be reused."""

    __slots__ = ("arrays", "numbers", "tokens")

    def __init__(self) -> None:
        self.tokens: list[Hashable] = []
        self.arrays: list[Any] = []
        self.numbers: list[Any] = []

    def add(self, value: Any) -> None:
        """Appends one argument, going into its tuples, lists and dicts. Raises TraceError for an unsupported type."""
        kind: Any = type(value)
        if kind is not float and (library := library_of(value)):
            self.arrays.append(value)
            self.tokens.append(("array", *library.describe(value)))
        elif kind is float or is_number(value):
            self.numbers.append(value)
            self.tokens.append(("number", kind))
        elif kind is Static or isinstance(value, STATIC_TYPES):
            self.tokens.append(("static", static_key(value.value if kind is Static else value)))
        elif _is_sequence(value):
            self.tokens.append(("container", kind, len(value)))
            for item in value:
                self.add(item)
        elif kind is dict or kind is OrderedDict:
            self.tokens.append(("container", kind, tuple(map(static_key, value))))
            for item in value.values():
                self.add(item)
        else:
            advice = subclass_advice(value) or (
                "pass NumPy or CuPy arrays, torch tensors and numbers, alone or in tuples, lists and dicts, "
                "or name the argument in static="
            )
            raise TraceError(f"an argument of type {kind.__name__} cannot be traced; {advice}")


def is_array(value: Any) -> bool:
    """Whether `value` is an array of one of the libraries, or a Spec."""
    return library_of(value) is not None


def is_number(value: Any) -> bool:
    """Whether `value` is traced as a number. A bool is not: it is static."""
    return not isinstance(value, STATIC_TYPES) if isinstance(value, NUMBER_TYPES) else is_ml_scalar(value)


def static_key(value: Any) -> Hashable:
    """Returns a hashable key for a static value.

    Keys differ for values that Python calls equal but a function can tell apart: 1, 1.0 and True; 0.0 and -0.0.
    """
    kind: Any = type(value)
    if kind is str:
        return str(value)
    if isinstance(value, float | complex | np.inexact) or is_ml_scalar(value):
        return kind, repr(complex(value))
    if isinstance(value, tuple | list):
        return kind, tuple(map(static_key, value))
    if isinstance(value, set | frozenset):
        return kind, frozenset(map(static_key, value))
    if isinstance(value, dict):
        return kind, tuple(map(static_key, value.items()))
    if hasattr(kind, "__dataclass_fields__") and kind.__eq__ is not object.__eq__:
        return kind, static_key([getattr(value, field.name) for field in dataclasses.fields(kind)])
    if not isinstance(value, Hashable):
        raise TraceError(f"a static argument must be hashable, and this {kind.__name__} is not")
    return kind, value


def map_leaves(value: Any, function: Callable[[Any, str], Any], path: str = "") -> Any:
    """Builds the same containers around `function(leaf, path)`, visiting leaves as `Flat.add` does."""
    kind: Any = type(value)
    if _is_sequence(value):
        items = [map_leaves(item, function, path and f"{path}[{at}]") for at, item in enumerate(value)]
        return kind(items) if kind in (tuple, list) else kind._make(items)
    if kind is dict or kind is OrderedDict:
        return kind({key: map_leaves(item, function, path and f"{path}[{key!r}]") for key, item in value.items()})
    return function(value, path)


def untraced_parts(value: Any, path: str) -> dict[str, Any]:
    """Returns by path the objects in an argument that the function gets as they are: static values, classes, keys."""
    kind: Any = type(value)
    if kind is Static or isinstance(value, type):
        return {path: value.value if kind is Static else value}
    parts = {}
    if _is_sequence(value):
        parts = {} if kind in (tuple, list) else {kind.__name__: kind}
        for at, item in enumerate(value):
            parts |= untraced_parts(item, f"{path}[{at}]")
    elif kind is dict or kind is OrderedDict:
        parts = {f"list({path})": tuple(value)}
        for key, item in value.items():
            parts |= untraced_parts(item, f"{path}[{key!r}]")
    return parts


def _is_sequence(value: Any) -> bool:
    kind = type(value)
    return kind is tuple or kind is list or (isinstance(value, tuple) and hasattr(kind, "_make"))
