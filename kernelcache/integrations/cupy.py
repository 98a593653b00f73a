"""Sends CuPy's own kernels through the cache.

They all pass through `cupy.cuda.compiler._compile_module_with_cache`, which CuPy looks up at each call. It is
the last place that still sees the source, the options and the name expressions.
"""

import functools
import inspect
import os
from collections.abc import Callable, Iterator
from types import CodeType, ModuleType
from typing import Any

from kernelcache.cache.adapter import Adapter
from kernelcache.cache.cache import Cache
from kernelcache.compilers.compile_cuda import kernel_name
from kernelcache.compilers.gpu import import_cupy, refusable
from kernelcache.compilers.nvrtc.job import query_for_source
from kernelcache.compilers.nvrtc.obtaining import obtain_source
from kernelcache.compilers.nvrtc.options import parse_options
from kernelcache.compilers.nvrtc.snapshot import snapshot
from kernelcache.compilers.nvrtc.toolchain import cupy_major
from kernelcache.compilers.targets import stand_ins
from kernelcache.entries.entry import Entry
from kernelcache.errors import ArgumentError, CacheMissError, Cause, CompileError, LoadError, NotRecognised, Uncacheable
from kernelcache.headers.source import Options, Source, clean
from kernelcache.integrations import cupy_folder, registry
from kernelcache.support.job_signals import Passage

ORIGIN = "cupy"
_SEAM = "_compile_module_with_cache"
# The last two came with CuPy 14.3.
_PARAMETERS = (
    *("source", "options", "arch", "backend", "enable_cooperative_groups", "name_expressions", "log_stream", "jitify"),
    *("extra_source", "cache_dir", "to_ltoir", "use_bundled_headers", "use_toolkit_headers"),
)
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
_FAILED = "the adapter failed", Cause.ADAPTER_FAILED
_signature_of = functools.cache(inspect.signature)
# It has the cache that `install_cupy` was last given.
_adapter = Adapter(ORIGIN)


def install_cupy(*, cache: Cache | None = None) -> bool:
    """Sends CuPy's kernels through the cache from now on. Calling it again changes the cache.

    Returns False, and leaves CuPy as it is, if KERNELCACHE_ADAPTERS leaves it out, or with a warning if this
    version of CuPy is not recognised.
    """
    global _adapter
    _adapter, cupy = Adapter(ORIGIN, cache=cache), import_cupy()
    if not registry.is_on(ORIGIN):
        return False
    try:
        install(cupy)
    except NotRecognised as problem:
        _adapter.step_aside(problem)
        return False
    return True


def install(cupy: ModuleType) -> None:
    """Wraps CuPy's compile. Raises NotRecognised, and changes nothing, if this CuPy is not as expected."""
    compiler, library = cupy.cuda.compiler, f"CuPy {cupy.__version__}"
    if not cupy.__version__.startswith(("13.6.", "14.")) or _options_in_its_code(compiler) != set(_ALWAYS_ADDED):
        raise NotRecognised(f"{library} compiles in a way that is not recognised")
    seam = (compiler, _SEAM, functools.partial(_compile, cupy), _PARAMETERS)
    _adapter.wrap(seam, *cupy_folder.wrappers(compiler), library=library)


