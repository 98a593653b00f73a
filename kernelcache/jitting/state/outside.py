"""Reads an outside object's attributes as Python would, and the whole of one as code in C could.

Attributes and items are read one by one where the code names them. Any other use of an object reads all of it.
"""

import contextlib
import contextvars
import functools
import gc
import io
import threading
import types
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kernelcache.jitting.state import caches, sources
from kernelcache.jitting.state.authors import Author, author_of, author_of_class, is_watched, native_base
from kernelcache.jitting.state.held import ATOMS, CONTAINERS, NO_ATTRIBUTES, PLAIN_CONTAINERS, attributes_of
from kernelcache.jitting.state.places import UNKNOWN, Places, is_array, or_unknown
from kernelcache.jitting.state.reads import (
    ABSENT,
    ClassSlot,
    Contents,
    Field,
    Read,
    array_digest,
    native_state,
)

# Methods that change a container or a stream, and tell nothing about it.
WRITERS = frozenset({"append", "appendleft", "extend", "add", "update", "write", "writelines", "flush"})
# Those that replace what is there, rather than add to a log.
SETTERS = ("add", "update")

# All that these hold is in attributes, or is followed by `Held.hold`.
_TRANSPARENT = (
    *(object, int, float, str, bytes, type, types.ModuleType, types.SimpleNamespace, threading.local),
    *(types.FunctionType, property, staticmethod, classmethod, weakref.ref, weakref.ProxyType),
)
# torch.nn.Module keeps some attributes in these.
_TORCH_TABLES = ("_parameters", "_buffers", "_modules")


class Outside(Places):
    """All that one trace has held, read and written."""

    def __init__(self, where: Callable[[], tuple[str, bool]]) -> None:
        super().__init__(where)
        # Attributes that it set on objects that cannot be told. UNKNOWN stands for any name.
        self.written_names: set[Any] = set()
        # Containers and arrays in which it set items that cannot be told.
        self.written_objects: list[Any] = []
        # Each functools cache, by the code behind it, which runs once in the plain function too.
        self.caches: defaultdict[types.CodeType, list[Any]] = defaultdict(list)
        self._wholly_read: set[int] = set()

    def read_attribute(self, owner: Any, key: str, *, if_absent: bool = True) -> Any:
        """Reads an attribute as Python looks it up. Returns it, or UNKNOWN if it is absent or code computes it.

        Without `if_absent`, an attribute that does not exist is not noted.
        """
        is_class = issubclass(type(owner), type)
        classes = (*owner.__mro__, *type(owner).__mro__) if is_class else type(owner).__mro__
        count = next((at for at, each in enumerate(classes, 1) if key in vars(each)), len(classes))
        inherited = vars(classes[count - 1]).get(key, ABSENT)
        own = attributes_of(owner) if owner in self and not is_class else {}
        if not (if_absent or key in own or inherited is not ABSENT):
            return UNKNOWN
        if owner in self and not is_class:
            name = f"{self.name_of(owner)}.{key}"
            if key == "__dict__":
                self.hold(own, name)
                return own
            if type(inherited) is types.MemberDescriptorType and native_base(type(owner)) is object:
                now = Field(name, owner, key).found
                return or_unknown(self._value_at((id(owner), key), partial(Field, name, owner, key), now))
            if key in own or (own is not NO_ATTRIBUTES and type(inherited) is not functools.cached_property):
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
        return UNKNOWN if is_computed else or_unknown(inherited)

    def set_attribute(self, owner: Any, key: str) -> None:
        """Notes that the function has set an attribute."""
        if owner in self:
            own = {} if issubclass(type(owner), type) else attributes_of(owner)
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
        self.taken.setdefault(sources.UNNAMED, "")
        self.read_all_attributes()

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
            self.read_array(value)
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


def is_only_written(value: Any) -> bool:
    """Whether the methods among WRITERS are known to tell nothing about this object."""
    return type(value) in PLAIN_CONTAINERS or issubclass(type(value), io.IOBase)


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


def _named(name: str, pairs: list[tuple[Any, Any]]) -> list[tuple[Any, str]]:
    """Names those of a container's items that can have state."""
    return [
        (each, f"{name}[{key!r}]" if type(key) in (int, str) else f"{name}[...]")
        for key, each in pairs
        if type(each) not in ATOMS
    ]
