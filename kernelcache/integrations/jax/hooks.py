"""Sends JAX's compiles through the cache.

The seam is the call that hands a module to XLA. It lies below JAX's own persistent cache, so a folder that the user
gave JAX is filled as ever. JAX's key is weaker than ours, so that folder is read only for what we leave to JAX.
"""

import functools
import importlib
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from kernelcache.cache.adapter import Adapter
from kernelcache.entries.entry import Entry
from kernelcache.entries.key import Key
from kernelcache.errors import NotRecognised, Uncacheable
from kernelcache.integrations.jax import comparing, keys, registrations, serializing

ORIGIN = "jax"
ADAPTER = Adapter(ORIGIN)
# Those for which JAX itself trusts a serialized executable.
_PLATFORMS = ("cpu", "gpu", "tpu", "neuron")
# The module for which this thread may now look in JAX's own folder.
_module: ContextVar[Any] = ContextVar("module", default=None)
# How long this thread's latest executable first took to compile, if it was a hit.
_seconds_saved = ContextVar("seconds_saved", default=0.0)


def install(jax: ModuleType) -> None:
    """Wraps JAX's compile. Raises NotRecognised, and changes nothing, if this JAX is not as expected."""
    library = f"JAX {jax.__version__}"
    compiler, binding, bridge = (
        importlib.import_module(f"jax._src.{name}") for name in ("compiler", "lib", "xla_bridge")
    )
    if missing := keys.missing_helpers() + serializing.missing_methods(binding._jax):
        raise NotRecognised(f"{missing[0]} of {library} is not recognised")
    ADAPTER.wrap(
        (compiler, "backend_compile_and_load", _compile),
        (compiler, "compile_or_get_cached", _noting_the_module),
        (compiler, "_cache_read", _read_folder),
        (bridge, "_init_backend", _start_backend),
        (compiler, "_cache_write", _write_folder),
        library=library,
    )
    serializing.install(binding._jax)
    registrations.install(jax, binding)


def _compile(
    original: Callable[..., Any], backend: Any, module: Any, executable_devices: Any, options: Any, host_callbacks: Any
) -> Any:
    name = str(module.operation.attributes["sym_name"].value)
    _seconds_saved.set(0.0)

    def key() -> Key:
        if reason := _why_left_to_jax(backend, executable_devices, options):
            raise Uncacheable(reason)
        if host_callbacks:
            raise Uncacheable("it has host callbacks")
        if registrations.has_python_passes():
            raise Uncacheable("a compiler pass that is written in Python has been registered")
        return keys.key_of(name, backend, module, executable_devices, options)

    def load(entry: Entry) -> Any:
        executable = backend.deserialize_executable(serializing.binary_of(entry), executable_devices, options)
        if backend.platform == "cpu":
            serializing.remember(executable, entry)
        _seconds_saved.set(entry.compile_seconds)
        return executable

    def save(executable: Any) -> Entry:
        try:
            binary = executable.serialize()
        except RuntimeError as error:
            raise Uncacheable(f"XLA cannot serialize it ({error})") from None
        return Entry(key_once(), binary, details={"operations": _operations(module)})

    def comparable(entry: Entry) -> dict[str, bytes] | None:
        # Elsewhere XLA chooses among kernels by timing them.
        if backend.platform != "cpu":
            return None
        binary = serializing.binary_of(entry)
        return comparing.parts_of(backend.deserialize_executable(binary, executable_devices, options), binary)

    key_once = functools.cache(key)
    build = functools.partial(original, backend, module, executable_devices, options, host_callbacks)
    return ADAPTER.run(name, key=key_once, load=load, build=build, save=save, comparable=comparable)


def _noting_the_module(original: Callable[..., Any], backend: Any, computation: Any, *rest: Any, **options: Any) -> Any:
    token = _module.set(computation)
    try:
        return original(backend, computation, *rest, **options)
    finally:
        _module.reset(token)


def _read_folder(
    original: Callable[..., Any],
    module_name: str,
    cache_key: str,
    compile_options: Any,
    backend: Any,
    executable_devices: Any,
    *rest: Any,
    **options: Any,
) -> Any:
    """Looks in JAX's own cache folder, but only for what kernelcache cannot hold."""
    reason = ""
    with ADAPTER.guard():
        reason = _why_folder_is_kept(backend, executable_devices, compile_options)
    if not reason:
        return None, None
    executable, seconds = original(
        module_name, cache_key, compile_options, backend, executable_devices, *rest, **options
    )
    if executable is not None:
        ADAPTER.bypass(module_name, reason)
    return executable, seconds


def _why_folder_is_kept(backend: Any, devices: Any, options: Any) -> str:
    if ADAPTER.keeps_nothing:
        return "KERNELCACHE_DISABLE is set, and JAX's own folder had it"
    # With this setting the program has vouched for its partitioners.
    is_vouched_for = importlib.import_module("jax").config.jax_remove_custom_partitioning_ptr_from_cache_key
    if is_vouched_for and _module.get() is not None and keys.calls_python(keys.text_of(_module.get())):
        return "the compiler calls back into Python for it"
    return _why_left_to_jax(backend, devices, options)


def _write_folder(
    original: Callable[..., Any], cache_key: str, compile_time_secs: float, *rest: Any, **options: Any
) -> Any:
    """Offers a hit to JAX's own cache folder with the time of its first compile, as JAX keeps only the slow ones."""
    return original(cache_key, max(compile_time_secs, _seconds_saved.get()), *rest, **options)


def _start_backend(original: Callable[..., Any], platform: str) -> Any:
    with ADAPTER.guard():
        keys.note_start()
    return original(platform)


def _why_left_to_jax(backend: Any, devices: Any, options: Any) -> str:
    """Says why a compile cannot be cached here at all, and so keeps JAX's own folder, or returns ""."""
    config = importlib.import_module("jax").config
    uses_profiles = config.jax_enable_pgle or config.jax_compilation_cache_expect_pgle
    reasons = {
        # The processes tune it together, so one that hit or waited would hang the others.
        "it is compiled across processes": len({device.process_index for device in devices}) > 1,
        "it uses profile-guided optimization (PGLE)": uses_profiles or options.executable_build_options.fdo_profile,
        "XLA takes compiled kernels from its xla_gpu_kernel_cache_file": keys.uses_kernel_file(options),
        "jax_enable_compilation_cache is off": not config.jax_enable_compilation_cache,
        "jax_compilation_cache_check_contents asks for a new compile": getattr(
            config, "jax_compilation_cache_check_contents", False
        ),
        "it is compiled for devices that are not here": type(backend).__name__ == "CompileOnlyPyClient",
        f"the {backend.platform} back end cannot load a stored executable": backend.platform not in _PLATFORMS
        or not getattr(backend, "supports_executable_serialization", True),
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


def _operations(module: Any) -> str:
    """Counts the operations of each kind, so that `why` can say more of a computation than that its digest changed."""
    advance, counts = importlib.import_module("jax._src.lib.mlir").ir.WalkResult.ADVANCE, Counter[str]()

    def count(operation: Any) -> Any:
        counts[operation.name] += 1
        return advance

    module.operation.walk(count)
    return "\n".join(f"{name}: {number}" for name, number in sorted(counts.items()))
