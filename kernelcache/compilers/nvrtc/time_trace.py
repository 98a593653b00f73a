"""Asks NVRTC which headers it read. It has no -M, but its time trace has an event for each."""

import json
import re
import tempfile
from collections.abc import Callable
from typing import Any

from kernelcache.compilers.job import Built
from kernelcache.compilers.nvrtc.toolchain import Nvrtc

# 12.8 writes a trace with no headers in it, and earlier versions refuse the option.
_FIRST_VERSION = (12, 9)
_EVENT = "Processing Header File"
# Every compile reads this one from memory, so a trace without it lists no headers.
_BUILT_IN = "__nv_nvrtc_builtin_header.h"


def can_list_headers(nvrtc: Nvrtc) -> bool:
    """Whether this NVRTC may list the headers that it read."""
    return tuple(map(int, re.findall(r"\d+", nvrtc.identity)[:2])) >= _FIRST_VERSION


def compile_and_list(nvrtc: Nvrtc, compile_with: Callable[[tuple[str, ...]], Built]) -> tuple[Built, list[str] | None]:
    """Calls `compile_with` with more options. Returns its result and the headers' paths, or None for no list.

    The paths are spelled as NVRTC opened them. A header that a guard or `#pragma once` skipped is not listed again.
    """
    if not can_list_headers(nvrtc):
        return compile_with(()), None
    try:
        scratch = tempfile.TemporaryDirectory(prefix=".kernelcache-trace-", ignore_cleanup_errors=True)
    except OSError:
        return compile_with(()), None
    with scratch as folder:
        return compile_with((f"--fdevice-time-trace={folder}/trace",)), _headers_in(f"{folder}/trace.json")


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
