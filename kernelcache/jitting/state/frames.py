"""Follows one running function, and tells `Outside` what each of its loads and stores means.

Python does not show a frame's stack. But the value of a name can be looked up, and so can a chain of attributes and
plain subscripts that starts at one. What the next instructions do with it is in the listing. Where the object of an
attribute cannot be told, as in `f().t`, the attribute is read of every object that it might be.
"""

import io
import operator
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import PurePath
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any, Protocol

import numpy as np

from kernelcache.jitting.state import sources
from kernelcache.jitting.state.authors import Author, author_of, is_watched
from kernelcache.jitting.state.bytecode import Arguments, listing_of
from kernelcache.jitting.state.outside import (
    PLAIN_CONTAINERS,
    SETTERS,
    UNKNOWN,
    WRITERS,
    Outside,
    is_array,
    is_only_written,
)
from kernelcache.jitting.state.reads import ABSENT, Read
from kernelcache.jitting.tracing import conversions
from kernelcache.jitting.tracing.dtypes import TYPES
from kernelcache.jitting.tracing.trace import constant
from kernelcache.jitting.tracing.tracer import TracedArray, TracedNumber

_WITHOUT_STATE = frozenset({TracedArray, TracedNumber, int, float, str, bool, type(None)})
_KEY_TYPES = (int, str, bytes, float, bool)
_LAYOUT = frozenset({"shape", "ndim", "size", "dtype"})
_REAL_TYPES = frozenset({"ndarray", "int", "float", *TYPES})
_SEEDING = frozenset({"seed", "manual_seed"})
# Methods that are written in C, and read every attribute.
_COPYING = frozenset({"__reduce_ex__", "__reduce__", "__getstate__"})


class Listener(Protocol):
    """Hears of what a frame takes from no Python object, and of what it asks about stand-ins."""

    # Whether the code may have asked if two arrays are one object.
    sees_identity: bool

    def refuse(self, cause: str) -> None:
        """Has the function refused once it returns."""

    def take(self, source: str) -> None:
        """Notes that one of the kinds of value in `sources` is read."""

    def expect_unused_entropy(self) -> None:
        """Notes that the next call will ask for the system's random numbers, and then discard them."""


