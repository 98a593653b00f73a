"""Sends the builds of SGLang's `load_jit` through kernelcache-cc.

SGLang has made its own key by the time the launcher is added, so its folder serves jobs with and without kernelcache.
"""

import os
import re
import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelcache.cache.adapter import Adapter
from kernelcache.errors import Cause, Uncacheable
from kernelcache.integrations import own_copies
from kernelcache.integrations.launcher import ninja_files
from kernelcache.integrations.launcher.command import ORIGIN
from kernelcache.support.imports import import_now

ADAPTER = Adapter(ORIGIN)
_PACKAGE = "sglang.kernels.jit.utils.compile"


def install(ninja: ModuleType) -> None:
    """Hooks into SGLang's module that runs ninja."""
    cache = import_now(f"{_PACKAGE}.cache")
    ADAPTER.wrap(
        (ninja, "build", _build),
        (cache, "find_prebuilt", _find_prebuilt),
        (cache, "commit_build", _commit),
        library="SGLang",
    )


def _build(original: Callable[..., Path], *, spec: Any, build_dir: Path, build_file: str) -> Path:
    with ADAPTER.guard():
        if not ADAPTER.is_closed:
            spec, build_file = _without_paths(spec, ninja_files.with_launcher(build_file, "cxx", "nvcc"))
            build_file = _named_after_the_module(spec, build_dir, build_file)
    return original(spec=spec, build_dir=build_dir, build_file=build_file)


def _without_paths(spec: Any, build_file: str) -> tuple[Any, str]:
    """Has the generated sources name SGLang's own files from its folder, so that they hit wherever it is installed.

    The compiler still opens each by the same path.
    """
    root = str(import_now(f"{_PACKAGE}.paths").KERNEL_PATH)
    # nvcc splits the host compiler's options at commas, and hands them to a shell.
    is_plain = shlex.quote(root) == root and "," not in root
    if not (spec.header_only and is_plain and re.search(r"^nvcc = .*/nvcc$", build_file, re.MULTILINE)):
        return spec, build_file
    files = {
        field: tuple(re.sub(rf"^{re.escape(root)}/(?=csrc/)", "", path) for path in getattr(spec, field))
        for field in ("cpp_files", "cuda_files")
    }
    for flags, option in (("cxxflags", f"-iquote {root}"), ("cudaflags", f"-Xcompiler -iquote,{root}")):
        if f"\n{flags} = " not in build_file:
            raise ValueError(f"SGLang's build.ninja has no {flags}")
        build_file = build_file.replace(f"\n{flags} = ", f"\n{flags} = {option} ")
    return import_now("msgspec").structs.replace(spec, **files), build_file


def _named_after_the_module(spec: Any, build_dir: Path, build_file: str) -> str:
    """Has ninja compile copies of the generated sources. In `ls` and `why`, every module would be "cuda.cu"."""
    module = re.sub(r"\W", "_", spec.module_args[0], flags=re.ASCII)[:80]
    for unit in spec.translation_units():
        if unit.source is not None:
            build_dir.mkdir(parents=True, exist_ok=True)
            (copy := build_dir / f"{module}_{unit.filename}").write_text(unit.source)
            build_file = build_file.replace(f" {unit.filename}\n", f" {copy.name}\n")
    return build_file


def _find_prebuilt(original: Callable[..., Path | None], *, scope: Path, module_name: str) -> Path | None:
    """Has SGLang build again a module that may be revoked, or that a recording or `--verify` must see."""
    found = original(scope=scope, module_name=module_name)
    if not found or ADAPTER.is_closed:
        return found
    is_in_doubt = own_copies.is_in_doubt(ADAPTER, found)
    if not (is_in_doubt or ADAPTER.is_recording or ADAPTER.is_verifying):
        return found
    with ADAPTER.guard():
        if os.access(scope, os.W_OK) and not sys.modules["sglang.srt.environ"].envs.SGLANG_CRASH_ON_JIT_COMPILE.get():
            return None
        ADAPTER.bypass(module_name, Uncacheable("SGLang's folder has it, and it may not build", Cause.LIBRARY_HAD_IT))
        if is_in_doubt:
            own_copies.warn_of_unchecked(found, "SGLang may not build")
    return found


def _commit(original: Callable[..., Path | None], spec: Any, *, scope: Path, staging: Path, dependencies: Any) -> Any:
    """Wraps the move of a new build into SGLang's folder. That would keep the library from before a revocation."""
    library = original(spec, scope=scope, staging=staging, dependencies=dependencies)
    with ADAPTER.guard(), suppress(OSError):
        if library and not ADAPTER.is_closed and own_copies.is_in_doubt(ADAPTER, library):
            if (new := staging / library.name).exists():
                new.replace(library)
            own_copies.mark(library, ADAPTER.revocations_digest)
    return library
