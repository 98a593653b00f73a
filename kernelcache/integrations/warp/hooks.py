"""Sends Warp's compiles through the cache: its CUDA and CPU modules, and the libmathdx code of its tile operations.

The seams write one file into Warp's build folder. `own_folder` sees to it that Warp always gets as far as them.
"""

import functools
import importlib
import importlib.util
import inspect
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelcache.compilers.nvrtc.repeatable import repeatable_parts
from kernelcache.entries.entry import Content, Entry
from kernelcache.entries.key import Key
from kernelcache.errors import NotRecognised, Uncacheable
from kernelcache.headers.disk import Statuses
from kernelcache.headers.watch import Watch
from kernelcache.integrations.warp import comparing, keys, own_folder
from kernelcache.integrations.warp.own_folder import ADAPTER

_LTO = ".lto"
# Each state of Warp's own headers that this process has seen.
_installations: set[str] = set()


def install(warp: ModuleType) -> None:
    """Wraps Warp's builds. Raises NotRecognised, and changes nothing, if this Warp is not as expected."""
    library = f"Warp {getattr(warp, '__version__', '')}".strip()
    try:
        build, context = (importlib.import_module(f"warp._src.{name}") for name in ("build", "context"))
    except ImportError as error:
        raise NotRecognised(f"{library} has no module {error.name}") from None
    for name, known in keys.PARAMETERS.items():
        # A new parameter may name a file, whose content would not be in the key.
        if hasattr(build, name) and not inspect.signature(getattr(build, name)).parameters.keys() <= known:
            raise NotRecognised(f"build.{name} of {library} is not recognised")
    foreign = []
    if importlib.util.find_spec("warp._src.cutile"):
        cutile = importlib.import_module("warp._src.cutile")
        foreign.append((cutile, "_codegen_warp_source", own_folder.source_of_foreign_function))
    ADAPTER.wrap(
        (build, "build_cuda", _build_cuda),
        (build, "build_cpu", _build_cpu),
        (build, "_build_lto_base", _build_lto),
        (build, "init_kernel_cache", own_folder.init_kernel_cache),
        (context.Module, "_compile", own_folder.compile_module),
        *foreign,
        library=library,
    )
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
    call: "functools.partial[Any]",
    key_of: Callable[[dict[str, Any], Statuses], Key],
    comparable: Callable[[Entry], Mapping[str, Content] | None],
    source: str,
    output: str,
) -> Any:
    @functools.cache
    def first_key() -> Key:
        key = key_of(given.arguments, before)
        if not _precompiled_headers_may_be_stale(key):
            overrides.clear()
        if not importlib.import_module("warp").config.cache_kernels:
            raise Uncacheable("wp.config.cache_kernels is off")
        return key

    def build() -> Any:
        with Watch(before) as watch:
            result = call.func(**given.arguments | overrides)
            changed.append(watch.changed(before, asked=before))
        return result

    def save(_: object) -> Path:
        if key_of(given.arguments, {}) != first_key() or any(changed):
            raise Uncacheable("a header changed during its compile")
        return Path(output)

    given = inspect.signature(call.func).bind(*call.args, **call.keywords)
    given.apply_defaults()
    # Until a key has shown that they are safe.
    overrides = {name: False for name in given.arguments if name == "use_precompiled_headers"}
    before: Statuses = {}
    changed: list[str | None] = []
    # The file is named wp_MODULE_HASH.
    name = re.sub(r"^wp_|_[0-9a-f]{7}$", "", Path(source).stem)
    return ADAPTER.run(
        name,
        key=first_key,
        load=lambda entry: entry.write_to(output),
        build=build,
        save=save,
        comparable=comparable,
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
    readers = dict(extra_files or {})

    def run(write: Callable[[dict[str, str]], tuple[bool, dict[str, Any]]]) -> tuple[Any, ...]:
        """Returns what `write` makes, whatever Warp's folder holds. Warp then gets its copy."""
        with tempfile.TemporaryDirectory(prefix="kernelcache-warp-") as folder:
            ours = {ending: f"{folder}/code{ending}" for ending in (_LTO, *readers)}
            is_built, outputs = write(ours)
            if not is_built:
                return False, *(None for _ in ours)

            def copy(theirs: dict[str, str]) -> tuple[bool, dict[str, Any]]:
                for ending, path in ours.items():
                    shutil.copyfile(path, theirs[ending])
                return is_built, outputs

            original(lto_symbol, copy, builder, extra_files)
        return True, *(outputs[ending] for ending in ours)

    def load(entry: Entry) -> Any:
        def write_files(paths: dict[str, str]) -> tuple[bool, dict[str, Any]]:
            entry.write_to(paths[_LTO])
            for ending in readers:
                entry.write_to(paths[ending], f"code{ending}")
            return True, {_LTO: entry.binary} | {ending: read(paths[ending]) for ending, read in readers.items()}

        return run(write_files)

    def save(result: tuple[Any, ...]) -> dict[str, bytes]:
        is_built, code, *extras = result
        if not is_built:
            raise Uncacheable("libmathdx cannot build it")
        # A number is an FFT's shared memory, which Warp keeps as JSON.
        contents = (json.dumps({lto_symbol: each}).encode() if isinstance(each, int) else each for each in extras)
        return {"binary": code} | {f"code{ending}": each for ending, each in zip(readers, contents, strict=True)}

    return ADAPTER.run(
        lto_symbol,
        key=functools.partial(keys.lto_key, lto_symbol, compile_func),
        load=load,
        build=functools.partial(run, compile_func),
        save=save,
        # Warp tries variants that are bound to fail, and no bundle holds those.
        required=False,
    )
