"""Finds the Python state that a function can reach, so that what a trace changes can be seen, and put back.

The search starts at the function and its static arguments. It goes through closures, containers, and those globals and
attributes whose names the code on the way mentions. It runs none of that code, and stays out of libraries.
"""

import contextlib
import functools
import pickle
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np

ABSENT = object()
# The search is a safeguard, and must not cost much beside a model's data.
_MOST_OBJECTS, _MOST_ITEMS = 20_000, 1000
_LIBRARIES = sys.stdlib_module_names | {"kernelcache", "numpy", "scipy", "cupy", "cupyx", "torch", "jax", "ml_dtypes"}
# Python and torch.nn.Module follow these without the function's naming them.
_IMPLIED_NAMES = ("__call__", "__getitem__", "__wrapped__", "forward", "_modules")
_NAMESPACES = ("SimpleNamespace", "Namespace")
_GENERATORS = ("Generator", "RandomState", "Random")
# These draw from a generator that cannot be watched, as do torch's and CuPy's functions of the names below.
_NEW_GENERATORS = frozenset({"default_rng", "RandomState", "Generator", "Random", "SystemRandom", "urandom", "rvs"})
_DRAWS = frozenset({"random", "rand", "randn", "randint", "randperm", "bernoulli", "normal"})
_PLAIN = (int, float, str, bytes, bool, type(None))


class Items(tuple[Any, ...]):
    """The contents of a list, a deque or a set at one moment."""


class Holder(NamedTuple):
    """An object with values under keys. One that has no keys, such as a cell, has one value under None."""

    # Names the value under a key, as the user would write it.
    label: Callable[[Any], str]
    read: Callable[[], dict[Any, Any]]
    write: Callable[[Any, Any], None]
    # A sequence that the code does not name itself, so that it may be another thread's.
    is_remote: bool = False


class Change(NamedTuple):
    """One value that differs between two snapshots."""

    holder: Holder
    key: Any
    before: Any
    after: Any

    def undo(self) -> None:
        """Puts the earlier value back."""
        self.holder.write(self.key, self.before)


