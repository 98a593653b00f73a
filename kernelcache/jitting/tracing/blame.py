"""Points an error at the line of the user's function that caused it."""

import linecache
import sys
import traceback
from types import FrameType

from kernelcache.errors import TraceError

_LIBRARIES = frozenset({"kernelcache", "numpy", "cupy", "cupyx", "cupy_backends", "scipy", "torch"})


def current_line() -> str:
    """Returns file:number for the innermost frame of the user's code, or "" if there is none."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and _in_library(frame):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def located(cause: str, line: str) -> TraceError:
    """Makes a TraceError that gives `cause` and quotes the source at `line`, which is file:number."""
    file, _, number = line.rpartition(":")
    if not file:
        return TraceError(cause)
    return TraceError(f"{cause}\n  at {line}\n    {linecache.getline(file, int(number)).strip()}".rstrip())


def location_in(error: Exception) -> str:
    """Returns the lines that `located` has added to an error's message, or "" if there are none."""
    return "".join(str(error).partition("\n  at ")[1:]) if isinstance(error, TraceError) else ""


def as_trace_error(error: Exception) -> TraceError | None:
    """Converts an error that tracing caused into a TraceError at the user's line.

    Returns None for an error that the function would also raise on plain NumPy arrays.
    """
    frames = list(traceback.walk_tb(error.__traceback__))
    own = [f"{frame.f_code.co_filename}:{number}" for frame, number in frames if not _in_library(frame)]
    line = own[-1] if own else current_line()
    # NumPy wraps what a conversion raises in an error of its own.
    for link in (error, error.__cause__, error.__context__):
        if isinstance(link, TraceError):
            return located(str(link), line)
    if "TracedArray" in str(error) or "TracedNumber" in str(error):
        advice = "; write np.* calls, on torch tensors too" if "Tensor" in str(error) else ""
        return located(f"this call cannot take a traced value, so it cannot be traced{advice} ({error})", line)
    if own and _in_library(frames[-1][0]) and not isinstance(error, ArithmeticError | Warning | MemoryError):
        return located(f"{error}", line)
    return None


def _in_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES
