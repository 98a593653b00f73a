"""A persistent cache of compiled GPU kernels. The names below are the whole public surface."""

from kernelcache.cache.cache import Cache, add_bundle
from kernelcache.cache.counters import stats
from kernelcache.cache.entry import Entry
from kernelcache.cache.key import Key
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
from kernelcache.graph.spec import Spec
from kernelcache.graph.trace import constant
from kernelcache.integrations.cupy import install_cupy
from kernelcache.runtime.executable import Executable
from kernelcache.runtime.jit import jit
from kernelcache.runtime.prewarm import prewarm
from kernelcache.runtime.raw import compile_cuda, load

__version__ = "0.1.0"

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
