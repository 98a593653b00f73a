"""Tells which of cuda.core's keys do not cover their programs.

Its key has the source and the options. It lacks a header that NVRTC finds by an absolute path or in the working
directory, and the clock. A cache is given only the digest, so the function that makes it is watched.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import cuda.core
from cuda.core.utils import InMemoryProgramCache

from kernelcache.cache.adapter import Adapter
from kernelcache.compilers.nvrtc.options import parse_options
from kernelcache.compilers.nvrtc.snapshot import snapshot
from kernelcache.errors import NotRecognised, Uncacheable, describe
from kernelcache.headers.lexer import scan
from kernelcache.headers.source import clean
from kernelcache.support.imports import import_now
from kernelcache.support.job_signals import Passage

# It reads no file, unlike other options with "time" in their names.
_LINK_TIME = b"--dlink-time-opt"
# For each key that cuda.core has made: why it does not cover its program, or "".
_gaps: dict[bytes, str] = {}


@cache
def watch() -> None:
    """Has each key checked that `Program.compile` makes from now on. Raises NotRecognised."""
    keys = import_now("cuda.core.utils._program_cache")
    Adapter("cuda.core").wrap((keys, "make_program_cache_key", _make_key), library=f"cuda.core {cuda.core.__version__}")


def gap_in(key: bytes) -> str:
    """Says what a key leaves out, or returns "". One that the program made itself is the program's to get right."""
    if key not in _gaps and not _compile_is_watched():
        raise NotRecognised(f"cuda.core {cuda.core.__version__} makes its keys in a way that is not recognised")
    return _gaps.get(key, "")


def _make_key(original: Callable[..., bytes], *arguments: Any, **given: Any) -> bytes:
    key = original(*arguments, **given)
    if key not in _gaps:
        with Passage():
            try:
                _gaps[key] = _gap_in_program(**given)
            except Exception as error:
                _gaps[key] = f"its inputs cannot be checked ({describe(error)})"
    return key


def _gap_in_program(
    *, code: Any, code_type: str, options: Any, target_type: str, extra_digest: bytes | None = None, **_: object
) -> str:
    if code_type in ("ptx", "nvvm") or extra_digest is not None:
        return ""
    text = clean(code.encode(), "the source")
    if references := scan(text).references:
        return f"it asks for {os.fsdecode(references[0].name)}, and cuda.core's key has no headers in it"
    words = [os.fsdecode(word) for word in options.as_bytes("nvrtc", target_type) if word != _LINK_TIME]
    try:
        snapshot(text, None, parse_options(words), (), None)
    except Uncacheable as reason:
        return str(reason)
    return ""


class _Asked(Exception):
    """Ends a trial compile before it has begun."""


class _Trial(InMemoryProgramCache):  # type: ignore[misc]
    """A cache that only notes whether it is asked for a key that has been checked."""

    is_watched = False

    def get(self, key: bytes, default: None = None) -> None:
        """Raises _Asked."""
        self.is_watched = key in _gaps
        raise _Asked


@cache
def _compile_is_watched() -> bool:
    trial = _Trial()
    with suppress(_Asked):
        cuda.core.Program("", "c++", cuda.core.ProgramOptions(arch="sm_90")).compile("cubin", cache=trial)
    return trial.is_watched
