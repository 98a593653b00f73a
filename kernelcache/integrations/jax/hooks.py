"""Sends JAX's compiles through the cache.

The seam is the call that hands a module to XLA. It lies below JAX's own persistent cache, so a folder that the user
gave JAX is filled as ever. JAX's key is weaker than ours, so that folder is read only for what we leave to JAX.
"""

import functools
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import jax
from jax._src import compiler, lib, xla_bridge

from kernelcache.cache.adapter import Adapter
from kernelcache.entries.entry import Entry
from kernelcache.entries.key import Key
from kernelcache.errors import Cause, Uncacheable
from kernelcache.integrations.jax import comparing, keys, registrations, serializing

ADAPTER = Adapter("jax")
# Those for which JAX itself trusts a serialized executable.
_PLATFORMS = ("cpu", "gpu", "tpu", "neuron")
_TRACING_EVENTS = ("/jax/core/compile/jaxpr_trace_duration", "/jax/core/compile/jaxpr_to_mlir_module_duration")
# The module for which this thread may now look in JAX's own folder.
_module: ContextVar[Any] = ContextVar("module", default=None)
# How long this thread's latest executable first took to compile, if it was a hit.
_seconds_saved = ContextVar("seconds_saved", default=0.0)


def install(library: ModuleType) -> None:
    """Wraps JAX's compile. Raises NotRecognised, and changes nothing, if this JAX is not as expected."""
    ADAPTER.wrap(
        (compiler, "backend_compile_and_load", _compile),
        (compiler, "compile_or_get_cached", _noting_the_module),
        (compiler, "_cache_read", _read_folder),
        (compiler, "_cache_write", _write_folder),
        (xla_bridge, "_init_backend", _start_backend),
        (lib._jax.LoadedExecutable, "serialize", serializing.serialize),
        (lib._jax.Client, "serialize_executable", serializing.serialize),
        *registrations.watched(),
        library=f"JAX {library.__version__}",
    )
    library.monitoring.register_event_duration_secs_listener(_note_tracing)


def _note_tracing(event: str, duration_secs: float, **_: object) -> None:
    if event in _TRACING_EVENTS:
        ADAPTER.traced(duration_secs)


def _compile(
    original: Callable[..., Any], backend: Any, module: Any, executable_devices: Any, options: Any, host_callbacks: Any
) -> Any:
    name = str(module.operation.attributes["sym_name"].value)
    _seconds_saved.set(0.0)

    @functools.cache
    def key() -> Key:
        _check_can_cache(backend, executable_devices, options)
        if host_callbacks:
            raise Uncacheable("it has host callbacks", Cause.NOT_STORABLE)
        if registrations.passes:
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
            raise Uncacheable(f"XLA cannot serialize it ({error})", Cause.NOT_STORABLE) from None
        # With these, `why` can say more of a computation than that its digest has changed.
        counts = sorted(Counter(each.name for each in registrations.operations_in(module)).items())
        return Entry(key(), binary, details={"operations": "\n".join(f"{kind}: {count}" for kind, count in counts)})

    def comparable(entry: Entry) -> dict[str, bytes] | None:
        # Elsewhere XLA chooses among kernels by timing them.
        if backend.platform != "cpu":
            return None
        binary = serializing.binary_of(entry)
        return comparing.parts_of(backend.deserialize_executable(binary, executable_devices, options), binary)

    build = functools.partial(original, backend, module, executable_devices, options, host_callbacks)
    return ADAPTER.run(name, key=key, load=load, build=build, save=save, comparable=comparable)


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
    reason = None
    with ADAPTER.guard():
        try:
            _check_can_cache(backend, executable_devices, compile_options)
            # With this setting the program has vouched for its partitioners.
            if jax.config.jax_remove_custom_partitioning_ptr_from_cache_key and _module.get() is not None:
                keys.digest_of(_module.get())
            if ADAPTER.keeps_nothing:
                raise Uncacheable("KERNELCACHE_DISABLE is set, and JAX's own folder had it", Cause.TURNED_OFF)
        except Uncacheable as refusal:
            reason = refusal
    if reason is None:
        return None, None
    found = original(module_name, cache_key, compile_options, backend, executable_devices, *rest, **options)
    if found[0] is not None:
        ADAPTER.bypass(module_name, reason)
    return found


def _write_folder(
    original: Callable[..., Any], cache_key: str, compile_time_secs: float, *rest: Any, **options: Any
) -> Any:
    """Offers a hit to JAX's own cache folder with the time of its first compile, as JAX keeps only the slow ones."""
    return original(cache_key, max(compile_time_secs, _seconds_saved.get()), *rest, **options)


def _start_backend(original: Callable[..., Any], platform: str) -> Any:
    with ADAPTER.guard():
        keys.note_start()
    return original(platform)


def _check_can_cache(backend: Any, devices: Any, options: Any) -> None:
    """Raises Uncacheable for a compile that cannot be cached here at all, and so keeps JAX's own folder."""
    config, profile = jax.config, options.executable_build_options.fdo_profile
    # The processes tune it together, so one that hit or waited would hang the others.
    if len({device.process_index for device in devices}) > 1:
        raise Uncacheable("it is compiled across processes", Cause.COLLECTIVE)
    if config.jax_enable_pgle or config.jax_compilation_cache_expect_pgle or profile:
        raise Uncacheable("it uses profile-guided optimization (PGLE)", Cause.UNSUPPORTED)
    # That file says nothing of how its kernels were built.
    if keys.option(options, "xla_gpu_kernel_cache_file"):
        raise Uncacheable("XLA takes compiled kernels from its xla_gpu_kernel_cache_file")
    if not config.jax_enable_compilation_cache:
        raise Uncacheable("jax_enable_compilation_cache is off", Cause.TURNED_OFF)
    if getattr(config, "jax_compilation_cache_check_contents", False):
        raise Uncacheable("jax_compilation_cache_check_contents asks for a new compile", Cause.TURNED_OFF)
    if type(backend).__name__ == "CompileOnlyPyClient":
        raise Uncacheable("it is compiled for devices that are not here", Cause.UNSUPPORTED)
    if backend.platform not in _PLATFORMS or not getattr(backend, "supports_executable_serialization", True):
        raise Uncacheable(f"the {backend.platform} back end cannot load a stored executable", Cause.NOT_STORABLE)
