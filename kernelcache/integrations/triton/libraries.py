"""Tells which of the C libraries that Triton builds can be shared. Triton's digest has their source, and no header."""

import os
import re
import shutil
import sysconfig
from types import FrameType

import triton

from kernelcache.errors import Uncacheable

_BUILDER = "triton.runtime.build"
_SYSTEM_HEADER = re.compile(r"\s*<(Python|dlfcn|math|std\w+|string)\.h>")


def is_asked_by_builder(frame: FrameType) -> bool:
    """Whether a frame is of Triton's function that builds a library. Other programs keep files in its folder too."""
    return frame.f_globals.get("__name__") == _BUILDER


def check_all_is_known(builder: FrameType) -> None:
    """Raises Uncacheable unless a library is one of Triton's own back ends', or is made from its source alone."""
    if triton.knobs.build.impl:
        raise Uncacheable("triton.knobs.build.impl builds it")
    caller: FrameType | None = builder
    while caller is not None and is_asked_by_builder(caller):
        caller = caller.f_back
    if caller is not None and caller.f_globals.get("__name__", "").startswith("triton.backends."):
        return
    variables = builder.f_locals
    source = variables["src"] if isinstance(variables["src"], str) else variables["src"].decode(errors="replace")
    if any(variables.get(name) for name in ("include_dirs", "libraries", "ccflags")) or not all(
        map(_SYSTEM_HEADER.match, re.split(r"include|incbin|embed", source, flags=re.IGNORECASE)[1:])
    ):
        raise Uncacheable("it is built with headers, libraries or flags of its own")


def can_be_built() -> bool:
    """Whether this node has a C compiler and Python's headers. An image may have Triton's folder instead."""
    has_compiler = any(shutil.which(name) for name in ([os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]))
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    return has_compiler and os.path.isfile(os.path.join(sysconfig.get_path("include", scheme), "Python.h"))
