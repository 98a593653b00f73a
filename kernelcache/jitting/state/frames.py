"""Follows one running function, and tells `Outside` what each of its loads and stores means.

Python does not show a frame's stack. But the value of a name can be looked up, and so can a chain of attributes and
plain subscripts that starts at one. What the next instructions do with it is in the listing. Where the object of an
attribute cannot be told, as in `f().t`, the attribute is read of every object that it might be.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from kernelcache.jitting.state import sources
from kernelcache.jitting.state.authors import Author, author_of, is_watched
from kernelcache.jitting.state.bytecode import listing_of
from kernelcache.jitting.state.held import PLAIN_CONTAINERS
from kernelcache.jitting.state.native_calls import SEEDING, WITHOUT_STATE, NativeCalls
from kernelcache.jitting.state.outside import SETTERS, WRITERS, Outside, is_only_written
from kernelcache.jitting.state.places import UNKNOWN, is_array
from kernelcache.jitting.state.reads import ABSENT, Read
from kernelcache.jitting.tracing import conversions
from kernelcache.jitting.tracing.tracer import TracedArray

_KEY_TYPES = (int, str, bytes, float, bool)
_LAYOUT = frozenset({"shape", "ndim", "size", "dtype"})
# What the copy of an object may hold a copy of, or a stand-in for.
_NOT_KEPT = (int, float, tuple, list, dict, np.ndarray)
# Methods that are written in C, and read every attribute.
_COPYING = frozenset({"__reduce_ex__", "__reduce__", "__getstate__"})


class Frame:
    """The analysis of one call of a Python function."""

    def __init__(self, frame: FrameType, author: Author, outside: Outside) -> None:
        self._frame, self.outside = frame, outside
        self.is_watched = is_watched(author)
        self.listing = listing_of(frame.f_code)
        self._instructions = self.listing.instructions
        self.watched = self.listing.watched
        # By the position of a load: its value, and the position at which its chain starts.
        self._known: dict[int, tuple[Any, int]] = {}
        self._calls = NativeCalls(self, frame)
        # Work that waits until the current instruction has run.
        self.afterwards: Callable[[], None] | None = None
        # That work only guesses at the object of an attribute, and is needless if that proves to be a traced value.
        self.is_guessing = False

    def step(self, at: int) -> None:
        """Notes what the instruction at this position is about to do."""
        kind, name, _, is_target = self._instructions[at]
        outside = self.outside
        if kind in ("local", "cell", "global"):
            self.loaded(at, self._read_name(at, kind, name), at)
        elif kind in ("attribute", "set attribute", "inherited"):
            owner, start = self._known.pop(at - 1, (UNKNOWN, at))
            owner = UNKNOWN if is_target or kind == "inherited" else owner
            if kind == "set attribute":
                self.afterwards = partial(outside.set_attribute, owner, name)
            else:
                self._attribute(at, owner, name, start)
        elif kind == "call":
            if work := self._calls.before_calls.pop(at, None):
                work()
        elif kind == "delete attribute":
            outside.written_names.add(name)
        elif kind == "imported":
            self._imported(at, name)
        elif kind == "match":
            outside.read_all_attributes()
        elif kind == "is":
            right = UNKNOWN if is_target else self.peek(at - 1)
            self.outside.sees_identity |= right is UNKNOWN or issubclass(type(right), TracedArray | list | dict)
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
            if self.is_watched and not (is_builtin and callable(frame.f_builtins[name])):
                self.outside.read_slot(frame.f_builtins if is_builtin else frame.f_globals, name, name)
        elif kind == "cell":
            self.outside.read_cell(name, frame.f_locals.get(name, ABSENT))
        elif name in frame.f_code.co_cellvars or name in frame.f_code.co_freevars:
            # This loads the cell itself, for an inner function.
            return UNKNOWN
        return self.peek(at)

    def peek(self, at: int) -> Any:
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
            self._calls.call_of_getattr(self.listing.arguments(at), may_be_bound=True)
        elif name in ("format", "format_map") and self._may_format_attributes(at, owner):
            self.outside.read_unnamed_attributes()
        if owner is UNKNOWN:
            self.loaded(at, UNKNOWN, start)
            self.afterwards, self.is_guessing = partial(self.attribute_of_any, at, name), True
        elif type(owner) not in WITHOUT_STATE:
            self.loaded(at, self.read_attribute(owner, name), start)
        else:
            self.loaded(at, None, start)

    def _may_format_attributes(self, at: int, owner: Any) -> bool:
        """Whether the owner of the `format` that is loaded here may be a string with a field such as `{0.t}`."""
        if owner is UNKNOWN and not self._instructions[at].is_target:
            owner = self.peek(at - 1)
        if issubclass(type(owner), str):
            return sources.formats_attributes(owner)
        return owner is str or (owner is UNKNOWN and self.is_watched)

    def attribute_of_any(self, at: int, name: str, *, if_absent: bool = False) -> None:
        """Reads the attribute that is left at this position of every object that its owner might be."""
        for value in self.outside.read_attribute_of_any(name, if_absent=if_absent):
            if value in self.outside:
                self._use(at, value, at)
        self._known.pop(at, None)

    def read_attribute(self, owner: Any, name: str) -> Any:
        """Reads an attribute of an object or of a library's module. Returns it, or UNKNOWN."""
        outside = self.outside
        if name in _COPYING:
            outside.read_all_attributes(owner)
        if not issubclass(type(owner), ModuleType) or is_watched(author_of(vars(owner))):
            if sources.is_clock(owner, name):
                self.outside.take(sources.CLOCK)
            return outside.read_attribute(owner, name)
        # A library imports some of its parts when they are first asked for.
        value = getattr(owner, name, UNKNOWN)
        if self.is_watched:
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
                self.outside.hold(module, candidate)
                self.read_attribute(module, name)

    def loaded(self, at: int, value: Any, start: int) -> None:
        """Goes on from a load whose chain starts at `start`."""
        if (next_kind := self.listing.follower(at).kind) in ("attribute", "set attribute"):
            self._known[at] = value, start
        elif next_kind == "is" and self.is_watched and self.outside.has_copies and type(value) in _NOT_KEPT:
            self.outside.refuse(
                f"`is` cannot find this {type(value).__name__} in an object, since the function is traced with a copy "
                "of each; compare values (==, np.isnan), or mark the case with None"
            )
        if issubclass(type(value), ModuleType):
            self.outside.hold(value, str(vars(value).get("__name__")))
        if taker := self._calls.takers.pop(at, None):
            taker(value)
        elif type(value) not in WITHOUT_STATE and value is not UNKNOWN:
            if value is os.environ or (not self.is_watched and sources.generator_state(value)):
                self.outside.hold(value, "os.environ" if value is os.environ else "a library's generator")
            if callable(value):
                self._calls.loaded(at, value)
            if value in self.outside:
                self._use(at, value, start)

    def _use(self, at: int, value: Any, start: int) -> None:
        """Reads as much of an outside value as the next instructions can."""
        outside, (next_kind, name, _, _) = self.outside, self.listing.follower(at)
        method = name if next_kind == "attribute" else None
        if method in SEEDING and sources.generator_state(value):
            self._calls.seeding(at + 1, [value])
        elif method in _LAYOUT and is_array(value):
            label = f"{outside.name_of(value)}.{method}"
            outside.note((id(value), method), lambda: Read(label, partial(getattr, value, name)))
        elif type(value) is np.ndarray and self.listing.consumer(at) == ("set item", 1):
            outside.write_to(value)
            outside.written_objects.append(value)
        elif type(value) is np.memmap and not value.flags.writeable:
            # It may be far too large to hash.
            self.outside.take(sources.FILE)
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
        kind, name, _, _ = self.listing.follower(at)
        return kind in ("set local", "set attribute") or (kind == "attribute" and not name.startswith("__"))

    def _use_container(self, at: int, container: Any, start: int) -> None:
        outside, next_kind = self.outside, self.listing.follower(at).kind
        is_dict = isinstance(container, dict)
        key, end = self._subscript(at, start)
        if self._only_writes(at, container):
            is_set = is_dict and self.listing.follower(at + 1).kind == "set item"
            if is_set and type(key := self.peek(at + 1)) in _KEY_TYPES:
                self.afterwards = partial(outside.overwrite, container, key)
            elif self.listing.consumer(at) == ("set item", 1) or self.listing.follower(at).argument in SETTERS:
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
            self.loaded(end, outside.read_item(container, key), start)

    def _only_writes(self, at: int, container: Any) -> bool:
        """Whether the instructions that take the container loaded here learn nothing of it."""
        kind, name, _, _ = self.listing.follower(at)
        if kind == "attribute":
            return name in WRITERS
        if kind == "set local":
            # Each use of that variable is watched in its turn.
            return True
        consumer = self.listing.consumer(at)
        return consumer == ("set item", 1) or (consumer == ("extend", 1) and type(container) is list)

    def _subscript(self, at: int, start: int) -> tuple[Any, int]:
        """For `c[key]`, `c.get(key)` and `key in c` with a plain key, returns it and where the result is left."""
        kind, name, _, _ = self.listing.follower(at)
        key, end = UNKNOWN, at + 2
        if kind == "contains" and not self._instructions[start].is_target:
            key, end = self.peek(start - 1) if self._starts_chain(start) else UNKNOWN, at + 1
        elif kind == "attribute" and name == "get":
            if (call := self.listing.arguments(at + 1)) and call.ends[:1] == [at + 2]:
                key, end = self.peek(at + 2), call.result
        elif self.listing.follower(at + 1).kind == "item":
            key = self.peek(at + 1)
        return key if type(key) in _KEY_TYPES else UNKNOWN, end

    def _starts_chain(self, at: int) -> bool:
        return self._instructions[at].kind in ("local", "cell", "global")
