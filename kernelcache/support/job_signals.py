"""Brings what the job's signal handlers raise through our code, and back to the job.

A handler raises in whatever code is running. An alarm's TimeoutError is an OSError, so the cache and the libraries
under it would take it for a fault of the disk, and go on. While our code runs, each handler is therefore wrapped. Its
exception then travels inside one that no `except Exception` catches, as Ctrl-C's does.
"""

import _signal  # type: ignore[import-not-found]
import functools
import os
import threading
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from kernelcache.support.imports import late
from kernelcache.support.program import is_our_command

if TYPE_CHECKING:
    import ctypes
else:
    ctypes = late("ctypes")

P = ParamSpec("P")
R = TypeVar("R")
_Handler = Callable[[int, FrameType | None], object]

_NUMBERS = range(1, _signal.NSIG)
# More than any system's `struct sigaction` takes.
_ACTION_BYTES = 512


class Interrupted(BaseException):
    """Stands for a handler's exception, until the block ends."""


class Passage:
    """A `with` block that ends with any exception that one of the job's handlers has raised in it. It may not await.

    `absorbs` is given any other Exception that ends the block, and says whether that has been dealt with.
    """

    def __init__(self, absorbs: Callable[[Exception], bool] = lambda _: False) -> None:
        self._absorbs = absorbs
        # The process in which the block is under way, or 0. A child that is forked in it may never leave it.
        self._pid = 0
        self._raised: BaseException | None = None
        self._wrappers: list[_Wrapper] = []

    def __enter__(self) -> None:
        try:
            self._wrap()
            if self._wrappers:
                self._pid = os.getpid()
        except BaseException:
            self._unwrap()
            raise

    def __exit__(self, _: object, error: BaseException | None, __: object) -> Any:
        self._pid = 0
        raised, self._raised = self._raised, None
        try:
            self._unwrap()
        except BaseException:
            # A handler has raised meanwhile.
            self._unwrap()
            raise
        if raised is None:
            return isinstance(error, Exception) and self._absorbs(error)
        context = raised.__context__
        try:
            raise raised
        finally:
            # Its traceback should not tell of the one that stood for it.
            raised.__context__ = context
            # That traceback holds this frame. A cycle would keep a claim, and so its lock, until the next collection.
            del raised, context, error, __

    def _wrap(self) -> None:
        for number, handler in _jobs_handlers().items():
            self._wrappers.append(wrapper := _Wrapper(self, number, handler))
            _replace(number, handler, wrapper)

    def _unwrap(self) -> None:
        for wrapper in self._wrappers:
            _replace(wrapper.number, wrapper, wrapper.handler)
        self._wrappers.clear()


def passed_on(function: Callable[P, R]) -> Callable[P, R]:
    """Makes each call of a function a Passage."""

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> R:
        # With nothing left to do after the function, no interrupt can come between a claim and its `with` block.
        if not _jobs_handlers():
            return function(*arguments, **options)
        with Passage():
            try:
                return function(*arguments, **options)
            finally:
                # A traceback from the block's end would keep a claim among them, and so its lock.
                del arguments

    return call


class _Wrapper:
    """Stands for a handler. Outside its block it only calls that, since other code may have put it back."""

    def __init__(self, passage: Passage, number: int, handler: _Handler) -> None:
        self.passage, self.number = passage, number
        self.handler: _Handler = handler.handler if isinstance(handler, _Wrapper) else handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        passage = self.passage
        # A handler that this one interrupts is the job's code, and may catch what this one raises.
        if passage._pid != os.getpid() or _is_in_a_handler(frame):
            self.handler(number, frame)
            return
        try:
            self.handler(number, frame)
            # It may have set another.
            passage._wrap()
        except BaseException as error:
            passage._raised = error
            # To raise at the very start of `__exit__` would skip it.
            if frame and frame.f_code is Passage.__exit__.__code__:
                return
            if isinstance(error, Exception):
                raise Interrupted(type(error).__name__) from None
            raise


def _is_in_a_handler(frame: FrameType | None) -> bool:
    while frame and not runs_a_handler(frame):
        frame = frame.f_back
    return frame is not None


def runs_a_handler(frame: FrameType) -> bool:
    """Whether a frame is the one from which a wrapped handler is called."""
    return frame.f_code is _Wrapper.__call__.__code__


def _jobs_handlers() -> dict[int, _Handler]:
    """Returns by signal the handlers that could raise in this thread, and that no outer block has wrapped."""
    handlers = [*map(_signal.getsignal, _NUMBERS)]
    if [*filter(callable, handlers)] == [_signal.default_int_handler]:
        return {}
    if threading.get_ident() != threading.main_thread().ident or is_our_command() or not _sigaction():
        return {}
    return {number: handler for number, handler in zip(_NUMBERS, handlers) if callable(handler) and _is_bare(handler)}


def _is_bare(handler: _Handler) -> bool:
    is_wrapped = isinstance(handler, _Wrapper) and handler.passage._pid == os.getpid()
    return not is_wrapped and handler is not _signal.default_int_handler


def _replace(number: int, old: _Handler, new: _Handler) -> None:
    """Changes a signal's Python handler, unless it is no longer `old`, and leaves the system's action as it is.

    `signal.signal` also resets that. It would remove a native library's handler, and asyncio's SA_RESTART.
    """
    sigaction, action = _sigaction(), ctypes.create_string_buffer(_ACTION_BYTES)
    if sigaction(number, None, action) != 0 or _signal.getsignal(number) is not old:
        return
    try:
        # A signal may come just now, and its handler may reset itself, so that a second one kills the job.
        if (previous := _signal.signal(number, new)) is not old:
            _signal.signal(number, previous)
    finally:
        if _signal.getsignal(number) is new:
            sigaction(number, action, None)
            # The same, in the moment before that call.
            if (latest := _signal.getsignal(number)) is not new:
                _signal.signal(number, latest)


@functools.cache
def _sigaction() -> Any:
    """Returns the C library's function, or None if ctypes cannot be imported, as with no descriptor to spare."""
    try:
        # It keeps the GIL, which a busy thread could otherwise hold for milliseconds.
        return ctypes.PyDLL(None).sigaction
    except (ImportError, OSError) as error:
        if isinstance(error, TimeoutError):
            raise
        return None
