"""Sends JAX's compiles through the cache.

The seam is the call that hands a module to XLA. It lies below JAX's own persistent cache, so a folder that the user
gave JAX is asked first and filled as ever, and nothing that was found under JAX's weaker key is passed on as ours.
"""

import functools
import importlib
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from kernelcache.cache.claim import Claim
from kernelcache.cache.client import client_of
from kernelcache.entries.entry import Entry
from kernelcache.entries.key import Key
from kernelcache.events import recording
from kernelcache.integrations.common import Uncacheable, load_or_compile
from kernelcache.integrations.jax import keys, serializing
from kernelcache.integrations.registry import NotRecognised
from kernelcache.integrations.seams import Seam, wrap_all

ORIGIN = "jax"
# Those for which JAX itself trusts a serialized executable.
_PLATFORMS = ("cpu", "gpu", "tpu", "neuron")
# The registrations of compiler passes that are written in Python.
_python_passes: list[str] = []
# How long this thread's latest executable first took to compile, if it was a hit.
_seconds_saved = ContextVar("seconds_saved", default=0.0)


def install(jax: ModuleType) -> None:
    """Wraps JAX's compile. Raises NotRecognised, and changes nothing, if this JAX is not as expected."""
    library = f"JAX {jax.__version__}"
    compiler, binding = (importlib.import_module(f"jax._src.{name}") for name in ("compiler", "lib"))
    if missing := keys.missing_helpers() + serializing.missing_methods(binding._jax):
        raise NotRecognised(f"{missing[0]} of {library} is not recognised")
    wrap_all(
        library,
        Seam(compiler, "backend_compile_and_load", _compile),
        Seam(compiler, "_cache_read", _read_folder),
        Seam(compiler, "_cache_write", _write_folder),
    )
    serializing.install(binding._jax)
    for name in ("register_xla_transform", "register_xla_transform_c_api"):
        # Releases before 0.10.2 have no such passes.
        if register := getattr(getattr(binding, "_xla", None), name, None):
            setattr(binding._xla, name, functools.partial(_register_pass, name, register))


def _compile(
    original: Callable[..., Any], backend: Any, module: Any, executable_devices: Any, options: Any, host_callbacks: Any
) -> Any:
    name = str(module.operation.attributes["sym_name"].value)
    _seconds_saved.set(0.0)

    def key() -> Key:
        if reason := _why_left_to_jax(backend, executable_devices, options, host_callbacks):
            raise Uncacheable(reason)
        return keys.key_of(name, backend, module, executable_devices, options)

    def load(entry: Entry) -> Any:
        executable = backend.deserialize_executable(serializing.binary_of(entry), executable_devices, options)
        if backend.platform == "cpu":
            serializing.remember(executable, entry)
        _seconds_saved.set(entry.compile_seconds)
        return executable

    def publish(claim: Claim, executable: Any) -> None:
        try:
            binary = executable.serialize()
        except RuntimeError as error:
            raise Uncacheable(f"XLA cannot serialize it ({error})") from None
        claim.publish(Entry(key_once(), binary, details={"operations": _operations(module)}))

    key_once = functools.cache(key)
    build = functools.partial(original, backend, module, executable_devices, options, host_callbacks)
    return load_or_compile(name, ORIGIN, key=key_once, load=load, build=build, publish=publish)


def _read_folder(original: Callable[..., Any], module_name: str, cache_key: str, *rest: Any, **options: Any) -> Any:
    """Looks in JAX's own cache folder, unless a bundle is being recorded, which would then lack what is found there."""
    if recording.is_under_way():
        return None, None
    executable, seconds = original(module_name, cache_key, *rest, **options)
    if executable is not None:
        client_of(None).bypass(module_name, ORIGIN, "JAX's own cache folder had it already")
    return executable, seconds


def _write_folder(
    original: Callable[..., Any], cache_key: str, compile_time_secs: float, *rest: Any, **options: Any
) -> Any:
    """Offers a hit to JAX's own cache folder with the time of its first compile, as JAX keeps only the slow ones."""
    return original(cache_key, max(compile_time_secs, _seconds_saved.get()), *rest, **options)


def _register_pass(name: str, register: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    _python_passes.append(name)
    return register(*arguments, **options)


def _why_left_to_jax(backend: Any, devices: Any, options: Any, host_callbacks: Any) -> str:
    config = importlib.import_module("jax").config
    uses_profiles = config.jax_enable_pgle or config.jax_compilation_cache_expect_pgle
    reasons = {
        # The processes tune it together, so one that hit or waited would hang the others.
        "it is compiled across processes": len({device.process_index for device in devices}) > 1,
        "it has host callbacks": host_callbacks,
        "it uses profile-guided optimization (PGLE)": uses_profiles or options.executable_build_options.fdo_profile,
        "a compiler pass that is written in Python has been registered": _python_passes,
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
