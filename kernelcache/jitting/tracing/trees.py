"""Arguments and results as nested tuples, lists and dicts, and arguments as plain objects too."""

import dataclasses
import enum
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from types import MappingProxyType, MethodType
from typing import Any, NamedTuple

import numpy as np

from kernelcache.errors import TraceError
from kernelcache.jitting.tracing import objects
from kernelcache.jitting.tracing.dtypes import is_ml_scalar
from kernelcache.jitting.tracing.libraries import library_of, subclass_advice
from kernelcache.jitting.tracing.operands import NUMBER_TYPES

STATIC_TYPES = (type(None), str, bool, np.bool_, np.dtype, type)


class Static:
    """Marks an argument named in `static=`."""

    def __init__(self, value: Any) -> None:
        self.value = value


class StaticAttribute(Static):
    """Marks a value in an object that the function gets as it is, such as a size or another function."""


class Treatment(NamedTuple):
    """Says what is traced in a call's objects, besides their arrays."""

    traces_floats: bool = True
    # The other numbers that are traced, each named by its class and its attribute.
    traced: frozenset[str] = frozenset()
    # By id, the objects that the function gets as they are, since it also reaches them from outside its arguments.
    kept: Mapping[int, Any] = MappingProxyType({})


class Snapshot(NamedTuple):
    """A plain object as a call found it."""

    original: Any
    # With copies of its containers, and a StaticAttribute around all that is not traced.
    attributes: dict[str, Any]
    # How many objects the call had before this one.
    position: int


# By the id of the original.
Snapshots = dict[int, Snapshot]


class Flat:
    """A call's arrays and numbers in order, and the tokens that are equal when a trace can be reused."""

    __slots__ = ("_earlier", "_treatment", "arrays", "numbers", "objects", "static_numbers", "tokens")

    def __init__(self, treatment: Treatment, earlier: Snapshots | None = None) -> None:
        """An object that is in `earlier` is read as it was then."""
        self._treatment, self._earlier = treatment, earlier or {}
        self.objects: Snapshots = {}
        # The keys of the objects' numbers that are not traced, by the names that `Treatment.traced` would have.
        self.static_numbers: dict[str, list[Hashable]] = {}
        self.tokens: list[Hashable] = []
        self.arrays: list[Any] = []
        self.numbers: list[Any] = []

    def add(self, value: Any) -> None:
        """Appends one argument, going into its containers and objects. Raises TraceError for an unsupported type."""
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
        elif kind is StaticAttribute or id(value) in self._treatment.kept:
            self.tokens.append(("static", attribute_key(unmarked(value))))
        elif id(value) in self.objects:
            self.tokens.append(("again", self.objects[id(value)].position))
        elif objects.is_plain(value):
            self._add_object(value)
        else:
            advice = subclass_advice(value) or (
                "pass NumPy or CuPy arrays, torch tensors and numbers, alone or in tuples, lists, dicts and plain "
                "objects (with no __del__, and no base class from Python's library or an array library), "
                "or name the argument in static="
            )
            raise TraceError(f"an argument of type {kind.__name__} cannot be traced; {advice}")

    def _add_object(self, value: Any) -> None:
        kind: Any = type(value)
        earlier = self._earlier.get(id(value))
        found = earlier.attributes if earlier else objects.attributes_of(value).copy()
        attributes = {name: self._marked(each, f"{kind.__name__}.{name}") for name, each in found.items()}
        self.objects[id(value)] = Snapshot(value, attributes, len(self.objects))
        self.tokens.append(("container", kind, tuple(attributes)))
        for each in attributes.values():
            self.add(each)

    def _marked(self, attribute: Any, name: str) -> Any:
        """Copies an attribute's containers, with a StaticAttribute around each value that is not traced."""

        def mark(leaf: Any, path: str) -> Any:
            leaf = unmarked(leaf)
            if is_array(leaf) or subclass_advice(leaf) or objects.is_plain(leaf):
                return leaf
            if is_number(leaf) and not isinstance(leaf, enum.Enum):
                label = path or name
                if label in self._treatment.traced or (self._treatment.traces_floats and is_float(leaf)):
                    return leaf
                self.static_numbers.setdefault(label, []).append(static_key(leaf))
            return StaticAttribute(leaf)

        # A dict of settings may hold both sizes and rates, so each of its items has a name of its own.
        return map_leaves(attribute, mark, name if isinstance(attribute, dict) else "")


