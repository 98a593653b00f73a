"""The objects outside a function that it has got hold of, and what it has read of them.

An object is outside if the function found it, and did not make it: it is the function itself, a static argument or a
module, or was read from one that is outside. Holding an object reads nothing. Its attributes and items are read one by
one where the code names them, and any other use reads all of it.
"""

import contextlib
import contextvars
import functools
import gc
import io
import re
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import numpy as np

from kernelcache.jitting.state import caches, sources
from kernelcache.jitting.state.authors import Author, author_of, author_of_class, is_watched, native_base
from kernelcache.jitting.state.reads import (
    ABSENT,
    ClassSlot,
    Contents,
    Field,
    Part,
    Read,
    Slot,
    array_digest,
    native_state,
)
from kernelcache.jitting.tracing.libraries import SPECS, library_of
from kernelcache.jitting.tracing.tracer import Traced, TracedArray

# Stands for a value that cannot be told without running code.
UNKNOWN: Any = object()
CONTAINERS = (list, dict, set, deque)
# Their methods are all written in C, so that it is known what each one does.
PLAIN_CONTAINERS = frozenset({*CONTAINERS, OrderedDict, defaultdict})
# Methods that change a container or a stream, and tell nothing about it.
WRITERS = frozenset({"append", "appendleft", "extend", "add", "update", "write", "writelines", "flush"})
# Those that replace what is there, rather than add to a log.
SETTERS = ("add", "update")

_ATOMS = frozenset({int, float, complex, str, bytes, bool, type(None), range, slice, type(...), object})
_STATELESS = (
    *(np.number, np.bool_, np.dtype, np.ufunc, re.Pattern, types.CodeType, types.FrameType, types.GenericAlias),
    *(type(threading.Lock()), type(threading.RLock())),
)
# All that these hold is in attributes, or is followed by `Outside.hold`.
_TRANSPARENT = (
    *(object, int, float, str, bytes, type, types.ModuleType, types.SimpleNamespace, threading.local),
    *(types.FunctionType, property, staticmethod, classmethod, weakref.ref, weakref.ProxyType),
)
# torch.nn.Module keeps some attributes in these.
_TORCH_TABLES = ("_parameters", "_buffers", "_modules")