def _compile(cupy: Any, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    compiler, call = cupy.cuda.compiler, _signature_of(original).bind(*arguments, **options)
    call.apply_defaults()
    name, fault = "module", None
    with Passage():
        try:
            source = call.arguments["source"].encode(errors="surrogateescape")
            name = kernel_name(source, tuple(call.arguments["name_expressions"] or ()))
            if _adapter.is_closed:
                raise Uncacheable(*_FAILED)
            return _our_module(cupy, _adapter.cache, source, name, call.arguments)
        except CacheMissError:
            raise
        except Uncacheable as refusal:
            reason = refusal.with_traceback(None)
        except ArgumentError as error:
            reason = Uncacheable(str(error), Cause.UNSUPPORTED)
        except CompileError:
            # CuPy's own attempt raises CuPy's own exception.
            reason = Uncacheable("only CuPy can compile it", Cause.UNSUPPORTED)
        except Exception as error:
            reason, fault = Uncacheable(*_FAILED), error
    # Where kernelcache-cc has been put in front of nvcc, it proves, shares and counts the compile.
    is_wired = call.arguments["backend"] == "nvcc" and hasattr(compiler._run_cc, "__wrapped__")
    module = cupy_folder.compile_by_cupy(original, call, is_wired=is_wired)
    # Only now is it known that the fault was not the caller's or the driver's.
    if fault:
        _adapter.fail(fault)
    if not is_wired:
        _adapter.bypass(name, reason)
    return module


def _our_module(cupy: Any, cache: Cache, source: bytes, name: str, given: dict[str, Any]) -> Any:
    compiler = cupy.cuda.compiler
    options = parse_options(_options_below_the_seam(compiler, given))
    if reason := _why_not_handled(cupy, given, options):
        raise Uncacheable(reason, Cause.UNSUPPORTED)
    source, expressions = clean(source, name), tuple(given["name_expressions"] or ())
    target = f"sm_{given['arch'] or _current_architecture(compiler)}"

    wanted = query_for_source(target, cache.folder, name, ORIGIN)
    if not wanted.any_toolchain and not wanted.key.toolchain.startswith(f"nvrtc {cupy_major()}."):
        raise Uncacheable(f"CuPy is for CUDA {cupy_major()}, not {wanted.key.toolchain}", Cause.UNSUPPORTED)
    wanted = wanted._replace(other_targets=stand_ins(given["arch"], target))
    # CuPy compiles in an empty temporary folder, so nothing is beside the source.
    whole = Source(source, None, options, expressions)
    freeze = functools.partial(snapshot, source, None, options, expressions, cache.folder)

    modules = []

    def load(entry: Entry) -> None:
        module = compiler.function.Module()
        refusable(cupy, module.load, entry.binary)
        module._set_mapping(dict(entry.lowered_names) or None)
        modules.append(module)

    # A bypass is compiled here too, since CuPy's own cache would go on serving it after a header has changed.
    entry, is_new = obtain_source(cache, whole, freeze, wanted._replace(load=load))
    if is_new:
        if given["log_stream"] is not None:
            given["log_stream"].write(entry.log)
        try:
            load(entry)
        except LoadError as refusal:
            raise Uncacheable(f"the driver refuses a new build too ({refusal})", Cause.NOT_STORABLE) from None
    return modules[-1]


def _options_below_the_seam(compiler: Any, given: dict[str, Any]) -> tuple[str, ...]:
    """Returns the options as CuPy would give them to NVRTC. Up to 14.2, CuPy 14 adds include folders above the seam."""
    options = tuple(given["options"])
    if given.get("use_toolkit_headers"):
        options = compiler._core.add_runtime_include_dirs(options)
    options += (_ALWAYS_ADDED[0],)
    if given.get("use_bundled_headers"):
        options = compiler._core.add_cupy_include_dirs(options)
    if hasattr(compiler, "_get_extra_include_dir_opts"):
        options += tuple(compiler._get_extra_include_dir_opts())
    return (*options, _ALWAYS_ADDED[1])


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
    """Asks the device. CuPy's own query also asks NVRTC's version, which would map the library on a warm start."""
    try:
        return str(compiler.device.Device().compute_capability)
    except RuntimeError:
        return str(compiler._get_arch())


def _options_in_its_code(compiler: Any) -> set[str]:
    """Lists the options that CuPy may add to a compile that we take. A new one would not be in our key."""
    functions = [inspect.unwrap(getattr(compiler, name)) for name in _BELOW_THE_SEAM if hasattr(compiler, name)]
    texts = (text for function in functions for text in _strings(getattr(function, "__code__", ())))
    return {text for text in texts if text.startswith("-")} - _SOMETIMES_ADDED


def _strings(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType | tuple):
        for each in constant.co_consts if isinstance(constant, CodeType) else constant:
            yield from _strings(each)
