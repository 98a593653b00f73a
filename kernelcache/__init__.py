"""A persistent cache of compiled GPU kernels. The names below are the whole public surface."""

# ruff: noqa: E402

# `signal` takes milliseconds to import.
import _signal  # type: ignore[import-not-found]

# In our own commands, Ctrl-C during the imports ends the process with no traceback. It waits until that is settled.
_mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGINT])
try:
    from kernelcache.support.program import is_our_command as _is_our_command

    if _is_our_command() and _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler:
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
finally:
    _signal.pthread_sigmask(_signal.SIG_SETMASK, _mask)

import typing as _typing

from kernelcache.errors import (
    ArgumentError,
    BundleError,
    CacheMissError,
    Cause,
    CompileError,
    DeviceError,
    KernelCacheError,
    LoadError,
    NotRecognised,
    PrewarmError,
    TraceError,
    Uncacheable,
)
from kernelcache.support import imports as _imports

# Our own commands import only what they use, since a job or a build waits for them.
if not _is_our_command():
    from kernelcache.cache.cache import Cache, add_bundle
    from kernelcache.cache.claim import Claim
    from kernelcache.cache.query import Query
    from kernelcache.entries.entry import Entry, Recipe
    from kernelcache.entries.key import Key
    from kernelcache.events.counters import Stats, stats

# The import of kernelcache loads none of these, nor NumPy, until a program asks for one.
if _typing.TYPE_CHECKING:
    from kernelcache.cache.adapter import Adapter
    from kernelcache.compilers.compile_cuda import compile_cuda
    from kernelcache.headers.input_files import InputFiles
    from kernelcache.integrations.cupy import install_cupy
    from kernelcache.integrations.installing import install
    from kernelcache.jitting.executable import Executable
    from kernelcache.jitting.jitted import Jitted, jit
    from kernelcache.jitting.tracing.spec import Spec
    from kernelcache.jitting.tracing.trace import constant
    from kernelcache.workflows.conformance import check_adapter
    from kernelcache.workflows.prewarming.load import Module, load
    from kernelcache.workflows.prewarming.prewarm import Report, prewarm
else:
    _ON_FIRST_USE = {
        name: _imports.late(f"{__name__}.{module}")
        for module, names in {
            "cache.adapter": ["Adapter"],
            "cache.query": ["Query"],
            "cache.cache": ["Cache", "add_bundle"],
            "cache.claim": ["Claim"],
            "entries.entry": ["Entry", "Recipe"],
            "entries.key": ["Key"],
            "events.counters": ["Stats", "stats"],
            "compilers.compile_cuda": ["compile_cuda"],
            "headers.input_files": ["InputFiles"],
            "integrations.cupy": ["install_cupy"],
            "integrations.installing": ["install"],
            "jitting.executable": ["Executable"],
            "jitting.jitted": ["Jitted", "jit"],
            "jitting.tracing.spec": ["Spec"],
            "jitting.tracing.trace": ["constant"],
            "workflows.conformance": ["check_adapter"],
            "workflows.prewarming.load": ["Module", "load"],
            "workflows.prewarming.prewarm": ["Report", "prewarm"],
        }.items()
        for name in names
    }

    def __getattr__(name: str) -> object:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, getattr(_ON_FIRST_USE[name], name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *_ON_FIRST_USE})


_imports.import_all_before_root_is_dropped()

__version__ = "0.4.0"

__all__ = [
    "Adapter",
    "ArgumentError",
    "BundleError",
    "Cache",
    "CacheMissError",
    "Cause",
    "Claim",
    "CompileError",
    "DeviceError",
    "Entry",
    "Executable",
    "InputFiles",
    "Jitted",
    "KernelCacheError",
    "Key",
    "LoadError",
    "Module",
    "NotRecognised",
    "PrewarmError",
    "Query",
    "Recipe",
    "Report",
    "Spec",
    "Stats",
    "TraceError",
    "Uncacheable",
    "add_bundle",
    "check_adapter",
    "compile_cuda",
    "constant",
    "install",
    "install_cupy",
    "jit",
    "load",
    "prewarm",
    "stats",
]
