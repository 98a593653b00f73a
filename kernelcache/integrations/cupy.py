"""Sends CuPy's own kernels through the cache.

They all pass through `cupy.cuda.compiler._compile_module_with_cache`, which CuPy looks up at each call. It is
the last place that still sees the source, the options and the name expressions.
"""

import functools
import inspect
import os
from collections.abc import Iterator
from types import CodeType
from typing import Any

from kernelcache.cache.cache import Cache, check_cache, tiers_of
from kernelcache.cache.loading import NoBuildLoads, Obtained, load_or_rebuild
from kernelcache.cache.tiers import Request, Tiers
from kernelcache.compilers.compile_cuda import compile_in_place, kernel_name
from kernelcache.compilers.gpu import import_cupy, refusable
from kernelcache.compilers.nvrtc.job import make_source_job
from kernelcache.compilers.nvrtc.options import Options, parse_options
from kernelcache.compilers.nvrtc.snapshot import Unknowable, snapshot
from kernelcache.compilers.nvrtc.text import clean
from kernelcache.compilers.nvrtc.toolchain import cupy_major
from kernelcache.compilers.targets import stand_ins
from kernelcache.entries.entry import Entry
from kernelcache.errors import ArgumentError, CompileError
from kernelcache.support.log import warn_once

_SEAM = "_compile_module_with_cache"
_NEEDED = {
    "source",
    "options",
    "arch",
    "backend",
    "enable_cooperative_groups",
    "name_expressions",
    "log_stream",
    "jitify",
}
_HARMLESS = {"extra_source", "cache_dir", "to_ltoir"}
# The options that CuPy always adds below the seam, and those that it adds only in cases that are left to it.
_ALWAYS_ADDED = ("-ftz=true", "--device-as-default-execution-space")
_SOMETIMES_ADDED = {
    "-dlto",
    "--device-c",
    "--device-debug",
    "--generate-line-info",
    "-DCUPY_USE_JITIFY",
    "--pch",
    "-arch=compute_",
}
_BELOW_THE_SEAM = (_SEAM, "_compile_with_cache_cuda", "compile_using_nvrtc", "_compile_using_nvrtc_no_warning")
_VARIABLES = ("CUPY_CACHE_IN_MEMORY", "CUPY_CACHE_SAVE_CUDA_SOURCE", "CUPY_CUDA_COMPILE_WITH_DEBUG")