def unmarked(value: Any) -> Any:
    """Returns the value in a Static, and any other as it is."""
    return value.value if issubclass(type(value), Static) else value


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


def attribute_key(value: Any) -> Hashable:
    """Returns a hashable key for any value in an object. What may change goes by identity, and is watched as state."""
    kind: Any = type(value)
    is_value = is_number(value) or isinstance(value, (*STATIC_TYPES, bytes, complex, range))
    return static_key(value) if is_value else (kind, objects.Identity(value))


def map_leaves(value: Any, function: Callable[[Any, str], Any], path: str = "") -> Any:
    """Builds the same containers around `function(leaf, path)`, visiting leaves as `Flat.add` does."""
    kind: Any = type(value)
    if _is_sequence(value):
        items = [map_leaves(item, function, path and f"{path}[{at}]") for at, item in enumerate(value)]
        return kind(items) if kind in (tuple, list) else kind._make(items)
    if kind is dict or kind is OrderedDict:
        return kind({key: map_leaves(item, function, path and f"{path}[{key!r}]") for key, item in value.items()})
    return function(value, path)


def map_arguments(
    arguments: list[tuple[str, Any]], snapshots: Snapshots, function: Callable[[Any, str], Any]
) -> tuple[list[Any], dict[str, Any]]:
    """As `map_leaves` for each of a call's labelled arguments, but it also goes into a copy of each object.

    Returns the new arguments, and the copies by path. An object that is reached twice has one copy.
    """
    copies: dict[int, Any] = {}
    by_path: dict[str, Any] = {}

    def visit(leaf: Any, path: str) -> Any:
        if type(leaf) is StaticAttribute:
            return leaf.value
        if (snapshot := snapshots.get(id(leaf))) is None:
            return function(leaf, path)
        if id(leaf) not in copies:
            found = snapshot.attributes
            if type(leaf) is MethodType:
                method = MethodType(visit(found["__func__"], path), visit(found["__self__"], f"{path}.__self__"))
                return copies.setdefault(id(leaf), method)
            copy = copies[id(leaf)] = by_path[path] = objects.blank(type(leaf))
            objects.fill(copy, {name: map_leaves(each, visit, f"{path}.{name}") for name, each in found.items()})
        return copies[id(leaf)]

    return [map_leaves(value, visit, label) for label, value in arguments], by_path


def untraced_parts(value: Any, path: str, unvisited: dict[int, Snapshot | None]) -> dict[str, Any]:
    """Returns by path the objects in an argument that the function gets as they are: static values, classes, keys.

    `unvisited` starts as a copy of the call's snapshots, and gets None for each object that has been gone into.
    """
    kind: Any = type(value)
    if kind is StaticAttribute:
        # Unlike a static argument's contents these are not in the signature. In a tuple they are read as state.
        return {path: (value.value,) if isinstance(value.value, list | dict | set) else value.value}
    if kind is Static or isinstance(value, type):
        return {path: unmarked(value)}
    parts = {}
    if _is_sequence(value):
        parts = {} if kind in (tuple, list) else {kind.__name__: kind}
        for at, item in enumerate(value):
            parts |= untraced_parts(item, f"{path}[{at}]", unvisited)
    elif kind is dict or kind is OrderedDict:
        parts = {f"list({path})": tuple(value)}
        for key, item in value.items():
            parts |= untraced_parts(item, f"{path}[{key!r}]", unvisited)
    elif id(value) not in unvisited:
        parts = {path: value} if objects.is_plain(value) else {}
    elif snapshot := unvisited[id(value)]:
        parts, unvisited[id(value)] = {f"type({path})": kind}, None
        for name, item in snapshot.attributes.items():
            parts |= untraced_parts(item, f"{path}.{name}", unvisited)
    return parts


def lists_and_dicts_in(value: Any) -> Iterator[Any]:
    """Yields each list and dict in a value's containers, as often as it is reached."""
    is_dict = type(value) in (dict, OrderedDict)
    if is_dict or type(value) is list:
        yield value
    for item in value.values() if is_dict else value if _is_sequence(value) else ():
        yield from lists_and_dicts_in(item)


def is_float(number: Any) -> bool:
    """Whether a number is no integer."""
    return not isinstance(number, int | np.integer)


def _is_sequence(value: Any) -> bool:
    kind = type(value)
    return kind is tuple or kind is list or (isinstance(value, tuple) and hasattr(kind, "_make"))
