"""Points an error at the line of the user's function that caused it."""

import itertools
import linecache
import sys
import traceback
from types import FrameType

import numpy as np

from kernelcache.errors import TraceError
from kernelcache.jitting.tracing import advice

_LIBRARIES = frozenset({"kernelcache", "numpy", "cupy", "cupyx", "cupy_backends", "scipy", "torch"})


class OutOfBounds(TraceError, IndexError):
    """Raised for an index that is known to be out of range while tracing. NumPy raises IndexError for it."""


class BadValue(TraceError, ValueError):
    """Raised for an argument for which NumPy raises ValueError."""


class NoValue(TraceError):
    """Raised when a traced value is asked to become a Python number or a plain array."""


def current_line() -> str:
    """Returns file:number for the innermost frame of the user's code, or "" if there is none."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and _in_library(frame):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def located(cause: str, line: str, kind: type[TraceError] = TraceError) -> TraceError:
    """Makes a TraceError that gives `cause` and quotes the source at `line`, which is file:number."""
    file, _, number = line.rpartition(":")
    if not file:
        return kind(cause)
    return kind(f"{cause}\n  at {line}\n    {linecache.getline(file, int(number)).strip()}".rstrip())


def as_trace_error(error: Exception) -> TraceError | None:
    """Converts an error that tracing caused into a TraceError at the user's line.

    Returns None for an error that the function would also raise on plain NumPy arrays.
    """
    frames = list(traceback.walk_tb(error.__traceback__))
    own = [f"{frame.f_code.co_filename}:{number}" for frame, number in frames if not _in_library(frame)]
    line = own[-1] if own else current_line()
    cause = trace_error_behind(error)
    if isinstance(cause, NoValue) and (called := _library_frame([frame for frame, _ in frames])):
        return located(_needs_plain_values(called), line)
    if cause:
        return located(str(cause), line, type(cause) if isinstance(cause, OutOfBounds | BadValue) else TraceError)
    if "TracedArray" in str(error) or "TracedNumber" in str(error):
        instead = "write np.* calls, on torch tensors too" if "Tensor" in str(error) else advice.REWRITE
        return located(f"this call cannot take a traced value, so it cannot be traced; {instead} ({error})", line)
    if own and _in_library(frames[-1][0]) and not isinstance(error, ArithmeticError | Warning | MemoryError):
        return located(f"{error}", line, BadValue if isinstance(error, ValueError) else TraceError)
    return None


def trace_error_behind(error: Exception) -> TraceError | None:
    """Returns the error if it is a TraceError, or else the one that NumPy has wrapped in it, if any."""
    return next((each for each in (error, error.__cause__, error.__context__) if isinstance(each, TraceError)), None)


def users_frame(error: Exception) -> FrameType | None:
    """Returns the innermost frame of the user's code in an error's traceback."""
    own = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if not _in_library(frame)]
    return own[-1] if own else None


def _library_frame(frames: list[FrameType]) -> FrameType | None:
    """Returns the frame of the library function that the user's innermost frame called, if it is in Python."""
    for frame in list(itertools.takewhile(_in_library, reversed(frames)))[-1:]:
        if frame.f_globals["__name__"].partition(".")[0] != "kernelcache":
            return frame
    return None


def _needs_plain_values(frame: FrameType) -> str:
    """Words the refusal of a library's function that has tried to convert a traced value."""
    package = [part for part in frame.f_globals["__name__"].split(".") if not part.startswith("_")][:2]
    name = frame.f_code.co_name.rpartition(".")[2]
    for indexed in ("r_", "c_", "mgrid", "ogrid"):
        if frame.f_locals.get("self") is getattr(np, indexed):
            name = indexed
    if package[0] == "numpy" and hasattr(np, name):
        package = ["numpy"]
    function = ".".join([*package, name])
    first = frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None
    if package[0] == "numpy" and type(first) in (list, tuple):
        instead = advice.instead_of(name, "make it an array first, with np.stack([a, b])")
        return f"{function} cannot be traced on a list; {instead}"
    return f"{function} needs plain arrays or numbers, so it cannot be traced; {advice.instead_of(name)}"


def _in_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES
