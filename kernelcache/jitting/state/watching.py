"""Watches the Python code that runs during a trace, as a debugger would, to learn what it reads."""

import functools
import gc
import inspect
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

from kernelcache.jitting.state import sources
from kernelcache.jitting.state.authors import Author, author_of, author_of_class, is_watched
from kernelcache.jitting.state.bytecode import listing_of
from kernelcache.jitting.state.frames import Frame
from kernelcache.jitting.state.outside import Outside
from kernelcache.jitting.state.reads import Read
from kernelcache.jitting.tracing import blame
from kernelcache.jitting.tracing.nodes import tracing
from kernelcache.jitting.tracing.trace import constant, keep_constant
from kernelcache.support.job_signals import runs_a_handler

T = TypeVar("T")
Tracer = Callable[[FrameType, str, Any], Any]

# Looked up once, since most calls in a trace are of this author.
_KERNELCACHE = Author.KERNELCACHE
_UNWATCHED = "what could not be watched"
_CACHED_PROPERTY = functools.cached_property.__get__.__code__
# `Outside` knows where these look, and following them would read every attribute.
_TORCH_ATTRIBUTES = ("Module.__getattr__", "Module.__setattr__")
# Methods of a logger that can be asked again at each call.
_LOGGER_QUESTIONS = ("isEnabledFor", "getEffectiveLevel", "hasHandlers")


