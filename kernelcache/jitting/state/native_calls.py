"""What the functions read that are written in C and do more than compute, such as `getattr`, `open` and `seed`.

No Python runs inside them, so what they read is worked out from the instructions that load their arguments.
"""

import io
import operator
import sys
from collections.abc import Callable
from functools import partial
from pathlib import PurePath
from types import FrameType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from kernelcache.jitting.state import sources
from kernelcache.jitting.state.bytecode import Arguments
from kernelcache.jitting.state.held import PLAIN_CONTAINERS
from kernelcache.jitting.state.places import UNKNOWN, is_array
from kernelcache.jitting.state.reads import Read
from kernelcache.jitting.tracing.dtypes import TYPES
from kernelcache.jitting.tracing.nodes import tracing
from kernelcache.jitting.tracing.trace import constant
from kernelcache.jitting.tracing.tracer import TracedArray, TracedNumber

if TYPE_CHECKING:
    from kernelcache.jitting.state.frames import Frame

WITHOUT_STATE = frozenset({TracedArray, TracedNumber, int, float, str, bool, type(None)})
SEEDING = frozenset({"seed", "manual_seed"})
_REAL_TYPES = frozenset({"ndarray", "int", "float", *TYPES})
_TYPE_OF_STAND_IN = "type() of a traced value is that of its stand-in; use isinstance"