def install_cupy(*, cache: Cache | None = None) -> bool:
    """From now on, CuPy's kernels are looked up and stored in the cache. Calling it again changes the cache.

    Returns False, with a warning, if this version of CuPy is not recognised; CuPy is then left as it is.
    """
    check_cache(cache)
    cupy = import_cupy()
    compiler = cupy.cuda.compiler
    original: Any = inspect.unwrap(getattr(compiler, _SEAM, len), stop=lambda each: not hasattr(each, "is_kernelcache"))
    if not _is_recognised(cupy, original):
        warn_once(
            "cupy", f"CuPy {cupy.__version__} compiles in a way that is not recognised, so it keeps its own cache."
        )
        return False
    signature = inspect.signature(original)

    @functools.wraps(original)
    def compile_module(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        tiers, given = tiers_of(cache), call.arguments
        source = given["source"].encode(errors="surrogateescape")
        name = kernel_name(source, tuple(given["name_expressions"] or ()))
        try:
            return _our_module(cupy, tiers, source, name, given)
        except (_LeftToCupy, ArgumentError) as unhandled:
            reason = str(unhandled)
        except CompileError:
            # CuPy's own attempt raises CuPy's own exception.
            reason = "only CuPy can compile it"
        module = original(*args, **kwargs)
        tiers.bypass(name, reason)
        return module

    compile_module.is_kernelcache = True  # type: ignore[attr-defined]
    setattr(compiler, _SEAM, compile_module)
    return True


class _LeftToCupy(Exception):
    """The message says why."""


def _our_module(cupy: Any, tiers: Tiers, source: bytes, name: str, given: dict[str, Any]) -> Any:
    compiler = cupy.cuda.compiler
    # CuPy 13 adds the toolkit's include folders below the seam; CuPy 14, above it.
    late = compiler._get_extra_include_dir_opts() if hasattr(compiler, "_get_extra_include_dir_opts") else ()
    options = parse_options((*given["options"], _ALWAYS_ADDED[0], *late, _ALWAYS_ADDED[1]))
    if reason := _why_not_handled(cupy, given, options):
        raise _LeftToCupy(reason)
    source, expressions = clean(source, name), tuple(given["name_expressions"] or ())
    target = f"sm_{given['arch'] or _current_architecture(compiler)}"

    def obtain(rejected: tuple[Entry, ...]) -> Obtained:
        try:
            # CuPy compiles in an empty temporary folder, so nothing is beside the source.
            job = make_source_job(snapshot(source, None, options, expressions, tiers.folder), target, tiers.folder)
            if job.can_build and not job.key.toolchain.startswith(f"nvrtc {cupy_major()}."):
                raise _LeftToCupy(f"CuPy was built for CUDA {cupy_major()}, and there is only {job.key.toolchain}")
            request = Request(job.key, name, {}, not job.can_build, rejected, stand_ins(given["arch"], target))
            return tiers.obtain(request, lambda: job.build(name, {}))
        except Unknowable as unknowable:
            # CuPy's own cache would go on serving it after a header has changed.
            return compile_in_place(source, None, options, expressions, target, name, tiers, str(unknowable)), True

    def obtain_and_log(rejected: tuple[Entry, ...]) -> Obtained:
        entry, compiled = obtain(rejected)
        if compiled and given["log_stream"] is not None:
            given["log_stream"].write(entry.log)
        return entry, compiled

    def load(entry: Entry) -> Any:
        module = compiler.function.Module()
        refusable(cupy, module.load, entry.binary)
        module._set_mapping(dict(entry.lowered_names) or None)
        return module

    try:
        return load_or_rebuild(obtain_and_log(()), load, obtain_and_log, tiers, "this GPU")
    except NoBuildLoads as refusal:
        raise _LeftToCupy(f"the driver refuses a new build too ({refusal})") from None


def _why_not_handled(cupy: Any, given: dict[str, Any], options: Options) -> str:
    compiler = cupy.cuda.compiler
    backend = getattr(compiler, "_kernel_cache_backend", None)
    reasons = {
        "HIP": cupy.cuda.runtime.is_hip,
        f"the {given['backend']} back end": given["backend"] != "nvrtc",
        "jitify": given["jitify"] or "-DCUPY_USE_JITIFY" in given["options"],
        "relocatable code": compiler._is_cudadevrt_needed(given["options"])
        or (given["enable_cooperative_groups"] and cupy.__version__.startswith("13.")),
        "LTO IR": given.get("to_ltoir"),
        "PTX": compiler._use_ptx,
        "precompiled headers": getattr(compiler, "_use_pch", False),
        "an architecture of its own": options.architectures,
        "a cache of its own": given.get("cache_dir")
        or (backend and type(backend) is not compiler._DiskKernelCacheBackend),
        # No key can cover the C library's headers, and compiling every ufunc in every process would be worse.
        "the system's headers": "/usr/include" in map(os.path.normpath, options.include_dirs),
        **{name: name in os.environ and compiler._get_bool_env_variable(name, False) for name in _VARIABLES},
    }
    return next((f"it uses {what}" for what, holds in reasons.items() if holds), "")


def _current_architecture(compiler: Any) -> str:
    """CuPy's own query also asks NVRTC for its version, which would map the library on a warm start."""
    try:
        return str(compiler.device.Device().compute_capability)
    except RuntimeError:
        return str(compiler._get_arch())


def _is_recognised(cupy: Any, original: Any) -> bool:
    """A new parameter or option at or below the seam could change binaries in a way that our key does not show."""
    compiler = cupy.cuda.compiler
    if not cupy.__version__.startswith(("13.6.", "14.")) or not inspect.isfunction(original):
        return False
    if not _NEEDED <= set(inspect.signature(original).parameters) <= _NEEDED | _HARMLESS:
        return False
    if not all(hasattr(compiler, name) for name in ("_use_ptx", "_is_cudadevrt_needed", "_get_bool_env_variable")):
        return False
    functions = [inspect.unwrap(getattr(compiler, name)) for name in _BELOW_THE_SEAM if hasattr(compiler, name)]
    added = {
        text for function in functions for text in _strings(getattr(function, "__code__", ())) if text.startswith("-")
    }
    return added - _SOMETIMES_ADDED == set(_ALWAYS_ADDED)


def _strings(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType | tuple):
        for each in constant.co_consts if isinstance(constant, CodeType) else constant:
            yield from _strings(each)