class Outside:
    """What one trace has held and read."""

    def __init__(self, where: Callable[[], tuple[str, bool]]) -> None:
        """`where` returns the user's current line, and whether a package's code is running."""
        self._where = where
        # By id, each with its name.
        self._held: dict[int, tuple[Any, str]] = {}
        self._with_attributes: list[Any] = []
        self.reads: dict[Hashable, Read] = {}
        # The places that the function set before it read them. What it finds there is its own.
        self._overwritten: set[Hashable] = set()
        # For each of those places, what makes a read of it.
        self.written_places: dict[Hashable, Callable[[], Read]] = {}
        # Attributes that it set on objects that cannot be told. UNKNOWN stands for any name.
        self.written_names: set[Any] = set()
        # Containers and arrays in which it set items that cannot be told.
        self.written_objects: list[Any] = []
        # Whether code in C may have read any attribute of any object.
        self.has_unnamed_reads = False
        # Containers as they were before the function first wrote to them.
        self._originals: dict[int, Contents] = {}
        # The same for arrays, as hashes.
        self._original_arrays: dict[int, Read] = {}
        self._wholly_read: set[int] = set()
        self._cells: defaultdict[str, list[types.CellType]] = defaultdict(list)
        self._functions: defaultdict[types.CodeType, list[types.FunctionType]] = defaultdict(list)
        # Each functools cache, by the code behind it, which runs once in the plain function too.
        self.caches: defaultdict[types.CodeType, list[Any]] = defaultdict(list)
        # The kc.constants of earlier traces that the function has kept.
        self.kept_constants: list[TracedArray] = []
        # Whether the arguments of a kc.constant are being computed.
        self.is_freezing = False

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._held

    def name_of(self, value: Any) -> str:
        """Returns the name by which an object was first reached."""
        return self._held[id(value)][1]

    def hold(self, value: Any, name: str) -> None:
        """Notes that a value is outside the function, and so is all that calling it would hand on."""
        kind = type(value)
        if kind in _ATOMS or id(value) in self._held or issubclass(kind, _STATELESS):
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
                yield from [(each, key) for key, each in vars(value).items() if key[:2] == "__" and callable(each)]
        elif not issubclass(kind, types.ModuleType):
            yield from [(kind, kind.__name__), (_attributes_of(value).get("__wrapped__"), name)]

    def _parts_of_function(self, function: types.FunctionType) -> Iterator[tuple[Any, str]]:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            self._cells[name].append(cell)
        yield from zip(reversed(function.__defaults__ or ()), reversed(code.co_varnames[: code.co_argcount]))
        yield from [(each, name) for name, each in (function.__kwdefaults__ or {}).items()]
        yield vars(function).get("__wrapped__"), function.__name__

    def note(self, place: Hashable, make: Callable[[], Read]) -> Read | None:
        """Returns the read of a place, which is made at its first use. Returns None if the function set it first."""
        if place in self._overwritten:
            return None
        if place not in self.reads:
            read = self.reads[place] = make()
            read.line, read.is_a_packages = self._where()
        return self.reads[place]

    def overwrite(self, owner: Any, key: Hashable) -> None:
        """Notes that the function has set a dict's item or an object's field."""
        if (place := (id(owner), key)) not in self.reads:
            self._overwritten.add(place)
            if make := _maker_of_read(owner, key):
                self.written_places[place] = make

    def _value_at(self, place: Hashable, make: Callable[[], Read], now: Any) -> Any:
        """Reads a place that has the value `now`, and returns that."""
        if read := self.note(place, make):
            self.hold(read.found, read.name)
        return now

    def read_call(self, code: types.CodeType) -> None:
        """Reads the code and the default values of a function that starts to run."""
        for function in self._functions.pop(code, ()):
            for field in ("__code__", "__defaults__", "__kwdefaults__"):
                if getattr(function, field):
                    self.note((id(function), field), partial(Field, f"{function.__name__}.{field}", function, field))

    def read_slot(self, mapping: Any, key: Any, name: str) -> Any:
        """Reads one item of a dict, such as a global. Returns it, or ABSENT."""

        def make() -> Read:
            read = Slot(name, mapping, key)
            if original := self._originals.get(id(mapping)):
                read.found = original.as_found().get(key, ABSENT)
            return read

        return self._value_at((id(mapping), key), make, dict.get(mapping, key, ABSENT))

    def cells_of(self, name: str, value: Any) -> list[types.CellType]:
        """Returns the cells of outside functions that a free variable with this name and value may be."""
        return [cell for cell in self._cells.get(name, ()) if _contents_of(cell) is value]

    def read_cell(self, name: str, value: Any) -> None:
        """Reads a free variable."""
        for cell in self.cells_of(name, value):
            self._value_at((id(cell), "cell_contents"), partial(Field, name, cell, "cell_contents"), value)

    def read_attribute(self, owner: Any, key: str, *, if_absent: bool = True) -> Any:
        """Reads an attribute as Python looks it up. Returns it, or UNKNOWN if it is absent or code computes it.

        Without `if_absent`, an attribute that does not exist is not noted.
        """
        is_class = issubclass(type(owner), type)
        classes = (*owner.__mro__, *type(owner).__mro__) if is_class else type(owner).__mro__
        count = next((at for at, each in enumerate(classes, 1) if key in vars(each)), len(classes))
        inherited = vars(classes[count - 1]).get(key, ABSENT)
        own = _attributes_of(owner) if owner in self and not is_class else {}
        if not (if_absent or key in own or inherited is not ABSENT):
            return UNKNOWN
        if owner in self and not is_class:
            name = f"{self.name_of(owner)}.{key}"
            if key == "__dict__":
                self.hold(own, name)
                return own
            if type(inherited) is types.MemberDescriptorType and native_base(type(owner)) is object:
                now = Field(name, owner, key).found
                return _or_unknown(self._value_at((id(owner), key), partial(Field, name, owner, key), now))
            if key in own or (own is not _NO_ATTRIBUTES and type(inherited) is not functools.cached_property):
                self.note((id(owner), "__dict__"), partial(Field, self.name_of(owner), owner, "__dict__"))
                if (value := self.read_slot(own, key, name)) is not ABSENT and not hasattr(type(inherited), "__set__"):
                    return value
            for table in _TORCH_TABLES:
                if type(own.get(table)) in PLAIN_CONTAINERS and key in own[table]:
                    return self.read_slot(own[table], key, name)
        for each in classes[:count]:
            if each in self and is_watched(author_of_class(each)):
                self._value_at((id(each), key), partial(ClassSlot, each, key), inherited)
        is_computed = hasattr(type(inherited), "__get__") or not (is_class or owner in self)
        if is_computed and inherited in self:
            self.read_whole(inherited)
        return UNKNOWN if is_computed else _or_unknown(inherited)

    def set_attribute(self, owner: Any, key: str) -> None:
        """Notes that the function has set an attribute."""
        if owner in self:
            own = {} if issubclass(type(owner), type) else _attributes_of(owner)
            self.overwrite(own if key in own else owner, key)
        elif owner is UNKNOWN:
            self.written_names.add(key)

    def read_attribute_of_any(self, key: str, *, if_absent: bool = False) -> list[Any]:
        """Reads an attribute of every held object, where it cannot be told which one the code has. Returns them."""
        owners = [each for each in self._with_attributes if _has_watched_attributes(each)]
        return [self.read_attribute(each, key, if_absent=if_absent) for each in owners]

    def read_all_attributes(self, owner: Any = UNKNOWN) -> None:
        """Reads all the attributes of one object, or of every held one and of all that they lead to."""
        # The list grows while this goes over it.
        for each in self._with_attributes if owner is UNKNOWN else [owner]:
            if each in self and _has_watched_attributes(each) and (each is owner or _is_instance(each)):
                classes = each.__mro__ if issubclass(type(each), type) else type(each).__mro__
                names = [key for kind in classes if is_watched(author_of_class(kind)) for key in vars(kind)]
                for key in [*names, "__dict__"]:
                    if key == "__dict__" or key[:2] != "__":
                        self.read_whole(self.read_attribute(each, key))

    def read_unnamed_attributes(self) -> None:
        """Notes that code in C reads attributes. Reading those of the held objects shows state that is carried."""
        self.has_unnamed_reads = True
        self.read_all_attributes()

    def read_decimal_context(self) -> None:
        """Reads the precision and the other settings of decimal arithmetic."""
        self.note(sources.decimal_settings, partial(Read, "decimal.getcontext()", sources.decimal_settings))

    def writes(self) -> list[Read]:
        """Returns each place that the function set, with what it left there. Call it once, after the trace.

        What cannot be set again is read as it is now, so that a change has the function traced again.
        """
        writes = [make() for make in self.written_places.values()]
        for write in writes:
            if write.found not in self:
                self.hold(write.found, write.name)
                self.read_all_attributes(write.found)
                self.read_whole(write.found)
        for each in self.written_objects:
            name = self.name_of(each)
            look = partial(Read, name, partial(array_digest, each)) if is_array(each) else partial(Contents, name, each)
            self.note((id(each), UNKNOWN), look)
        for key in self.written_names:
            if key is UNKNOWN:
                self.read_all_attributes()
            else:
                self.read_attribute_of_any(key, if_absent=True)
        return writes

    def write_to(self, container: Any) -> None:
        """Notes that the function is about to change a container or an array without reading it."""
        name = self.name_of(container)
        if is_array(container):
            if id(container) not in self._original_arrays:
                self._original_arrays[id(container)] = Read(name, partial(array_digest, container))
        elif id(container) not in self._originals:
            self._originals[id(container)] = Contents(name, container)

    def read_item(self, container: Any, key: Any) -> Any:
        """Reads one item of a plain dict, a list or a NumPy vector. Returns it, or UNKNOWN."""
        name = f"{self.name_of(container)}[{key!r}]"
        if issubclass(type(container), dict):
            return _or_unknown(self.read_slot(container, key, name))
        if id(container) in self._original_arrays:
            self.read_whole(container)

        def item(sequence: Any) -> Any:
            return sequence[key] if -len(sequence) <= key < len(sequence) else ABSENT

        return _or_unknown(self._value_at((id(container), key), self._part(name, container, item), item(container)))

    def read_length(self, container: Any) -> None:
        """Reads only how many items a container has."""
        self.note((id(container), len), self._part(self.name_of(container), container, len))

    def _part(self, name: str, container: Any, part: Callable[[Any], Any]) -> Callable[[], Read]:
        return partial(Part, name, container, part, partial(self._originals.get, id(container)))

    def read_whole(self, value: Any) -> None:
        """Reads all that code written in C could: the items and the hidden state of an object, and of those."""
        pending = [value]
        while pending:
            if (each := pending.pop()) in self and id(each) not in self._wholly_read:
                for part, name in self._read_state(each, self.name_of(each)):
                    self.hold(part, name)
                    pending.append(part)
                self._wholly_read.add(id(each))

    def _read_state(self, value: Any, name: str) -> list[tuple[Any, str]]:
        """Reads one object, and returns the objects in it with their names."""
        kind: Any = type(value)
        self.read_generators(sources.default_generators(value))
        if issubclass(kind, CONTAINERS):
            self.note(id(value), lambda: self._originals.get(id(value)) or Contents(name, value))
        if issubclass(kind, dict):
            pairs = [(key, each) for key, each in list(dict.items(value)) if key != "__builtins__"]
            return [*_named(name, pairs), *_named(name, [(..., key) for key, _ in pairs])]
        if issubclass(kind, (*CONTAINERS, tuple, frozenset)):
            return _named(name, list(enumerate(native_base(kind).__iter__(value))))  # type: ignore[attr-defined]
        if is_array(value):
            original = self._original_arrays.get(id(value))
            read = self.note(id(value), lambda: original or Read(name, partial(array_digest, value)))
            if read and self.is_freezing:
                read.is_guarded = False
            return _named(name, list(enumerate(value.flat))) if kind is np.ndarray and value.dtype.hasobject else []
        if sources.generator_state(value):
            self.read_generators([value])
            return []
        return self._read_native(value, name)

    def _read_native(self, value: Any, name: str) -> list[tuple[Any, str]]:
        kind: Any = type(value)
        if sources.reads_unnamed_attributes(value):
            self.read_unnamed_attributes()
        if sources.is_of_decimal(value):
            self.read_decimal_context()
        if kind in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
            return self._read_method(value, name)
        if issubclass(kind, partial):
            # The code of a Python function is watched as it runs.
            is_python = type(getattr(value.func, "__func__", value.func)) is types.FunctionType
            given = [] if is_python else [*value.args, *value.keywords.values()]
            if value.keywords:
                self.note(id(value.keywords), partial(Contents, f"{name}.keywords", value.keywords))
            return [(each, name) for each in (value.func, *given)]
        if issubclass(kind, types.SimpleNamespace):
            # It is compared and printed by code in C.
            return [(self.read_attribute(value, "__dict__"), name)]
        if kind is caches.CACHED:
            self._read_cache(value, name)
            return []
        if kind is contextvars.ContextVar:
            self.note(id(value), lambda: Read(name, partial(value.get, ABSENT)))
            return [(value.get(None), name)]
        if native_base(kind) in _TRANSPARENT or issubclass(kind, type) or _is_librarys_function(value):
            return []
        if read := self.note(id(value), lambda: Read(name, partial(_state_of, value))):
            read.is_guarded = not hasattr(kind, "__next__")
        return [] if issubclass(kind, io.IOBase) else [(each, name) for each in gc.get_referents(value)]

    def _read_method(self, method: Any, name: str) -> list[tuple[Any, str]]:
        owner = method.__self__
        if getattr(method, "__name__", "") in WRITERS and is_only_written(owner):
            self.hold(owner, name)
            if type(owner) in PLAIN_CONTAINERS:
                self.write_to(owner)
                self.written_objects += [owner] if method.__name__ in SETTERS else []
            return []
        return [(owner, name)]

    def _read_cache(self, cached: Any, name: str) -> None:
        """Reads the results that a functools cache holds, any of which a call may give."""
        if (code := getattr(cached.__wrapped__, "__code__", None)) and cached.cache_info().maxsize != 0:
            self.caches[code].append(cached)
        for each in caches.results_in(cached):
            self.read_cached(each, f"{name}(...)")

    def reads_of_caches(self) -> list[Read]:
        """Returns reads that change once a functools cache of the user's is cleared. Call it after the trace."""
        found = [each for group in self.caches.values() for each in group]
        return [
            Read(f"{self.name_of(each)}(...)", caches.keeps_results(each))
            for each in found
            if is_watched(author_of(getattr(each.__wrapped__, "__globals__", {})))
        ]

    def read_cached(self, result: Any, name: str) -> None:
        """Reads a cached function's result. Its arrays count as frozen, so that no call has to hash them."""
        was_freezing, self.is_freezing = self.is_freezing, True
        self.hold(result, name)
        self.read_whole(result)
        self.is_freezing = was_freezing

    def freeze(self, array: Any) -> None:
        """Notes that kc.constant has been called with this array, whose later changes are not to be followed."""
        self.is_freezing = False
        if is_array(array) and id(array) in self.reads:
            self.reads[id(array)].is_guarded = False

    def read_generators(self, generators: list[Any]) -> None:
        """Reads the state of random generators."""
        for each in generators:
            name = self.name_of(each) if each in self else "the default generator"
            if (look := sources.generator_state(each)) and (read := self.note(id(each), partial(Read, name, look))):
                read.is_random, read.is_guarded = True, False

    def seed(self, generators: list[Any]) -> None:
        """Notes that the function seeds these generators. Unless it has drawn already, their state does not matter."""
        for each in generators:
            if id(each) not in self.reads or not self.reads[id(each)].has_changed():
                self.reads.pop(id(each), None)
                self._overwritten.add(id(each))