class State:
    """The holders and the random generators that a function can reach."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self._holders: list[Holder] = []
        self._generators: list[Callable[[], object]] = []
        self._names = set(_IMPLIED_NAMES)
        self._modules: set[str] = set()
        self._has_iterator = False
        # By attribute name: what to search if some code turns out to mention it.
        self._waiting: defaultdict[str, list[tuple[str, Any]]] = defaultdict(list)
        self._queue = deque(roots.items())
        seen: dict[int, Any] = {}
        while self._queue and len(seen) < _MOST_OBJECTS:
            path, value = self._queue.popleft()
            if type(value) not in _PLAIN and id(value) not in seen:
                seen[id(value)] = value
                self._visit(path, value)
        if "random" in self._names or not self._modules.isdisjoint({"random", "numpy.random"}):
            self._generators += [np.random.get_state, getattr(sys.modules.get("random"), "getstate", tuple)]

    @property
    def may_draw_unseen(self) -> bool:
        """Whether the code may draw random numbers from a generator that `generator_states` does not show."""
        on_devices = self._modules & {"torch", "cupy"} and self._names & _DRAWS
        return bool(on_devices or self._names & _NEW_GENERATORS)

    @property
    def may_advance_iterator(self) -> bool:
        """Whether the code may take from an iterator, whose position no snapshot shows."""
        return self._has_iterator and "next" in self._names

    def generator_states(self) -> bytes:
        """Returns bytes that differ once a random generator has been drawn from."""
        return pickle.dumps([read() for read in self._generators])

    def snapshot(self) -> list[dict[Any, Any]]:
        """Returns what each holder holds now."""
        return [holder.read() for holder in self._holders]

    def changes(self, earlier: list[dict[Any, Any]], later: list[dict[Any, Any]]) -> list[Change]:
        """Returns the values that were added, replaced or removed between two snapshots."""
        return [
            Change(holder, key, before.get(key, ABSENT), after.get(key, ABSENT))
            for holder, before, after in zip(self._holders, earlier, later)
            for key in before | after
            if not _is_same(before.get(key, ABSENT), after.get(key, ABSENT))
        ]

    def _visit(self, path: str, value: Any) -> None:
        kind: Any = type(value)
        if kind is FunctionType:
            self._visit_function(value)
        elif kind in (MethodType, BuiltinMethodType):
            self._queue += [("self", value.__self__), (path, getattr(value, "__func__", None))]
        elif kind in (staticmethod, classmethod):
            self._queue.append((path, value.__func__))
        elif kind is property:
            self._queue += [(path, value.fget), (path, value.fset)]
        elif issubclass(kind, functools.partial):
            self._queue += [(path, value.func), ("args", value.args), ("keywords", value.keywords)]
        elif kind is np.ndarray:
            self._visit_array(path, value)
        elif issubclass(kind, dict | list | tuple | deque | set):
            self._visit_container(path, value)
        elif issubclass(kind, ModuleType):
            self._modules.add(name := str(vars(value).get("__name__")))
            if not _is_library(name):
                self._visit_attributes(path, lambda: vars(value), _item_writer(vars(value)))
        elif issubclass(kind, type):
            if not _is_library(value.__module__):
                self._visit_attributes(value.__name__, lambda: vars(value), _attribute_writer(value, type))
                self._queue += [(path, base) for base in value.__bases__]
        else:
            self._visit_instance(path, value)

    def _visit_function(self, function: FunctionType) -> None:
        self._queue.append((function.__name__, vars(function).get("__wrapped__")))
        if _is_library(function.__globals__.get("__name__")):
            return
        names, known = set(_names_in(function.__code__)), function.__globals__
        for name in names - self._names:
            self._queue += self._waiting.pop(name, ())
        self._names |= names
        self._holders.append(
            Holder(str, lambda: {name: known.get(name, ABSENT) for name in names}, _item_writer(known))
        )
        self._queue += [(name, known.get(name)) for name in sorted(names)]
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self._visit_cell(name, cell)
        self._queue += [("a default value", function.__defaults__), ("a default value", function.__kwdefaults__)]
        self._visit_attributes(function.__name__, lambda: vars(function), _item_writer(vars(function)))

    def _visit_cell(self, name: str, cell: CellType) -> None:
        def read() -> dict[Any, Any]:
            with contextlib.suppress(ValueError):
                return {"cell_contents": cell.cell_contents}
            return {}

        self._holders.append(Holder(lambda _: name, read, _attribute_writer(cell, object)))
        self._queue += [(name, value) for value in read().values()]

    def _visit_array(self, path: str, array: Any) -> None:
        def write(_: None, data: bytes) -> None:
            array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)

        if array.size <= _MOST_ITEMS and array.flags.writeable and not array.dtype.hasobject:
            self._holders.append(Holder(lambda _: path, lambda: {None: array.tobytes()}, write, "." in path))

    def _visit_container(self, path: str, container: Any) -> None:
        def refill(_: None, items: Items) -> None:
            container.clear()
            (container.update if isinstance(container, set) else container.extend)(items)

        if len(container) > _MOST_ITEMS:
            return
        if isinstance(container, dict):
            # One call of C, during which no other thread can change it.
            pairs: Iterable[Any] = list(dict.items(container))
            read, write = lambda: dict(dict.items(container)), _item_writer(container)
            self._holders.append(Holder(lambda key: f"{path}[{key!r}]", read, write))
        else:
            pairs = enumerate(Items(container))
            if not isinstance(container, tuple):
                self._holders.append(Holder(lambda _: path, lambda: {None: Items(container)}, refill, "." in path))
        self._queue += [(f"{path}[{key!r}]" if type(key) in _PLAIN else f"{path}[...]", item) for key, item in pairs]

    def _visit_instance(self, path: str, value: Any) -> None:
        kind = type(value)
        self._has_iterator |= hasattr(kind, "__next__")
        attributes: dict[str, Any] = {}
        with contextlib.suppress(AttributeError):
            attributes = object.__getattribute__(value, "__dict__")
        if kind.__name__ in _GENERATORS and kind.__module__.startswith(("random", "numpy.random")):
            self._generators.append(lambda: value)
        elif _is_library(kind.__module__) and kind.__name__ not in _NAMESPACES:
            self._queue.append((path, attributes.get("__wrapped__")))
        else:
            self._visit_attributes(path, lambda: attributes | dict(_slots_of(value)), _attribute_writer(value, object))
            self._queue.append((path, kind))

    def _visit_attributes(self, path: str, read: Callable[[], Any], write: Callable[[Any, Any], None]) -> None:
        def mentioned() -> dict[Any, Any]:
            return {name: value for name, value in list(read().items()) if name in self._names}

        self._holders.append(Holder(lambda name: f"{path}.{name}", mentioned, write))
        for name, value in list(read().items()):
            (self._queue if name in self._names else self._waiting[name]).append((f"{path}.{name}", value))


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _slots_of(value: Any) -> Iterator[tuple[str, Any]]:
    for kind in type(value).__mro__:
        for name, member in vars(kind).items() if "__slots__" in vars(kind) else ():
            if type(member) is MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    yield name, member.__get__(value)


def _item_writer(mapping: dict[Any, Any]) -> Callable[[Any, Any], None]:
    def write(key: Any, value: Any) -> None:
        if value is ABSENT:
            mapping.pop(key, None)
        else:
            mapping[key] = value

    return write


def _attribute_writer(owner: Any, base: Any) -> Callable[[Any, Any], None]:
    """Returns a function that sets or deletes an attribute as `base` does, and so runs no code of the owner's."""

    def write(name: str, value: Any) -> None:
        with contextlib.suppress(AttributeError, TypeError):
            if value is ABSENT:
                base.__delattr__(owner, name)
            else:
                base.__setattr__(owner, name, value)

    return write


def _is_same(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if type(one) is Items:
        return len(one) == len(other) and all(map(_is_same, one, other))
    return type(one) in _PLAIN and bool(one == other)
