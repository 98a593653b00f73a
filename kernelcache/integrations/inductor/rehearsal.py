"""The rule of a rehearsal: a graph is kept only if the stand-in GPU had no say in it.

Kernels need no rule, as each is keyed on its source. But Inductor also runs ops and benchmarks while it compiles, and
writes their results into the graph under a key that a real node would hit.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from kernelcache.errors import Cause, Uncacheable
from kernelcache.integrations.inductor.torch_state import TOOLCHAIN, is_compiled_here
from kernelcache.support import rehearsal
from kernelcache.support.gpu_profile import loaded_driver
from kernelcache.support.rehearsal import Note

# The versions that the rule has been tested on. Another may have further ways for a device to shape a graph.
_KNOWN_VERSIONS = ("2.11.", "2.13.", "2.14.", "2.16.")


class _Counts(NamedTuple):
    """What the stand-in has not done as a GPU would. See stand_in/native/counting.c."""

    skipped: int
    invented: int


class _Thread(threading.local):
    # The counts at the start of the compile that is under way.
    before: _Counts | None = None


_thread = _Thread()
# By Dynamo's context of a compile, which a backward graph that is compiled later has too.
_doubts: "WeakKeyDictionary[Any, str]" = WeakKeyDictionary()
# Torch remembers timings and facts in many places. So after the first, no graph of this process is known to be free.
_lasting_doubts: list[str] = []


@contextmanager
def watching() -> Iterator[None]:
    """Goes round a compile, and notes whether the stand-in has had a say in it."""
    if not rehearsal.card() or _thread.before:
        yield
        return
    _thread.before = _counts()
    try:
        yield
    finally:
        _look()
        _thread.before = None


def check_graph() -> None:
    """Raises Uncacheable unless the graph that is being compiled is what a real GPU would have given."""
    if reason := doubt():
        raise Uncacheable(reason, Cause.REHEARSED)


def doubt() -> str:
    """Says how the stand-in may have shaped the graph that is being compiled. It is "" outside a rehearsal."""
    if not rehearsal.card():
        return ""
    if not torch.__version__.startswith(_KNOWN_VERSIONS):
        return f"only kernels are kept from a rehearsal of {TOOLCHAIN}"
    if not is_compiled_here():
        return "TORCHINDUCTOR_FX_COMPILE_MODE has it compiled where the stand-in is not watched"
    _look()
    return _doubts.get(_context()) or next(iter(_lasting_doubts), "")


def add_doubt(reason: str) -> None:
    """Keeps the graphs of the compile that is under way from being stored."""
    _doubts.setdefault(_context(), reason)


def note_timing(what: str = "") -> None:
    """Notes that Inductor has wanted a timing. `what` names it for the report."""
    add_doubt(f"a timing decides {what or 'it'}")
    _lasting_doubts.append("it may rest on a timing that an earlier graph took")
    if what:
        rehearsal.note(Note.TUNING, what)


def take_the_first(original: Callable[..., None], self: Any, *arguments: Any, **options: Any) -> None:
    """Wraps a kernel's choice among its configs. Torch would drop the losers, which a later graph must carry too."""
    _note_kernel(self)
    self.launchers = self.launchers[:1]


def stay_put(original: Callable[..., Any], self: Any, launcher: Any, *arguments: Any, **options: Any) -> Any:
    """Wraps a kernel's search for a better config. Only timings can say which ones it would try."""
    _note_kernel(self)
    return launcher


def should_pad(original: Callable[..., Any], key: str) -> bool:
    """Wraps the lookup of whether padding a matrix product pays. `prewarm` has the kernels of both answers compiled."""
    # Torch remembers nothing of the answer, so later graphs are free of it.
    add_doubt("a timing decides whether to pad a matrix product")
    rehearsal.note(Note.TUNING, "whether to pad a matrix product")
    rehearsal.note(Note.PADDING)
    return rehearsal.PADDING_VARIABLE in os.environ


def format_on_the_cpu(original: Callable[..., None], self: Any, tensor: Any) -> None:
    """Wraps the choice of a tensor's format, which runs kernels. Inductor prints a graph's constants for its logs."""
    original(self, tensor.cpu() if type(tensor) is torch.Tensor and tensor.is_cuda else tensor)


def _note_kernel(kernel: Any) -> None:
    if _thread.before:
        add_doubt("a timing decides it")
    # One that is made only for a benchmark has a placeholder for its name.
    elif "." not in (name := kernel.inductor_meta.get("kernel_name", ".")):
        rehearsal.note(Note.TUNING, name)


def _look() -> None:
    if not (before := _thread.before):
        return
    now = _counts()
    if now.invented != before.invented:
        call = ctypes.c_char_p.in_dll(loaded_driver(), "stand_in_last_invented").value or b""
        add_doubt(f"its compile called {call.decode()}, which only a real GPU can answer")
        _lasting_doubts.append(f"it may rest on what {call.decode()} told an earlier graph")
    if now.skipped != before.skipped:
        add_doubt("its compile ran something on the GPU, or read a result from it")
    _thread.before = now


def _counts() -> _Counts:
    driver = loaded_driver()
    # A child of a rehearsal may have a CPU build of torch.
    return _Counts(
        *(ctypes.c_uint64.in_dll(driver, f"stand_in_{name}").value if driver else 0 for name in _Counts._fields)
    )


def _context() -> Any:
    # All compiles that Dynamo has not started count as one.
    return torch._guards.CompileContext.try_get() or torch