_NO_ATTRIBUTES: dict[str, Any] = {}


def is_array(value: Any) -> bool:
    """Whether a value is an array that has values, of any library."""
    return issubclass(type(value), np.ndarray) or library_of(value) not in (None, SPECS)


def is_only_written(value: Any) -> bool:
    """Whether the methods among WRITERS are known to tell nothing about this object."""
    return type(value) in PLAIN_CONTAINERS or issubclass(type(value), io.IOBase)


def _attributes_of(value: Any) -> dict[str, Any]:
    """Returns an object's `__dict__` without running any code of its class."""
    with contextlib.suppress(AttributeError, TypeError):
        if type(attributes := native_base(type(value)).__getattribute__(value, "__dict__")) is dict:  # type: ignore[call-arg]
            return attributes
    return _NO_ATTRIBUTES


def _maker_of_read(owner: Any, key: Any) -> Callable[[], Read] | None:
    """Returns what reads an item or a field that has been set, or None if a setter has taken the value instead."""
    if issubclass(type(owner), dict):
        return partial(Slot, str(key), owner, key) if dict.__contains__(owner, key) else None
    if issubclass(type(owner), type):
        return partial(ClassSlot, owner, key)
    is_field = any(type(vars(each).get(key)) is types.MemberDescriptorType for each in type(owner).__mro__)
    return partial(Field, key, owner, key) if is_field or type(owner) is types.CellType else None


