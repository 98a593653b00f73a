"""Keeps Warp from using what its own folder holds. That goes by a hash which leaves out the headers.

Warp builds each module, which the cache then serves, in an empty folder. The files are moved from there to where Warp
loads them.
"""

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import warp

from kernelcache.cache.adapter import Adapter
from kernelcache.errors import Cause, Uncacheable
from kernelcache.integrations.warp import keys

ADAPTER = Adapter("warp")


def compile_module(
    original: Callable[..., Any], module: Any, /, device: Any = None, output_dir: Any = None, *rest: Any, **more: Any
) -> Any:
    """Wraps `Module._compile`."""
    if ADAPTER.cache.settings.disable:
        return original(module, device, output_dir, *rest, **more)
    # This settles where its folder is.
    warp.init()
    folder = warp.config.kernel_cache_dir if output_dir is None else output_dir
    # Only a folder that the job has named can be read-only. It holds what the job compiled ahead of time.
    if _is_read_only(folder):
        if not (was_built := original(module, device, output_dir, *rest, **more)):
            ADAPTER.bypass(module.name, Uncacheable(f"the read-only folder {folder} has it", Cause.LIBRARY_HAD_IT))
        return was_built
    empty = os.path.join(folder, f"wp_build_{os.urandom(4).hex()}")
    try:
        was_built = original(module, device, empty, *rest, **more)
        names = os.listdir(empty)
        if output_dir is None:
            # The source is named as the module's folder is.
            (stem,) = (stem for stem, ending in map(os.path.splitext, names) if ending in (".cpp", ".cu"))
            os.makedirs(folder := os.path.join(folder, stem), exist_ok=True)
        # The folder may hold other GPUs' binaries. Warp takes a module for whole once its metadata is there.
        for name in sorted(names, key=lambda name: name.endswith(".meta")):
            os.replace(os.path.join(empty, name), os.path.join(folder, name))
    finally:
        shutil.rmtree(empty, ignore_errors=True)
    return was_built


def source_of_foreign_function(original: Callable[..., str], func: Any, *rest: Any, **more: Any) -> str:
    """Wraps what generates a function's source for cuTile, and adds a comment that identifies its headers.

    Warp's folder and cuTile's own cache both go by a hash of that source.
    """
    source = original(func, *rest, **more)
    if ADAPTER.cache.settings.disable:
        return source
    try:
        identity = keys.digest_of_headers(source, func.module.resolve_options(warp.config))
    except (Uncacheable, OSError):
        identity = os.urandom(16).hex()
    return f"{source}\n// headers {identity}\n"


def init_kernel_cache(original: Callable[..., Any], *rest: Any, **more: Any) -> Any:
    """Wraps the function that chooses Warp's folder."""
    result = original(*rest, **more)
    make_writable()
    return result


def make_writable() -> None:
    """Gives Warp a temporary folder in place of a read-only one. Links to the old files serve `load_aot_module`."""
    root = warp.config.kernel_cache_dir
    if not root or not os.path.isdir(root) or ADAPTER.cache.settings.disable:
        return
    # In a folder that several users share, a module's may be another's.
    modules = [each.name for each in os.scandir(root) if each.name.startswith("wp_") and each.is_dir()]
    if any(_is_read_only(os.path.join(root, name)) for name in ("", *modules)):
        stand_in, process = tempfile.mkdtemp(prefix="kernelcache-warp-"), os.getpid()
        atexit.register(lambda: shutil.rmtree(stand_in, ignore_errors=True) if os.getpid() == process else None)
        for name in modules:
            # Another process's build folder may go at any moment.
            with suppress(OSError):
                os.makedirs(os.path.join(stand_in, name))
                for file in os.listdir(os.path.join(root, name)):
                    os.symlink(os.path.join(root, name, file), os.path.join(stand_in, name, file))
        warp.config.kernel_cache_dir = stand_in


def _is_read_only(folder: Any) -> bool:
    return os.path.isdir(folder) and not os.access(folder, os.W_OK)
