"""A persistent cache of compiled GPU kernels. The names below are the whole public surface."""

import importlib as _importlib
import typing as _typing

from kernelcache.cache.cache import Cache, add_bundle
from kernelcache.entries.entry import Entry
from kernelcache.entries.key import Key
from kernelcache.errors import (
    ArgumentError,
    BundleError,
    CacheMissError,
    CompileError,
    DeviceError,
    KernelCacheError,
    PrewarmError,
    TraceError,
)
from kernelcache.events.counters import stats
from kernelcache.jitting.executable import Executable
from kernelcache.jitting.jitted import jit
from kernelcache.jitting.tracing.spec import Spec
from kernelcache.jitting.tracing.trace import constant
from kernelcache.support import forks as _forks
from kernelcache.support import preload as _preload

# A program that only uses `jit` does not pay for importing these.
_ON_FIRST_USE = {
    "compile_cuda": "compilers.compile_cuda",
    "install_cupy": "integrations.cupy",
    "load": "workflows.load",
    "prewarm": "workflows.prewarm",
}
if _typing.TYPE_CHECKING:
    from kernelcache.compilers.compile_cuda import compile_cuda
    from kernelcache.integrations.cupy import install_cupy
    from kernelcache.workflows.load import load
    from kernelcache.workflows.prewarm import prewarm
else:

    def __getattr__(name: str) -> object:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with _forks.no_fork():
            module = _importlib.import_module(f"{__name__}.{_ON_FIRST_USE[name]}")
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *_ON_FIRST_USE})


_preload.preload_if_needed()

__version__ = "0.2.0"

__all__ = [
    "ArgumentError",
    "BundleError",
    "Cache",
    "CacheMissError",
    "CompileError",
    "DeviceError",
    "Entry",
    "Executable",
    "KernelCacheError",
    "Key",
    "PrewarmError",
    "Spec",
    "TraceError",
    "add_bundle",
    "compile_cuda",
    "constant",
    "install_cupy",
    "jit",
    "load",
    "prewarm",
    "stats",
]