def _has_watched_attributes(value: Any) -> bool:
    if issubclass(type(value), types.ModuleType):
        return is_watched(author_of(vars(value)))
    return is_watched(author_of_class(value)) if issubclass(type(value), type) else True


def _is_instance(value: Any) -> bool:
    is_code = issubclass(type(value), type | types.ModuleType | types.FunctionType)
    return not is_code and author_of_class(type(value)) is not Author.QUIET


def _is_librarys_function(value: Any) -> bool:
    """Whether it is a function that is written in C, such as one of NumPy's, or a descriptor of such a class."""
    return hasattr(type(value), "__get__") or type(value).__name__ in ("dtype", "device", "Spec")


def _state_of(value: Any) -> tuple[Any, ...]:
    if issubclass(type(value), io.IOBase):
        with contextlib.suppress(OSError, ValueError):
            return (value.tell() if value.readable() else None,)
    return native_state(value)


def _contents_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def _or_unknown(value: Any) -> Any:
    return UNKNOWN if value is ABSENT else value


def _named(name: str, pairs: list[tuple[Any, Any]]) -> list[tuple[Any, str]]:
    """Names those of a container's items that can have state."""
    return [
        (each, f"{name}[{key!r}]" if type(key) in (int, str) else f"{name}[...]")
        for key, each in pairs
        if type(each) not in _ATOMS
    ]
