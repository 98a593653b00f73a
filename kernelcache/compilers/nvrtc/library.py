"""Calls NVRTC.

Through ctypes and by path, not through cuda-bindings: the bindings use whichever NVRTC the process has
already loaded, which need not be the one that the key names.
"""

import ctypes
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from kernelcache.compilers.job import Built
from kernelcache.errors import CompileError
from kernelcache.support import forks
from kernelcache.support.imports import late

if TYPE_CHECKING:
    import glob
else:
    glob = late("glob")

# The name can reach the cubin's bytes, so it is the same for every program that is cached. Its folder does not
# exist, so an include that was not frozen into the recipe fails, rather than finds a file in the working directory.
PROGRAM_NAME = "[user]/kernel.cu"


class Input(NamedTuple):
    """All that NVRTC is given for one compile."""

    source: bytes
    options: tuple[str, ...]
    # An include of exactly one of these names finds it before any file.
    headers: Mapping[str, bytes] = {}
    name_expressions: tuple[str, ...] = ()
    name: str = PROGRAM_NAME


def version(path: str) -> str:
    """Loads the NVRTC at a path, and asks for its major and minor version."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    with forks.no_fork_for_long():
        _library(path).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


def compile_program(path: str, given: Input, output: str = "CUBIN") -> Built:
    """Compiles with the NVRTC at a path, or raises CompileError. `output` is CUBIN or PTX."""
    program = ctypes.c_void_p()
    # A child forked during a compile would hang in its own first one.
    with forks.no_fork_for_long():
        library = _library(path)
        headers = (len(given.headers), _strings(given.headers.values()), _strings(given.headers))
        _check(
            library, library.nvrtcCreateProgram(ctypes.byref(program), given.source, os.fsencode(given.name), *headers)
        )
        try:
            for expression in given.name_expressions:
                _check(library, library.nvrtcAddNameExpression(program, expression.encode()))
            status = library.nvrtcCompileProgram(program, len(given.options), _strings(given.options))
            log = _fetch(library, program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            _check(library, status, f" for {given.options[-1].partition('=')[2]}", log)
            if not (binary := _fetch(library, program, output)):
                raise CompileError(f"NVRTC makes no cubin with the options {' '.join(given.options)}")
            return Built(binary, log, {each: _lowered(library, program, each) for each in given.name_expressions})
        finally:
            library.nvrtcDestroyProgram(ctypes.byref(program))


def _strings(items: Iterable[str | bytes]) -> Any:
    encoded = list(map(os.fsencode, items))
    return (ctypes.c_char_p * len(encoded))(*encoded)


def _lowered(library: ctypes.CDLL, program: ctypes.c_void_p, expression: str) -> str:
    name = ctypes.c_char_p()
    _check(library, library.nvrtcGetLoweredName(program, expression.encode(), ctypes.byref(name)), f" on {expression}")
    return (name.value or b"").decode()


def _fetch(library: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    _check(library, library[f"nvrtcGet{what}Size"](program, ctypes.byref(size)))
    buffer = ctypes.create_string_buffer(size.value)
    if size.value:
        _check(library, library[f"nvrtcGet{what}"](program, buffer))
    return buffer.raw


def _check(library: ctypes.CDLL, status: int, detail: str = "", log: str = "") -> None:
    if status:
        raise CompileError(f"NVRTC failed{detail}: {library.nvrtcGetErrorString(status).decode()}", log)


@cache
def _library(path: str) -> ctypes.CDLL:
    # NVRTC opens its builtins by name, and not every build of it looks in its own folder.
    for builtins in glob.glob(os.path.join(glob.escape(os.path.dirname(path)), "libnvrtc-builtins.so.*")):
        with suppress(OSError):
            ctypes.CDLL(builtins)
    try:
        library = ctypes.CDLL(path)
    except OSError as error:
        raise CompileError(f"NVRTC cannot be loaded ({error}); install it again") from None
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library