class Watch:
    """Python's trace function for one trace, on one thread."""

    def __init__(self, roots: dict[str, Any]) -> None:
        """`roots` names the function and its static arguments."""
        self._roots = roots
        self.outside = Outside(self._where)
        self._authors: dict[int, Author] = {}
        # The frames that are being followed, with the innermost last.
        self._running: list[tuple[FrameType, Frame, Author]] = []
        self._is_muted = False
        # A debugger's or a coverage tool's trace function.
        self._theirs: Any = None
        self._ours: Tracer = self._on_call

    def run(self, function: Callable[[], T]) -> T:
        """Returns `function()`, and watches all that this thread runs meanwhile."""
        with self._guarded():
            for name, root in self._roots.items():
                self.outside.hold(root, name)
                # What is in a static container is part of the signature.
                if not isinstance(root, list | dict | set):
                    self.outside.read_whole(root)
        self._theirs = sys.gettrace()
        # Python 3.12 reports instructions only if some frame has asked for them before this.
        sys._getframe().f_trace_opcodes = True
        try:
            sys.settrace(self._ours)
            return function()
        finally:
            # An interrupt in a trace function removes it, and a `breakpoint()` replaces it.
            if (current := sys.gettrace()) is self._ours or current is None:
                sys.settrace(self._theirs)
            if current is not self._ours:
                self.outside.taken.setdefault(_UNWATCHED, "")
            self._running.clear()

    def writes(self) -> list[Read]:
        """Returns the places that the function has set. Call it once, after the trace."""
        with self._guarded():
            return self.outside.writes()
        return []

    def _where(self) -> tuple[str, bool]:
        users = [frame for frame, _, author in self._running if is_watched(author)]
        line = f"{users[-1].f_code.co_filename}:{users[-1].f_lineno}" if users else ""
        return line, bool(self._running) and self._running[-1][2] is not Author.USER

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        """Keeps an error of the analysis from the function. Its trace then serves only the call that made it."""
        self.outside.taken.setdefault(f"{_UNWATCHED} ({error!r})", "")

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Tracer | None:
        theirs: Tracer | None = None
        if self._theirs:
            theirs = self._theirs(frame, event, argument)
            if sys.gettrace() is not self._ours:
                sys.settrace(self._ours)
        if self._is_muted:
            return theirs
        if (author := self._authors.get(id(frame.f_globals))) is None:
            author = self._authors[id(frame.f_globals)] = author_of(frame.f_globals)
        is_called_by_watched = self._running and self._running[-1][0] is frame.f_back
        if author is _KERNELCACHE:
            if runs_a_handler(frame):
                return self._muting(frame, theirs)
            if is_called_by_watched:
                self._enter_kernelcache(frame)
        elif is_called_by_watched or is_watched(author) or _is_jitted(frame):
            with self._guarded():
                return self._enter(frame, author, theirs)
        return theirs

    def _enter_kernelcache(self, frame: FrameType) -> None:
        analysis = self._running[-1][1]
        if analysis.is_guessing and frame.f_code.co_qualname.startswith("Traced"):
            analysis.afterwards, analysis.is_guessing = None, False
        elif frame.f_code is constant.__code__:
            self.outside.freeze(frame.f_locals["array"])

    def _enter(self, frame: FrameType, author: Author, theirs: Tracer | None) -> Tracer | None:
        code = frame.f_code
        if self._running and self._running[-1][1].is_guessing:
            _finish_instruction(self._running[-1][1])
        if author is Author.LIBRARY and code.co_qualname in _TORCH_ATTRIBUTES:
            return theirs
        if author is Author.QUIET or code is _CACHED_PROPERTY or code in self.outside.caches or _is_aside(frame):
            return self._muting(frame, theirs)
        if code.co_qualname == "Random.seed" and frame.f_locals.get("a", 0) is None:
            self.outside.take(sources.ENTROPY)
        if author is Author.LIBRARY and sources.waits_for_another_thread(frame):
            self.outside.take(sources.NATIVE)
        self._running.append((frame, Frame(frame, author, self.outside), author))
        self.outside.read_call(code)
        self._adopt_constants()
        frame.f_trace = following = self._following(self._running[-1][1], theirs)
        frame.f_trace_lines, frame.f_trace_opcodes = theirs is not None, True
        return following

    def _following(self, analysis: Frame, theirs: Tracer | None) -> Tracer:
        watched, kept = analysis.watched, self.outside.kept_constants

        def follow(frame: FrameType, event: str, argument: Any) -> Tracer:
            nonlocal theirs
            try:
                if analysis.afterwards:
                    _finish_instruction(analysis)
                if event == "opcode":
                    for at in watched.get(frame.f_lasti, ()):
                        analysis.step(at)
                elif event == "exception":
                    _note_error(argument[1])
                if kept:
                    self._adopt_constants()
            except Exception as error:
                self._give_up(error)
            if event == "return" and self._running and self._running[-1][1] is analysis:
                self._running.pop()
            if theirs and event != "opcode":
                theirs = theirs(frame, event, argument) or theirs
            return follow

        return follow

    def _muting(self, frame: FrameType, theirs: Tracer | None) -> Tracer:
        """Watches nothing until this frame returns."""

        def until_return(frame: FrameType, event: str, result: Any) -> Tracer:
            if event == "return":
                self._is_muted = False
                with self._guarded():
                    self._returned_unwatched(frame, result)
            if theirs:
                theirs(frame, event, result)
            return until_return

        self._is_muted, frame.f_trace_lines = True, theirs is not None
        return until_return

    def _returned_unwatched(self, frame: FrameType, result: Any) -> None:
        """Takes what a cache has just stored, or an import has found, as if it had been there before."""
        if frame.f_code is _CACHED_PROPERTY:
            owner, descriptor = frame.f_locals["instance"], frame.f_locals["self"]
            self.outside.read_whole(self.outside.read_attribute(owner, descriptor.attrname))
        elif frame.f_code in self.outside.caches:
            self.outside.read_cached(result, f"{frame.f_code.co_name}(...)")
        elif type(result) is type(sys):
            self.outside.hold(result, result.__name__)
        elif self._running and self._running[-1][0] is frame.f_back and author_of(frame.f_globals) is Author.QUIET:
            self._returned_from_a_tool(frame, result)

    def _returned_from_a_tool(self, frame: FrameType, result: Any) -> None:
        """Accounts for what a function learns from a tool for logging or debugging, whose reads were not watched."""
        (caller, _, author), code = self._running[-1], frame.f_code
        if issubclass(type(result), logging.Logger):
            self.outside.hold(result, "logger")
        elif code.co_name in _LOGGER_QUESTIONS and frame.f_globals is vars(logging):
            logger, *given = (frame.f_locals[name] for name in code.co_varnames[: code.co_argcount])
            ask = functools.partial(getattr(logger, code.co_name), *given)
            self.outside.note((id(logger), code, *given), lambda: Read(f"logger.{code.co_name}()", ask))
        elif result is not None and is_watched(author):
            is_the_tools = author_of_class(type(result)) is Author.QUIET
            if not is_the_tools and not listing_of(caller.f_code).discards_result(caller.f_lasti):
                self.outside.take(sources.TOOL)

    def _adopt_constants(self) -> None:
        while self.outside.kept_constants:
            keep_constant(self.outside.kept_constants.pop())


def _finish_instruction(analysis: Frame) -> None:
    work, analysis.afterwards, analysis.is_guessing = analysis.afterwards, None, False
    if work:
        work()


def _note_error(error: Exception) -> None:
    """Notes an error that a real value might not have caused, since the function may catch it."""
    is_unsupported = type(error) is TypeError and "TracedNumber" in str(error)
    if tracing.graph and (is_unsupported or blame.trace_error_behind(error)):
        tracing.graph.has_seen_stand_in = True


def _is_jitted(frame: FrameType) -> bool:
    """Whether a library's frame is that of the jitted callable itself, as with a torch.nn.Sequential."""
    return frame.f_back is not None and frame.f_back.f_code.co_qualname in ("_trace", "Jitted._call")


def _is_aside(frame: FrameType) -> bool:
    """Whether a frame is no part of what the function computes: a finalizer, a signal handler, or the console's."""
    code = frame.f_code
    if code.co_name == "__del__" or any(getattr(each, "__code__", None) is code for each in gc.callbacks):
        return True
    given = [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & inspect.CO_VARARGS:
        rest = frame.f_locals.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        given += rest if type(rest) is tuple else ()
    if code.co_name in ("write", "flush") and given and (given[0] is sys.stdout or given[0] is sys.stderr):
        return True
    return any(each is frame.f_back for each in given)
