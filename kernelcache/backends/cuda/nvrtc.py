"""Calls NVRTC.

Through ctypes and by path, not through cuda-bindings: the bindings use whichever NVRTC the process has
already loaded, which need not be the one that the key names.
"""

import ctypes
import glob
import os
from contextlib import suppress
from functools import cache

from kernelcache.backends.base import Built
from kernelcache.cache import forks
from kernelcache.errors import CompileError

# The name can reach the cubin's bytes, so it is the same for every program.
_PROGRAM_NAME = b"kernel.cu"


def version(path: str) -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    with forks.no_fork():
        _library(path).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


def compile_cubin(path: str, source: str, options: tuple[str, ...]) -> Built:
    return _compile(path, source, options, "CUBIN")


def compile_ptx(path: str, source: str, options: tuple[str, ...]) -> Built:
    return _compile(path, source, options, "PTX")


def _compile(path: str, source: str, options: tuple[str, ...], output: str) -> Built:
    program = ctypes.c_void_p()
    # A child forked during a compile would hang in its own first one.
    with forks.no_fork():
        library = _library(path)
        _check(
            library, library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), _PROGRAM_NAME, 0, None, None)
        )
        try:
            words = (ctypes.c_char_p * len(options))(*[option.encode() for option in options])
            status = library.nvrtcCompileProgram(program, len(options), words)
            log = _fetch(library, program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            _check(library, status, f" with {' '.join(options)}", log)
            return Built(_fetch(library, program, output), log)
        finally:
            library.nvrtcDestroyProgram(ctypes.byref(program))


def _fetch(library: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    _check(library, library[f"nvrtcGet{what}Size"](program, ctypes.byref(size)))
    buffer = ctypes.create_string_buffer(size.value)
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
