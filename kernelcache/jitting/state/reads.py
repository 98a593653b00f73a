"""The values that a function has read outside itself, each of which can be compared with what is there now."""

import contextlib
import ctypes
import gc
import operator
from collections import deque
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import numpy as np
import xxhash

from kernelcache.jitting.state.authors import native_base
from kernelcache.jitting.tracing import conversions
from kernelcache.jitting.tracing.constants import content_key
from kernelcache.jitting.tracing.libraries import Namer, library_of_array
from kernelcache.jitting.tracing.trees import static_key

ABSENT: Any = object()
_COMPARED_BY_VALUE = (int, float, complex, str, bytes, range, np.number, np.bool_, np.dtype)


class Read:
    """One value as the function found it, and a way to look at it again."""

    def __init__(self, name: str, look: Callable[[], Any]) -> None:
        # As the user would write it, such as `self.t`.
        self.name = name
        self.look = look
        self.found = look()
        # The user's line that read it, as file:number.
        self.line = ""
        # Whether it was read by code that may fill caches of its own.
        self.is_a_packages = False
        # Whether a change between calls matters. It does not for an iterator that the function did not advance.
        self.is_guarded = True
        self.is_random = False

    def has_changed(self) -> bool:
        """Whether the function would now find something else."""
        return not is_same(self.found, self.look())

    def additions(self) -> list[Any] | None:
        """Returns the values that have been put where there was none, or None if it has changed in another way."""
        return [self.look()] if self.found is ABSENT or self.found is None else None

    def restore(self) -> None:
        """Puts back what was found, if that can be done."""

    def condition(self, constant: Namer) -> str:
        """Returns a quick Python expression that is true only if it has not changed. It may raise."""
        return f"not {constant(self.has_changed)}()"


class Slot(Read):
    """A dict's item, which may be a global or an attribute."""

    def __init__(self, name: str, mapping: Any, key: Any) -> None:
        # Neither runs code of a dict's subclass.
        self._get = dict.get.__get__(mapping) if isinstance(mapping, dict) else mapping.get
        self._mapping, self._key = mapping, key
        super().__init__(name, lambda: conversions.real_numpy(self._get(key, ABSENT)))

    def restore(self) -> None:
        """Sets or deletes the item."""
        if self.found is ABSENT:
            self._mapping.pop(self._key, None)
        else:
            self._mapping[self._key] = self.found

    def condition(self, constant: Namer) -> str:
        """Compares by identity."""
        if self.found is ABSENT:
            return f"{constant(self._key)} not in {constant(self._mapping)}"
        if type(self._mapping) is dict:
            return f"{constant(self._mapping)}[{constant(self._key)}] is {constant(self.found)}"
        return f"{constant(self._get)}({constant(self._key)}, {constant(ABSENT)}) is {constant(self.found)}"


class ClassSlot(Slot):
    """An attribute of a class."""

    def __init__(self, kind: type, key: str) -> None:
        super().__init__(f"{kind.__name__}.{key}", vars(kind), key)
        self._kind = kind

    def restore(self) -> None:
        """Sets or deletes the attribute."""
        if self.found is ABSENT:
            type.__delattr__(self._kind, self._key)
        else:
            type.__setattr__(self._kind, self._key, self.found)


class Field(Read):
    """An attribute that is in no dict: one of `__slots__`, a cell's contents or a function's code."""

    def __init__(self, name: str, owner: Any, field: str) -> None:
        self._owner, self._field = owner, field
        super().__init__(name, self._value)

    def _value(self) -> Any:
        try:
            return native_base(type(self._owner)).__getattribute__(self._owner, self._field)  # type: ignore[call-arg]
        except (AttributeError, ValueError):
            return ABSENT

    def restore(self) -> None:
        """Sets or deletes the attribute."""
        with contextlib.suppress(AttributeError, TypeError):
            if self.found is ABSENT:
                object.__delattr__(self._owner, self._field)
            else:
                object.__setattr__(self._owner, self._field, self.found)

    def condition(self, constant: Namer) -> str:
        """Compares by identity."""
        if self.found is ABSENT:
            return super().condition(constant)
        if self._field in ("__code__", "__dict__", "cell_contents"):
            return f"{constant(self._owner)}.{self._field} is {constant(self.found)}"
        return f"getattr({constant(self._owner)}, {constant(self._field)}) is {constant(self.found)}"