class Frame:
    """The analysis of one call of a Python function."""

    def __init__(self, frame: FrameType, author: Author, outside: Outside, listener: Listener) -> None:
        self._frame, self._outside, self._listener = frame, outside, listener
        self._is_watched = is_watched(author)
        self._listing = listing_of(frame.f_code)
        self._instructions = self._listing.instructions
        self.watched = self._listing.watched
        # By the position of a load: its value, and the position at which its chain starts.
        self._known: dict[int, tuple[Any, int]] = {}
        # By the position of a load that ends an argument: what to do with its value, in place of reading all of it.
        self._takers: dict[int, Callable[[Any], None]] = {}
        # By the position of a call: work that waits until its arguments are there.
        self._before_calls: dict[int, Callable[[], None]] = {}
        # Work that waits until the current instruction has run.
        self.afterwards: Callable[[], None] | None = None
        # That work only guesses at the object of an attribute, and is needless if that proves to be a traced value.
        self.is_guessing = False

    def step(self, at: int) -> None:
        """Notes what the instruction at this position is about to do."""
        kind, name, _, is_target = self._instructions[at]
        outside = self._outside
        if kind in ("local", "cell", "global"):
            self._loaded(at, self._read_name(at, kind, name), at)
        elif kind in ("attribute", "set attribute", "inherited"):
            owner, start = self._known.pop(at - 1, (UNKNOWN, at))
            owner = UNKNOWN if is_target or kind == "inherited" else owner
            if kind == "set attribute":
                self.afterwards = partial(outside.set_attribute, owner, name)
            else:
                self._attribute(at, owner, name, start)
        elif kind == "call":
            if work := self._before_calls.pop(at, None):
                work()
        elif kind == "delete attribute":
            outside.written_names.add(name)
        elif kind == "imported":
            self._imported(at, name)
        elif kind == "match":
            outside.read_all_attributes()
        elif kind == "is":
            right = UNKNOWN if is_target else self._peek(at - 1)
            self._listener.sees_identity |= right is UNKNOWN or type(right) is TracedArray
        elif kind == "set global":
            self.afterwards = partial(outside.overwrite, self._frame.f_globals, name)
        elif name in self._frame.f_code.co_freevars:
            cells = outside.cells_of(name, self._frame.f_locals.get(name, ABSENT))
            if len(cells) == 1:
                outside.overwrite(cells[0], "cell_contents")

    def _read_name(self, at: int, kind: str, name: str) -> Any:
        frame = self._frame
        if kind == "global":
            is_builtin = name not in frame.f_globals and name in frame.f_builtins
            if self._is_watched and not (is_builtin and callable(frame.f_builtins[name])):
                self._outside.read_slot(frame.f_builtins if is_builtin else frame.f_globals, name, name)
        elif kind == "cell":
            self._outside.read_cell(name, frame.f_locals.get(name, ABSENT))
        elif name in frame.f_code.co_cellvars or name in frame.f_code.co_freevars:
            # This loads the cell itself, for an inner function.
            return UNKNOWN
        return self._peek(at)

    def _peek(self, at: int) -> Any:
        """Returns the value of a constant or a name, or UNKNOWN for any other instruction."""
        kind, argument, _, _ = self._instructions[at]
        frame = self._frame
        if kind == "global":
            return conversions.real_numpy(frame.f_globals.get(argument, frame.f_builtins.get(argument, UNKNOWN)))
        if kind in ("local", "cell"):
            return frame.f_locals.get(argument, UNKNOWN)
        return argument if kind == "constant" else UNKNOWN

    def _attribute(self, at: int, owner: Any, name: str, start: int) -> None:
        if name == "__getattribute__":
            self._call_of_getattr(self._listing.arguments(at), may_be_bound=True)
        elif name in ("format", "format_map") and self._may_format_attributes(at, owner):
            self._outside.read_unnamed_attributes()
        if owner is UNKNOWN:
            self._loaded(at, UNKNOWN, start)
            self.afterwards, self.is_guessing = partial(self._attribute_of_any, at, name), True
        elif type(owner) not in _WITHOUT_STATE:
            self._loaded(at, self._read_attribute(owner, name), start)
        else:
            self._loaded(at, None, start)

    def _may_format_attributes(self, at: int, owner: Any) -> bool:
        """Whether the owner of the `format` that is loaded here may be a string with a field such as `{0.t}`."""
        if owner is UNKNOWN and not self._instructions[at].is_target:
            owner = self._peek(at - 1)
        if issubclass(type(owner), str):
            return sources.formats_attributes(owner)
        return owner is str or (owner is UNKNOWN and self._is_watched)

    def _attribute_of_any(self, at: int, name: str, *, if_absent: bool = False) -> None:
        for value in self._outside.read_attribute_of_any(name, if_absent=if_absent):
            if value in self._outside:
                self._use(at, value, at)
        self._known.pop(at, None)

    def _read_attribute(self, owner: Any, name: str) -> Any:
        outside = self._outside
        if name in _COPYING:
            outside.read_all_attributes(owner)
        if not issubclass(type(owner), ModuleType) or is_watched(author_of(vars(owner))):
            if sources.is_clock(owner, name):
                self._listener.take(sources.CLOCK)
            return outside.read_attribute(owner, name)
        # A library imports some of its parts when they are first asked for.
        value = getattr(owner, name, UNKNOWN)
        if self._is_watched:
            label = f"{owner.__name__}.{name}"
            if callable(value) or issubclass(type(value), ModuleType):
                outside.hold(value, label)
            elif name not in ("stdout", "stderr"):
                outside.read_slot(vars(owner), name, label)
        return value

    def _imported(self, at: int, name: str) -> None:
        """Reads `name` of the module that the last import found, which may have been named relative to a package."""
        tail = next(each.argument for each in self._instructions[at::-1] if each.kind == "IMPORT_NAME")
        package = str(self._frame.f_globals.get("__package__") or "")
        parents = [package.rsplit(".", up)[0] for up in range(package.count(".") + 1)]
        for candidate in [tail, *[f"{parent}.{tail}".strip(".") for parent in parents]]:
            if (module := sys.modules.get(candidate)) and name in vars(module):
                self._outside.hold(module, candidate)
                self._read_attribute(module, name)

    def _loaded(self, at: int, value: Any, start: int) -> None:
        """Goes on from a load whose chain starts at `start`."""
        if self._listing.follower(at).kind in ("attribute", "set attribute"):
            self._known[at] = value, start
        if issubclass(type(value), ModuleType):
            self._outside.hold(value, str(vars(value).get("__name__")))
        if taker := self._takers.pop(at, None):
            taker(value)
        elif type(value) not in _WITHOUT_STATE and value is not UNKNOWN:
            if value is os.environ or (not self._is_watched and sources.generator_state(value)):
                self._outside.hold(value, "os.environ" if value is os.environ else "a library's generator")
            if callable(value):
                self._function(at, value)
            if value in self._outside:
                self._use(at, value, start)

    def _use(self, at: int, value: Any, start: int) -> None:
        """Reads as much of an outside value as the next instructions can."""
        outside, (next_kind, name, _, _) = self._outside, self._listing.follower(at)
        method = name if next_kind == "attribute" else None
        if method in _SEEDING and sources.generator_state(value):
            self._seeding(at + 1, [value])
        elif method in _LAYOUT and is_array(value):
            label = f"{outside.name_of(value)}.{method}"
            outside.note((id(value), method), lambda: Read(label, partial(getattr, value, name)))
        elif type(value) is np.ndarray and self._listing.consumer(at) == ("set item", 1):
            outside.write_to(value)
            outside.written_objects.append(value)
        elif type(value) is np.memmap and not value.flags.writeable:
            # It may be far too large to hash.
            self._listener.take(sources.FILE)
        elif type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in "biuf":
            key, end = self._subscript(at, start)
            if type(key) is int and end == at + 2:
                outside.read_item(value, key)
            else:
                outside.read_whole(value)
        elif type(value) in PLAIN_CONTAINERS:
            self._use_container(at, value, start)
        elif issubclass(type(value), SimpleNamespace) and self._only_names(at):
            pass
        elif not (method in WRITERS and is_only_written(value)):
            outside.read_whole(value)

    def _only_names(self, at: int) -> bool:
        """Whether the object that is loaded here is only put in a variable, or has one plain attribute used."""
        kind, name, _, _ = self._listing.follower(at)
        return kind in ("set local", "set attribute") or (kind == "attribute" and not name.startswith("__"))

    def _use_container(self, at: int, container: Any, start: int) -> None:
        outside, next_kind = self._outside, self._listing.follower(at).kind
        is_dict = isinstance(container, dict)
        key, end = self._subscript(at, start)
        if self._only_writes(at, container):
            is_set = is_dict and self._listing.follower(at + 1).kind == "set item"
            if is_set and type(key := self._peek(at + 1)) in _KEY_TYPES:
                self.afterwards = partial(outside.overwrite, container, key)
            elif self._listing.consumer(at) == ("set item", 1) or self._listing.follower(at).argument in SETTERS:
                outside.written_objects.append(container)
            outside.write_to(container)
        elif key is UNKNOWN or not (is_dict or (type(container) is list and type(key) is int and end == at + 2)):
            outside.read_whole(container)
        elif is_dict and end == at + 2 and key not in container and self._only_writes(end, []):
            # A defaultdict makes the list that is appended to.
            outside.write_to(container)
        elif next_kind == "contains":
            outside.read_item(container, key)
        else:
            self._loaded(end, outside.read_item(container, key), start)

    def _only_writes(self, at: int, container: Any) -> bool:
        """Whether the instructions that take the container loaded here learn nothing of it."""
        kind, name, _, _ = self._listing.follower(at)
        if kind == "attribute":
            return name in WRITERS
        if kind == "set local":
            # Each use of that variable is watched in its turn.
            return True
        consumer = self._listing.consumer(at)
        return consumer == ("set item", 1) or (consumer == ("extend", 1) and type(container) is list)

    def _subscript(self, at: int, start: int) -> tuple[Any, int]:
        """For `c[key]`, `c.get(key)` and `key in c` with a plain key, returns it and where the result is left."""
        kind, name, _, _ = self._listing.follower(at)
        key, end = UNKNOWN, at + 2
        if kind == "contains" and not self._instructions[start].is_target:
            key, end = self._peek(start - 1) if self._starts_chain(start) else UNKNOWN, at + 1
        elif kind == "attribute" and name == "get":
            if (call := self._listing.arguments(at + 1)) and call.ends[:1] == [at + 2]:
                key, end = self._peek(at + 2), call.result
        elif self._listing.follower(at + 1).kind == "item":
            key = self._peek(at + 1)
        return key if type(key) in _KEY_TYPES else UNKNOWN, end

    def _starts_chain(self, at: int) -> bool:
        return self._instructions[at].kind in ("local", "cell", "global")

    def _function(self, at: int, function: Any) -> None:
        """Notes what a call of one of the functions reads that are written in C, and do more than compute."""
        if type(function) not in (type(len), type) and not self._is_watched:
            return
        name, arguments = getattr(function, "__name__", None), partial(self._listing.arguments, at)
        if function is constant:
            self._outside.is_freezing = arguments() is not None
        elif function is getattr or function is hasattr or function is vars or function is dir:
            self._call_of_getattr(arguments(), may_be_bound=False)
        elif function is globals and self._is_watched:
            self._outside.hold(self._frame.f_globals, "globals()")
            self._result(arguments(), self._frame.f_globals)
        elif function is len or function is print:
            for end in call.ends if (call := arguments()) else ():
                self._takers[end] = self._measured if function is len else self._printed
        elif function is setattr or function is delattr:
            self._call_of_setattr(arguments())
        elif sources.reads_unnamed_attributes(function):
            self._outside.read_unnamed_attributes()
        elif sources.is_of_decimal(function):
            self._outside.read_decimal_context()
        elif function is id or function is operator.is_ or function is operator.is_not:
            self._listener.sees_identity = True
        elif function is type and self._is_watched and (call := arguments()) and len(call.ends) == 1:
            if not _REAL_TYPES.isdisjoint(self._listing.compared_with(call.result)):
                self._takers[call.ends[0]] = self._type_compared
        elif function is locals:
            for each in list(self._frame.f_locals.values()):
                self._outside.read_whole(each)
        elif name in _SEEDING:
            owner = getattr(function, "__self__", None)
            self._seeding(at, [owner] if sources.generator_state(owner) else sources.default_generators(function))
        elif name == "RandomState" and self._has_argument(at):
            self._listener.expect_unused_entropy()
        elif function is io.open:
            self._call_of_open(arguments())
        elif function is __import__:
            call = arguments()
            if call and call.ends and (module := sys.modules.get(self._peek(call.ends[0]))):
                self._outside.hold(module, module.__name__)
        elif source := sources.source_of(function):
            self._listener.take(source)
        elif sources.is_switch(function) and (call := arguments()) and not call.ends:
            self._outside.note((id(function), ()), lambda: Read(f"{name}()", lambda: repr(function())))

    def _result(self, call: Arguments | None, value: Any) -> None:
        if call:
            self._loaded(call.result, value, call.result)
        else:
            self._outside.read_whole(value)

    def _call_of_getattr(self, call: Arguments | None, *, may_be_bound: bool) -> None:
        """Handles `getattr(owner, name)` and the like. A bound `__getattribute__` takes only the name."""
        outside = self._outside
        if not call or not call.ends:
            outside.read_unnamed_attributes()
            return
        ends = call.ends if not may_be_bound or len(call.ends) > 1 else [call.ends[0] - 1, *call.ends]
        name = "__dict__" if len(ends) == 1 else self._peek(ends[1]) if ends[1] == ends[0] + 1 else UNKNOWN

        def take(owner: Any) -> None:
            if type(owner) in _WITHOUT_STATE:
                return
            if type(name) is not str:
                outside.read_all_attributes(owner)
            elif owner is UNKNOWN:
                self._attribute_of_any(call.result, name, if_absent=True)
            else:
                self._result(call, self._read_attribute(owner, name))
            if not issubclass(type(owner), SimpleNamespace):
                outside.read_whole(owner)

        if ends is call.ends and self._instructions[ends[0]].kind in ("local", "cell", "global", "attribute"):
            self._takers[ends[0]] = take
        else:
            # The function may not have got hold of the owner until then.
            self._before_calls[call.result] = partial(take, UNKNOWN)

    def _call_of_setattr(self, call: Arguments | None) -> None:
        """Handles `setattr(owner, name, value)` and `delattr`."""
        if call and call.ends and self._is_own_local(call.ends[0]):
            return
        is_plain = call and len(call.ends) > 1 and call.ends[1] == call.ends[0] + 1
        name = self._peek(call.ends[1]) if call and is_plain else UNKNOWN
        self._outside.written_names.add(name if type(name) is str else UNKNOWN)

    def _is_own_local(self, at: int) -> bool:
        """Whether this loads a local variable that holds an object which the function has made."""
        value = self._peek(at) if self._instructions[at].kind == "local" else UNKNOWN
        return value is not UNKNOWN and value not in self._outside

    def _measured(self, value: Any) -> None:
        if value in self._outside and (type(value) in PLAIN_CONTAINERS or is_array(value)):
            self._outside.read_length(value)
        elif type(value) is not tuple:
            self._outside.read_whole(value)

    def _type_compared(self, value: Any) -> None:
        if type(value) in (TracedArray, TracedNumber):
            self._listener.refuse("type() of a traced value is that of its stand-in; use isinstance")

    def _printed(self, value: Any) -> None:
        if not issubclass(type(value), io.IOBase):
            self._outside.read_whole(value)

    def _seeding(self, at: int, generators: list[Any]) -> None:
        if self._has_argument(at):
            self._outside.seed(generators)
        elif generators:
            self._listener.take(sources.ENTROPY)

    def _has_argument(self, at: int) -> bool:
        """Whether the function that is loaded here is called with a first argument that is not None."""
        call = self._listing.arguments(at)
        return bool(call and call.ends and self._peek(call.ends[0]) is not None)

    def _call_of_open(self, call: Arguments | None) -> None:
        mode = self._peek(call.ends[1]) if call and len(call.ends) > 1 else None
        if type(mode) is str and mode.strip("bt") in ("w", "a", "x"):
            return
        self._listener.take(sources.FILE)

        def take(path: Any) -> None:
            if issubclass(type(path), str | PurePath):
                look = partial(sources.file_state, path)
                if read := self._outside.note(("file", str(path)), partial(Read, str(path), look)):
                    read.is_guarded = False

        if call and call.ends:
            self._takers[call.ends[0]] = take
