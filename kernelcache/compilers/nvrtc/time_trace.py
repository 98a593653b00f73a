"""Asks NVRTC which headers it read. It has no -M, but its time trace has an event for each."""

import json
import re
import tempfile
from collections.abc import Callable
from typing import Any

from kernelcache.compilers.job import Built
from kernelcache.compilers.nvrtc.helper_process import NvrtcInHelper
from kernelcache.compilers.nvrtc.toolchain import Nvrtc
from kernelcache.errors import CompileError

# 12.8 writes a trace with no headers in it, and earlier versions refuse the option.
_FIRST_VERSION = (12, 9)
_EVENT = "Processing Header File"
# Every compile reads this one first, from memory. A trace without it lacks other headers too.
_BUILT_IN = "__nv_nvrtc_builtin_header.h"
_STOPPED = "Compilation terminated"

# Compiles with an NVRTC and more options.
Compiler = Callable[[Nvrtc, tuple[str, ...]], Built]

# Once a traced compile has stopped inside a header, as at an #error, every later trace of that process lacks headers.
# These libraries, by path, are from then on run in a helper process.
_confused: set[str] = set()
# These gave no list even there.
_never_list: set[str] = set()


def can_list_headers(nvrtc: Nvrtc) -> bool:
    """Whether this NVRTC may list the headers that it read."""
    return tuple(map(int, re.findall(r"\d+", nvrtc.identity)[:2])) >= _FIRST_VERSION


def compile_and_list(nvrtc: Nvrtc, compile_with: Compiler) -> tuple[Built, list[str] | None]:
    """Calls `compile_with`. Returns its result and the headers' paths, or None if there is no list.

    The paths are spelled as NVRTC opened them. A header that a guard or `#pragma once` skipped is not listed again.
    """
    if not can_list_headers(nvrtc) or nvrtc.path in _never_list:
        return compile_with(nvrtc, ()), None
    try:
        scratch = tempfile.TemporaryDirectory(prefix=".kernelcache-trace-", ignore_cleanup_errors=True)
    except OSError:
        return compile_with(nvrtc, ()), None
    with scratch as folder:
        if nvrtc.path not in _confused:
            try:
                built, headers = _traced(nvrtc, compile_with, f"{folder}/here")
            except CompileError as error:
                if _STOPPED in error.log:
                    _confused.add(nvrtc.path)
                raise
            if headers is not None:
                return built, headers
            _confused.add(nvrtc.path)
        built, headers = _traced(NvrtcInHelper(*nvrtc), compile_with, f"{folder}/helper")
        if headers is None:
            _never_list.add(nvrtc.path)
        return built, headers


def _traced(nvrtc: Nvrtc, compile_with: Compiler, stem: str) -> tuple[Built, list[str] | None]:
    return compile_with(nvrtc, (f"--fdevice-time-trace={stem}",)), _headers_in(f"{stem}.json")


def _headers_in(path: str) -> list[str] | None:
    headers: dict[str, None] = {}

    def note(item: dict[str, Any]) -> object:
        # Each object is dropped as it is parsed, since templates make hundreds of thousands of events.
        if item.get("name") == _EVENT:
            headers[item["args"]] = None
        return item.get("detail")

    try:
        with open(path, encoding="utf-8", errors="surrogateescape") as file:
            json.load(file, object_hook=note, strict=False)
    except (OSError, ValueError, LookupError, TypeError):
        return None
    if _BUILT_IN not in headers or not all(isinstance(each, str) for each in headers):
        return None
    return [each for each in headers if each != _BUILT_IN]