class NativeCalls:
    """Those calls in one running function."""

    def __init__(self, analysis: "Frame", frame: FrameType) -> None:
        self._analysis, self._frame = analysis, frame
        self._outside, self._listing = analysis.outside, analysis.listing
        # By the position of a load that ends an argument: what to do with its value, in place of reading all of it.
        self.takers: dict[int, Callable[[Any], None]] = {}
        # By the position of a call: work that waits until its arguments are there.
        self.before_calls: dict[int, Callable[[], None]] = {}

    def loaded(self, at: int, function: Any) -> None:
        """Notes what the function that is loaded here will read, if it is one of those."""
        if type(function) not in (type(len), type) and not self._analysis.is_watched:
            return
        name, arguments = getattr(function, "__name__", None), partial(self._listing.arguments, at)
        if function is constant:
            self._outside.is_freezing = arguments() is not None
        elif function is getattr or function is hasattr or function is vars or function is dir:
            self.call_of_getattr(arguments(), may_be_bound=False)
        elif function is globals and self._analysis.is_watched:
            self._outside.hold(self._frame.f_globals, "globals()")
            self._result(arguments(), self._frame.f_globals)
        elif function is len or function is print:
            for end in call.ends if (call := arguments()) else ():
                self.takers[end] = self._measured if function is len else self._printed
        elif function is setattr or function is delattr:
            self._call_of_setattr(arguments())
        elif sources.reads_unnamed_attributes(function):
            self._outside.read_unnamed_attributes()
        elif sources.is_of_decimal(function):
            self._outside.read_decimal_context()
        elif function is id or function is operator.is_ or function is operator.is_not:
            self._outside.sees_identity = True
            if function is id and self._outside.has_copies and self._analysis.is_watched:
                self._outside.refuse(
                    "id() would be that of a stand-in, since the function is traced with a copy of each object; "
                    "use `is`, or keep things by name or by position"
                )
        elif function is type and self._analysis.is_watched:
            self._call_of_type(arguments())
        elif function is locals:
            for each in list(self._frame.f_locals.values()):
                self._outside.read_whole(each)
        elif name in SEEDING:
            owner = getattr(function, "__self__", None)
            self.seeding(at, [owner] if sources.generator_state(owner) else sources.default_generators(function))
        elif name == "RandomState" and self._has_argument(at):
            self._outside.expect_unused_entropy()
        elif function is io.open:
            self._call_of_open(arguments())
        elif function is __import__:
            call = arguments()
            if call and call.ends and (module := sys.modules.get(self._analysis.peek(call.ends[0]))):
                self._outside.hold(module, module.__name__)
        elif source := sources.source_of(function):
            self._outside.take(source)
        elif sources.is_switch(function) and (call := arguments()) and not call.ends:
            self._outside.note((id(function), ()), lambda: Read(f"{name}()", lambda: repr(function())))

    def _result(self, call: Arguments | None, value: Any) -> None:
        if call:
            self._analysis.loaded(call.result, value, call.result)
        else:
            self._outside.read_whole(value)

    def call_of_getattr(self, call: Arguments | None, *, may_be_bound: bool) -> None:
        """Handles `getattr(owner, name)` and the like. A bound `__getattribute__` takes only the name."""
        outside = self._outside
        if not call or not call.ends:
            outside.read_unnamed_attributes()
            return
        ends = call.ends if not may_be_bound or len(call.ends) > 1 else [call.ends[0] - 1, *call.ends]
        name = "__dict__" if len(ends) == 1 else self._analysis.peek(ends[1]) if ends[1] == ends[0] + 1 else UNKNOWN

        def take(owner: Any) -> None:
            if type(owner) in WITHOUT_STATE:
                return
            if type(name) is not str:
                outside.read_all_attributes(owner)
            elif owner is UNKNOWN:
                self._analysis.attribute_of_any(call.result, name, if_absent=True)
            else:
                self._result(call, self._analysis.read_attribute(owner, name))
            if not issubclass(type(owner), SimpleNamespace):
                outside.read_whole(owner)

        if ends is call.ends and self._listing.instructions[ends[0]].kind in ("local", "cell", "global", "attribute"):
            self.takers[ends[0]] = take
        else:
            # The function may not have got hold of the owner until then.
            self.before_calls[call.result] = partial(take, UNKNOWN)

    def _call_of_setattr(self, call: Arguments | None) -> None:
        """Handles `setattr(owner, name, value)` and `delattr`."""
        if call and call.ends and self._is_own_local(call.ends[0]):
            return
        is_plain = call and len(call.ends) > 1 and call.ends[1] == call.ends[0] + 1
        name = self._analysis.peek(call.ends[1]) if call and is_plain else UNKNOWN
        self._outside.written_names.add(name if type(name) is str else UNKNOWN)

    def _is_own_local(self, at: int) -> bool:
        """Whether this loads a local variable that holds an object which the function has made."""
        value = self._analysis.peek(at) if self._listing.instructions[at].kind == "local" else UNKNOWN
        return value is not UNKNOWN and value not in self._outside

    def _measured(self, value: Any) -> None:
        if value in self._outside and (type(value) in PLAIN_CONTAINERS or is_array(value)):
            self._outside.read_length(value)
        elif type(value) is not tuple:
            self._outside.read_whole(value)

    def _call_of_type(self, call: Arguments | None) -> None:
        """Handles `type(value)`, which no stand-in can answer as the real value would."""
        value = UNKNOWN
        if call and len(call.ends) == 1:
            value, compared = self._analysis.peek(call.ends[0]), self._listing.compared_with(call.result)
            if not _REAL_TYPES.isdisjoint(compared):
                self.takers[call.ends[0]] = self._type_compared
            if value is UNKNOWN and self._outside.has_copies and "ndarray" in compared:
                self._outside.refuse(_TYPE_OF_STAND_IN)
        if tracing.graph and (value is UNKNOWN or type(value) is TracedNumber):
            tracing.graph.has_seen_stand_in = True

    def _type_compared(self, value: Any) -> None:
        if type(value) in (TracedArray, TracedNumber):
            self._outside.refuse(_TYPE_OF_STAND_IN)

    def _printed(self, value: Any) -> None:
        if not issubclass(type(value), io.IOBase):
            self._outside.read_whole(value)

    def seeding(self, at: int, generators: list[Any]) -> None:
        """Handles the `seed` that is loaded here. With no argument it takes the system's random numbers."""
        if self._has_argument(at):
            self._outside.seed(generators)
        elif generators:
            self._outside.take(sources.ENTROPY)

    def _has_argument(self, at: int) -> bool:
        """Whether the function that is loaded here is called with a first argument that is not None."""
        call = self._listing.arguments(at)
        return bool(call and call.ends and self._analysis.peek(call.ends[0]) is not None)

    def _call_of_open(self, call: Arguments | None) -> None:
        mode = self._analysis.peek(call.ends[1]) if call and len(call.ends) > 1 else None
        if type(mode) is str and mode.strip("bt") in ("w", "a", "x"):
            return
        self._outside.take(sources.FILE)

        def take(path: Any) -> None:
            if issubclass(type(path), str | PurePath):
                look = partial(sources.file_state, path)
                if read := self._outside.note(("file", str(path)), partial(Read, str(path), look)):
                    read.is_guarded = False

        if call and call.ends:
            self.takers[call.ends[0]] = take
