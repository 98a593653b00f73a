"""Notes each single place outside a function that it reads or sets, and each value that it takes from no place."""

import types
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from kernelcache.errors import TraceError
from kernelcache.jitting.state import sources
from kernelcache.jitting.state.authors import author_of_class, is_watched
from kernelcache.jitting.state.held import Held
from kernelcache.jitting.state.reads import (
    ABSENT,
    ClassSlot,
    Contents,
    Field,
    Part,
    Read,
    Slot,
    array_digest,
)
from kernelcache.jitting.tracing import blame
from kernelcache.jitting.tracing.libraries import SPECS, library_of

# Stands for a value that cannot be told without running code.
UNKNOWN: Any = object()


class Places(Held):
    """The globals, cells, items and generators that one trace has used."""

    def __init__(self, where: Callable[[], tuple[str, bool]]) -> None:
        """`where` returns the user's current line, and whether a package's code is running."""
        super().__init__()
        self._where = where
        self.reads: dict[Hashable, Read] = {}
        # The places that the function set before it read them. What it finds there is its own.
        self._overwritten: set[Hashable] = set()
        # For each of those places, what makes a read of it.
        self.written_places: dict[Hashable, Callable[[], Read]] = {}
        # Containers as they were before the function first wrote to them.
        self._originals: dict[int, Contents] = {}
        # The same for arrays, as hashes.
        self._original_arrays: dict[int, Read] = {}
        # Each of the kinds of value in `sources` that was read, with the user's line.
        self.taken: dict[str, str] = {}
        self._has_unused_entropy = False
        # Whether the code may have asked if two arrays are one object.
        self.sees_identity = False
        # Whether it has been given copies of objects.
        self.has_copies = False
        # Whether the arguments of a kc.constant are being computed.
        self.is_freezing = False
        self.refusal: TraceError | None = None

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

    def _read_special_methods(self, kind: type) -> None:
        for base in kind.__mro__:
            if is_watched(author_of_class(base)):
                for key in [key for key, each in vars(base).items() if key[:2] == "__" and callable(each)]:
                    self.note((id(kind), key), partial(ClassSlot, kind, key))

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

    def read_cell(self, name: str, value: Any) -> None:
        """Reads a free variable."""
        for cell in self.cells_of(name, value):
            self._value_at((id(cell), "cell_contents"), partial(Field, name, cell, "cell_contents"), value)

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
            return or_unknown(self.read_slot(container, key, name))
        if id(container) in self._original_arrays:
            self.read_array(container)

        def item(sequence: Any) -> Any:
            return sequence[key] if -len(sequence) <= key < len(sequence) else ABSENT

        return or_unknown(self._value_at((id(container), key), self._part(name, container, item), item(container)))

    def read_array(self, array: Any) -> None:
        """Reads all the values of an array of any library."""
        original = self._original_arrays.get(id(array))
        read = self.note(id(array), lambda: original or Read(self.name_of(array), partial(array_digest, array)))
        if read and self.is_freezing:
            read.is_guarded = False

    def read_length(self, container: Any) -> None:
        """Reads only how many items a container has."""
        self.note((id(container), len), self._part(self.name_of(container), container, len))

    def _part(self, name: str, container: Any, part: Callable[[Any], Any]) -> Callable[[], Read]:
        return partial(Part, name, container, part, partial(self._originals.get, id(container)))

    def read_decimal_context(self) -> None:
        """Reads the precision and the other settings of decimal arithmetic."""
        self.note(sources.decimal_settings, partial(Read, "decimal.getcontext()", sources.decimal_settings))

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

    def take(self, source: str) -> None:
        """Notes that the function reads a clock, a file or the system's random numbers."""
        if source == sources.ENTROPY and self._has_unused_entropy:
            self._has_unused_entropy = False
        elif source == sources.ENTROPY or not self.is_freezing:
            self.taken.setdefault(source, self._where()[0])

    def refuse(self, cause: str) -> None:
        """Keeps the first error, which the function must not get a chance to catch."""
        self.refusal = self.refusal or blame.located(cause, self._where()[0])

    def expect_unused_entropy(self) -> None:
        """Excuses one read of the system's random numbers, which NumPy's `RandomState` makes before it takes a seed."""
        self._has_unused_entropy = True


def is_array(value: Any) -> bool:
    """Whether a value is an array that has values, of any library."""
    return issubclass(type(value), np.ndarray) or library_of(value) not in (None, SPECS)


def or_unknown(value: Any) -> Any:
    """Returns UNKNOWN for ABSENT, and any other value as it is."""
    return UNKNOWN if value is ABSENT else value


def _maker_of_read(owner: Any, key: Any) -> Callable[[], Read] | None:
    """Returns what reads an item or a field that has been set, or None if a setter has taken the value instead."""
    if issubclass(type(owner), dict):
        return partial(Slot, str(key), owner, key) if dict.__contains__(owner, key) else None
    if issubclass(type(owner), type):
        return partial(ClassSlot, owner, key)
    is_field = any(type(vars(each).get(key)) is types.MemberDescriptorType for each in type(owner).__mro__)
    return partial(Field, key, owner, key) if is_field or type(owner) is types.CellType else None
