"""Asks NVRTC which headers it read. It has no -M, but its time trace has an event for each."""

import json
import os
import re
import resource
import tempfile
from collections.abc import Callable
from typing import Any

from kernelcache.compilers.job import Built
from kernelcache.compilers.nvrtc.helper_process import NvrtcInHelper
from kernelcache.compilers.nvrtc.toolchain import Nvrtc
from kernelcache.errors import CompileError

# 12.8 writes a trace with no headers in it, and earlier versions refuse the option.
_FIRST_VERSION = (12, 9)
_HEADER, _WRAPPING_UP, _FRONT_END = "Processing Header File", "Wrapping up translation unit", "CUDA C++ Front-End"
# Every compile reads this one first, from memory. A trace without it lacks other headers too.
_BUILT_IN = "__nv_nvrtc_builtin_header.h"
# A small CuTe kernel's trace takes 1 MB, and one with many templates far more.
_ROOM_BYTES = 512 << 20

# Compiles with an NVRTC and more options.
Compiler = Callable[[Nvrtc, tuple[str, ...]], Built]

# NVRTC loses track of its headers when a traced compile stops inside one, as at an #error, and sometimes when a header
# includes itself. Every later trace of that process then lacks headers, so these libraries run in a helper process.
_confused: set[str] = set()


def can_list_headers(nvrtc: Nvrtc) -> bool:
    """Whether this NVRTC may list the headers that it read."""
    return tuple(map(int, re.findall(r"\d+", nvrtc.identity)[:2])) >= _FIRST_VERSION


def compile_and_list(nvrtc: Nvrtc, target: str, compile_with: Compiler) -> tuple[Built, list[str] | None]:
    """Calls `compile_with`. Returns its result and the headers' paths, or None if there is no list.

    The paths are spelled as NVRTC opened them. A header that a guard or `#pragma once` skipped is not listed again.
    """
    if not can_list_headers(nvrtc):
        return compile_with(nvrtc, ()), None
    try:
        scratch = tempfile.TemporaryDirectory(prefix=".kernelcache-trace-", ignore_cleanup_errors=True)
    except OSError:
        return compile_with(nvrtc, ()), None
    chosen = NvrtcInHelper(*nvrtc) if nvrtc.path in _confused else nvrtc
    with scratch as folder:
        if not _has_room(folder):
            return compile_with(nvrtc, ()), None
        try:
            built = compile_with(chosen, (f"--fdevice-time-trace={folder}/trace",))
        except CompileError:
            # A compile that fails leaves no trace to tell by.
            if not _is_sound(nvrtc, target, f"{folder}/probe"):
                _confused.add(nvrtc.path)
            raise
        if (headers := _headers_in(f"{folder}/trace.json")) is None:
            _confused.add(nvrtc.path)
        return built, headers


def _has_room(folder: str) -> bool:
    """Whether a trace is sure to fit. NVRTC ends the process if it cannot write one."""
    limit, space = resource.getrlimit(resource.RLIMIT_FSIZE)[0], os.statvfs(folder)
    is_limited = limit != resource.RLIM_INFINITY and limit < _ROOM_BYTES
    return not is_limited and space.f_bavail * space.f_frsize >= _ROOM_BYTES


def _is_sound(nvrtc: Nvrtc, target: str, stem: str) -> bool:
    """Whether this process's NVRTC still lists a small program's headers."""
    if nvrtc.path in _confused:
        return False
    headers = {"outer.h": b"#include <inner.h>\n", "inner.h": b"", "last.h": b""}
    try:
        nvrtc.compile(b"#include <outer.h>\n#include <last.h>\n", (f"--fdevice-time-trace={stem}",), target, headers)
    except CompileError:
        return False
    return set(_headers_in(f"{stem}.json") or ()) == headers.keys()


def _headers_in(path: str) -> list[str] | None:
    """Reads a trace. Returns None unless it is sure to have every header."""
    headers: dict[str, None] = {}
    ends: dict[str, int] = {}

    def note(item: dict[str, Any]) -> object:
        # Each object is dropped as it is parsed, since templates make hundreds of thousands of events.
        if (name := item.get("name")) in (_HEADER, _FRONT_END, _WRAPPING_UP) and "ts" in item:
            ends[name] = max(ends.get(name, 0), item["ts"] + item["dur"])
            if name == _HEADER:
                headers[item["args"]] = None
        return item.get("detail")

    try:
        with open(path, encoding="utf-8", errors="surrogateescape") as file:
            json.load(file, object_hook=note, strict=False)
        # An event is written when it is closed, and the latest is closed first. So if the front end's own event was
        # closed in its turn, no header's was left open.
        is_whole = ends[_HEADER] <= ends[_WRAPPING_UP] <= ends[_FRONT_END]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    if not is_whole or _BUILT_IN not in headers or not all(isinstance(each, str) for each in headers):
        return None
    return [each for each in headers if each != _BUILT_IN]
