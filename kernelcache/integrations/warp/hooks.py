"""Sends Warp's compiles through the cache: its CUDA and CPU modules, and the libmathdx code of its tile operations.

The seams write one file into Warp's build folder. `own_folder` sees to it that Warp always gets as far as them.
"""

import functools
import importlib.util
import inspect
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import warp
from warp._src import build, context

from kernelcache.cache.adapter import Wrapped
from kernelcache.cache.query import Comparable
from kernelcache.compilers.nvrtc.repeatable import repeatable_parts
from kernelcache.entries.entry import BINARY, Entry
from kernelcache.entries.key import Key
from kernelcache.errors import Cause, Uncacheable
from kernelcache.headers.disk import Disk
from kernelcache.headers.watch import Watch
from kernelcache.integrations.warp import comparing, keys, own_folder
from kernelcache.integrations.warp.own_folder import ADAPTER

_LTO = ".lto"
# Each state of Warp's own headers that this process has seen.
_installations: set[str] = set()


def install(library: ModuleType) -> None:
    """Wraps Warp's builds. Raises NotRecognised, and changes nothing, if this Warp is not as expected."""
    seams: list[Wrapped] = [
        (build, "build_cuda", _build_cuda, keys.CUDA_PARAMETERS),
        (build, "build_cpu", _build_cpu, keys.CPU_PARAMETERS),
        (build, "_build_lto_base", _build_lto),
        (build, "init_kernel_cache", own_folder.init_kernel_cache),
        (context.Module, "_compile", own_folder.compile_module),
    ]
    if importlib.util.find_spec("warp._src.cutile"):
        cutile = importlib.import_module("warp._src.cutile")
        seams.append((cutile, "_codegen_warp_source", own_folder.source_of_foreign_function))
    ADAPTER.wrap(*seams, library=f"Warp {library.__version__}")
    if getattr(context, "runtime", None) is not None:
        own_folder.make_writable()


def _build_cuda(
    original: Callable[..., Any], cu_path: Any, arch: Any, output_path: Any, *rest: Any, **options: Any
) -> Any:
    call = functools.partial(original, cu_path, arch, output_path, *rest, **options)
    return _build_module(call, keys.cuda_key, repeatable_parts, cu_path, output_path)


def _build_cpu(original: Callable[..., Any], obj_path: Any, cpp_path: Any, *rest: Any, **options: Any) -> Any:
    call = functools.partial(original, obj_path, cpp_path, *rest, **options)
    return _build_module(call, keys.cpu_key, comparing.parts_of_object, cpp_path, obj_path)


def _build_module(
    call: "functools.partial[Any]", key_of: Callable[..., Key], comparable: Comparable, source: str, output: str
) -> Any:
    @functools.cache
    def key() -> Key:
        made = key_of(given.arguments, disk)
        if not _precompiled_headers_may_be_stale(made):
            overrides.clear()
        if not warp.config.cache_kernels:
            raise Uncacheable("wp.config.cache_kernels is off", Cause.TURNED_OFF)
        return made

    def compile_it() -> str | None:
        """Returns a header that has changed meanwhile."""
        with Watch(disk.statuses) as watch:
            call.func(**given.arguments | overrides)
            return watch.changed(disk.statuses, asked=disk.statuses)

    def save(changed: str | None) -> Path:
        if changed or key_of(given.arguments, Disk()) != key():
            raise Uncacheable(f"{changed or 'a header'} changed during its compile", Cause.CHANGED_INPUT)
        return Path(output)

    given, disk = inspect.signature(call.func).bind(*call.args, **call.keywords), Disk()
    given.apply_defaults()
    # Until a key has shown that they are safe.
    overrides = {name: False for name in given.arguments if name == "use_precompiled_headers"}
    # The file is named wp_MODULE_HASH.
    name = re.sub(r"^wp_|_[0-9a-f]{7}$", "", Path(source).stem)
    ADAPTER.run(
        name, key=key, load=lambda entry: entry.write_to(output), build=compile_it, save=save, comparable=comparable
    )


def _precompiled_headers_may_be_stale(key: Key) -> bool:
    """Whether a header may have changed since this process precompiled it. NVRTC would go on using the old text."""
    _installations.add(key.parts["warp"])
    return bool(key.parts["headers"]) or len(_installations) > 1


def _build_lto(
    original: Callable[..., Any], lto_symbol: str, compile_func: Any, builder: Any, extra_files: Any = None
) -> Any:
    """Gets one matrix product, solver or FFT, as a success flag, the code, and a value for each extra file."""
    if ADAPTER.cache.settings.disable:
        return original(lto_symbol, compile_func, builder, extra_files)
    readers = {_LTO: lambda path: Path(path).read_bytes(), **(extra_files or {})}
    names = {ending: BINARY if ending == _LTO else f"code{ending}" for ending in readers}

    def load(entry: Entry) -> Any:
        for ending, path in ours.items():
            entry.write_to(path, names[ending])
        return True, {ending: readers[ending](path) for ending, path in ours.items()}

    def save(result: Any) -> dict[str, Path]:
        if not result[0]:
            raise Uncacheable("libmathdx cannot build it", Cause.NOT_STORABLE)
        return {names[ending]: Path(path) for ending, path in ours.items()}

    def copy(theirs: dict[str, str]) -> Any:
        for ending, path in ours.items():
            shutil.copyfile(path, theirs[ending])
        return is_built, outputs

    with tempfile.TemporaryDirectory(prefix="kernelcache-warp-") as folder:
        ours = {ending: f"{folder}/code{ending}" for ending in readers}
        key = functools.partial(keys.lto_key, lto_symbol, compile_func)
        # It is not required: Warp tries variants that are bound to fail, and no bundle holds those.
        is_built, outputs = ADAPTER.run(
            lto_symbol, key=key, load=load, build=lambda: compile_func(ours), save=save, required=False
        )
        # Warp's folder gets its copy, but what that held before is not used.
        if is_built:
            original(lto_symbol, copy, builder, extra_files)
    return is_built, *(outputs[ending] if is_built else None for ending in ours)
