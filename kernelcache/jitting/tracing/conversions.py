"""Traces `np.asarray(x)`, `np.array([a, b])` and `np.float32(rate)`, which NumPy hands to no other array type.

NumPy itself is never changed. A function that fails at such a call is traced again, and for that time the name by
which the calling module knows NumPy is bound to a stand-in. That gives NumPy's own attributes to every other thread
and for every other use, so `dtype is np.float32` holds as before.
"""

import dis
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from types import CodeType, ModuleType
from typing import Any, TypeVar

import numpy as np

from kernelcache.jitting.tracing import blame
from kernelcache.jitting.tracing.dtypes import TYPES
from kernelcache.jitting.tracing.functions.creation import CONVERSIONS, holds_traced
from kernelcache.jitting.tracing.nodes import tracing
from kernelcache.jitting.tracing.tracer import call_function
from kernelcache.support import forks
from kernelcache.support.locks import Lock

R = TypeVar("R")

_SCALAR_TYPES = frozenset({*TYPES, "bool_", "int_", "intp", "single", "double", "half"})
_CONVERTERS = _SCALAR_TYPES.union(CONVERSIONS)
_rebinding = Lock()


class _StandIn(ModuleType):
    """NumPy, but for the conversions that a tracing thread calls."""

    def __init__(self) -> None:
        super().__init__("numpy")
        # How many traces need it.
        self._users = 0

    def __getattr__(self, name: str) -> Any:
        real = getattr(np, name)
        if name in _CONVERTERS and tracing.graph is not None:
            caller = sys._getframe(1)
            if _is_called_at_once(caller.f_code, caller.f_lasti):
                return partial(_convert, name, real)
        return real


def real_numpy(value: Any) -> Any:
    """Returns NumPy for its stand-in, and any other value as it is."""
    return np if type(value) is _StandIn else value


def with_traced_conversions(attempt: Callable[[], R]) -> R:
    """Returns `attempt()`, which is made again for each module in which a conversion of a traced value fails."""
    tried: list[dict[str, Any]] = []
    with ExitStack() as stand_ins:
        while True:
            try:
                return attempt()
            except Exception as error:
                frame = blame.users_frame(error) if isinstance(blame.trace_error_behind(error), blame.NoValue) else None
                if frame is None or _CONVERTERS.isdisjoint(frame.f_code.co_names):
                    raise
                if any(frame.f_globals is each for each in tried):
                    raise
                tried.append(frame.f_globals)
                for name, value in list(frame.f_globals.items()):
                    if value is np or type(value) is _StandIn:
                        stand_ins.enter_context(_standing_in(frame.f_globals, name))


@contextmanager
def _standing_in(scope: dict[str, Any], name: str) -> Iterator[None]:
    """Binds a global name to a stand-in, until the last of the threads that need it is done."""
    with forks.no_fork(), _rebinding:
        if type(scope[name]) is not _StandIn:
            scope[name] = _StandIn()
        stand_in = scope[name]
        stand_in._users += 1
    try:
        yield
    finally:
        with forks.no_fork(), _rebinding:
            stand_in._users -= 1
            if not stand_in._users and scope.get(name) is stand_in:
                scope[name] = np


@lru_cache(256)
def _is_called_at_once(code: CodeType, offset: int) -> bool:
    """Whether the attribute that an instruction loads is the function of a call, which starts at the same column.

    Under `-X no_debug_ranges` there are no columns. The answer is then no, and NumPy's own conversion is refused.
    """
    load, *later = (each for each in dis.get_instructions(code) if each.offset >= offset)
    # In `np.float32.mro()` the call starts there too.
    if None in _start_of(load) or later[0].opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return False
    return any(each.opname.startswith("CALL") and _start_of(each) == _start_of(load) for each in later)


def _start_of(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    return (instruction.positions.lineno, instruction.positions.col_offset) if instruction.positions else (None, None)


def _convert(name: str, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (args and holds_traced(args[0])):
        return real(*args, **kwargs)
    if name in _SCALAR_TYPES:
        return call_function(".scalar", *args, real, **kwargs)
    kwargs.pop("like", None)
    return call_function(name, *args, **kwargs)