class Contents(Read):
    """All that is in a list, a deque, a set or a dict."""

    def __init__(self, name: str, container: Any) -> None:
        self._container = container
        self._base: Any = next(each for each in (dict, list, set, deque) if issubclass(type(container), each))
        super().__init__(name, self._items)

    def _items(self) -> tuple[Any, ...]:
        """Returns the items, or a dict's keys and values in turn, in one call of C that no thread can interrupt."""
        if self._base is dict:
            return tuple(chain.from_iterable(native_base(type(self._container)).items(self._container)))  # type: ignore[attr-defined]
        return tuple(self._base.__iter__(self._container))

    def as_found(self) -> Any:
        """Returns a plain container with what was found."""
        return dict(zip(self.found[::2], self.found[1::2])) if self._base is dict else self._base(self.found)

    def additions(self) -> list[Any] | None:
        """Returns the values of a dict's new keys."""
        now, count = self.look(), len(self.found)
        return list(now[count + 1 :: 2]) if self._base is dict and is_same(self.found, now[:count]) else None

    def restore(self) -> None:
        """Refills the container."""
        native: Any = native_base(type(self._container))
        native.clear(self._container)
        (native.update if self._base in (dict, set) else native.extend)(self._container, self.as_found())


class Part(Read):
    """What a function has computed from a list or a dict, such as its length or one item."""

    def __init__(
        self, name: str, container: Any, part: Callable[[Any], Any], original: Callable[[], Contents | None]
    ) -> None:
        """`original` returns what the container held before the function first wrote to it, if it has."""
        super().__init__(name, lambda: part(container))
        self._original = original
        if contents := original():
            self.found = part(contents.as_found())

    def restore(self) -> None:
        """Refills the container."""
        if contents := self._original():
            contents.restore()


class Reads:
    """All that one trace depends on outside the function's arguments."""

    def __init__(self, reads: Iterable[Read], unrepeatable: str, writes: Iterable[Read] = ()) -> None:
        """`writes` are the places that the function set, each with the value that it left there."""
        self._reads, self._writes = list(reads), list(writes)
        # What it read that cannot be compared, such as a clock, if anything. Such a trace serves one call.
        self.unrepeatable = unrepeatable
        # By id and with their names, the outside objects that are of a class of which the call has a copy.
        self.reached: dict[int, tuple[Any, str]] = {}

    def changed(self) -> str:
        """Names something that is not as the trace found it, or returns "" if the trace still holds."""
        return self.unrepeatable or next((f"`{read.name}`" for read in self._reads if read.has_changed()), "")

    def needs_work(self) -> bool:
        """Whether a call has to trace again, or to write again."""
        return bool(self.changed()) or any(write.look() is not write.found for write in self._writes)

    def write_again(self) -> None:
        """Sets what the function set when it was traced, as running its Python again would."""
        for write in self._writes:
            if write.look() is not write.found:
                write.restore()

    def conditions(self, constant: Namer) -> list[str]:
        """Returns quick Python expressions that are all true only if a call needs no work. They may raise."""
        return ["False"] if self.unrepeatable else [each.condition(constant) for each in (*self._reads, *self._writes)]


def is_same(one: Any, other: Any) -> bool:
    """Whether no function could tell two values apart, other than by `is`."""
    if one is other or type(one) is not type(other):
        return one is other
    if issubclass(type(one), tuple):
        return len(one) == len(other) and (all(map(operator.is_, one, other)) or all(map(is_same, one, other)))
    return issubclass(type(one), _COMPARED_BY_VALUE) and static_key(one) == static_key(other)


def array_digest(array: Any) -> tuple[Any, ...]:
    """Returns the shape, the dtype and a hash of the values of an array of any library."""
    values = library_of_array(array).to_host(array)
    if values.dtype.hasobject:
        return values.shape, *values.flat
    return content_key(values)


def native_state(value: Any) -> tuple[Any, ...]:
    """Returns all that can be seen of an object that is written in C: its own bytes, and the objects that it holds.

    An iterator's position is among those, whatever kind of iterator it is.
    """
    with contextlib.suppress(TypeError, ValueError), memoryview(value) as buffer:
        return (xxhash.xxh3_128_digest(buffer.tobytes()),)
    if frame := getattr(value, "gi_frame", None):
        return frame.f_lasti, *gc.get_referents(value)
    header = object.__basicsize__
    return ctypes.string_at(id(value) + header, native_base(type(value)).__basicsize__ - header), *gc.get_referents(
        value
    )
