"""Sends Warp's compiles through the cache: its CUDA and CPU modules, and the libmathdx code of its tile operations.

The seams write one file into Warp's build folder, and Warp then moves it into its own cache folder as ever.
"""

import functools
import importlib
import inspect
import json
import re
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelcache.cache.claim import Claim
from kernelcache.cache.client import client_of
from kernelcache.entries.entry import Entry
from kernelcache.entries.key import Key
from kernelcache.events import recording
from kernelcache.integrations.common import Uncacheable, load_or_compile
from kernelcache.integrations.registry import NotRecognised
from kernelcache.integrations.seams import Seam, wrap_all
from kernelcache.integrations.warp import keys

ORIGIN = "warp"
_LTO = ".lto"
# Each state of Warp's own headers that this process has seen.
_installations: set[str] = set()


class _OffToRecord:
    """A false value for `cache_kernels` that can be told from the user's False."""

    def __bool__(self) -> bool:
        return False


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
    wrap_all(
        library,
        Seam(build, "build_cuda", _build_cuda),
        Seam(build, "build_cpu", _build_cpu),
        Seam(build, "_build_lto_base", _build_lto),
        Seam(context.Module, "_compile", _compile_module),
    )
    if recording.is_under_way() and warp.config.cache_kernels:
        # A module that Warp finds in its own folder reaches no seam, so the bundle would lack it.
        warp.config.cache_kernels = _OffToRecord()


def _compile_module(original: Callable[..., Any], module: Any, /, *rest: Any, **options: Any) -> Any:
    """Counts a module that Warp finds in its own folder, so that a run can say why nothing was stored or shared."""
    was_built = original(module, *rest, **options)
    if was_built is False:
        client_of(None).bypass(module.name, ORIGIN, "Warp's own cache folder had it already")
    return was_built


def _build_cuda(
    original: Callable[..., Any], cu_path: Any, arch: Any, output_path: Any, *rest: Any, **options: Any
) -> Any:
    call = functools.partial(original, cu_path, arch, output_path, *rest, **options)
    return _build_module(call, keys.cuda_key, cu_path, output_path)


def _build_cpu(original: Callable[..., Any], obj_path: Any, cpp_path: Any, *rest: Any, **options: Any) -> Any:
    call = functools.partial(original, obj_path, cpp_path, *rest, **options)
    return _build_module(call, keys.cpu_key, cpp_path, obj_path)


def _build_module(
    call: "functools.partial[Any]", key_of: Callable[[dict[str, Any]], Key], source: str, output: str
) -> Any:
    @functools.cache
    def first_key() -> Key:
        if _user_turned_caching_off():
            raise Uncacheable("wp.config.cache_kernels is off")
        key = key_of(given.arguments)
        if _precompiled_headers_may_be_stale(key) and given.arguments.get("use_precompiled_headers"):
            overrides["use_precompiled_headers"] = False
        return key

    def build() -> Any:
        return call.func(**given.arguments | overrides)

    def publish(claim: Claim, _: object) -> None:
        if key_of(given.arguments) != first_key():
            raise Uncacheable("a header changed during its compile")
        claim.publish(Path(output))

    given = inspect.signature(call.func).bind(*call.args, **call.keywords)
    given.apply_defaults()
    overrides: dict[str, bool] = {}
    # The file is named wp_MODULE_HASH.
    name = re.sub(r"^wp_|_[0-9a-f]{7}$", "", Path(source).stem)
    return load_or_compile(
        name, ORIGIN, key=first_key, load=lambda entry: entry.write_to(output), build=build, publish=publish
    )


def _user_turned_caching_off() -> bool:
    setting = importlib.import_module("warp").config.cache_kernels
    return not setting and not isinstance(setting, _OffToRecord)


def _precompiled_headers_may_be_stale(key: Key) -> bool:
    """Whether a header may have changed since this process precompiled it. NVRTC would go on using the old text."""
    _installations.add(key.parts["warp"])
    return bool(key.parts["headers"]) or len(_installations) > 1


def _build_lto(
    original: Callable[..., Any], lto_symbol: str, compile_func: Any, builder: Any, extra_files: Any = None
) -> Any:
    """Gets one matrix product, solver or FFT, as a success flag, the code, and a value for each extra file."""
    readers = dict(extra_files or {})

    def load(entry: Entry) -> Any:
        def write_files(paths: dict[str, str]) -> tuple[bool, dict[str, Any]]:
            entry.write_to(paths[_LTO])
            for ending in readers:
                entry.write_to(paths[ending], f"code{ending}")
            return True, {_LTO: entry.binary} | {ending: read(paths[ending]) for ending, read in readers.items()}

        return original(lto_symbol, write_files, builder, extra_files)

    def publish(claim: Claim, result: tuple[Any, ...]) -> None:
        is_built, code, *extras = result
        if not is_built:
            raise Uncacheable("libmathdx cannot build it")
        # A number is an FFT's shared memory, which Warp keeps as JSON.
        contents = (json.dumps({lto_symbol: each}).encode() if isinstance(each, int) else each for each in extras)
        claim.publish(code, files={f"code{ending}": each for ending, each in zip(readers, contents, strict=True)})

    return load_or_compile(
        lto_symbol,
        ORIGIN,
        key=functools.partial(keys.lto_key, lto_symbol, compile_func),
        load=load,
        build=functools.partial(original, lto_symbol, compile_func, builder, extra_files),
        publish=publish,
        # Warp tries variants that are bound to fail, and no bundle holds those.
        is_required=False,
    )
