"""The adapter for TileLang. Its nvcc and host builds go through kernelcache-cc, and so have the origin `cc`.

`lowering` caches the step before them, and `own_folder` keeps TileLang's own caches from hiding either.
"""

import os
import re
import subprocess
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kernelcache.cache.adapter import Adapter, Wrapped
from kernelcache.errors import Cause, NotRecognised, Uncacheable
from kernelcache.integrations.launcher.command import GENERATED, LAUNCHER
from kernelcache.integrations.launcher.options import LANGUAGES
from kernelcache.integrations.tilelang import lowering, own_folder, passes
from kernelcache.support.imports import import_now

ADAPTER = Adapter("tilelang")
# The modules that start a compiler: for device code, for the tvm_ffi back end's host code, and for the other back ends.
_BUILDERS = (
    "tilelang.contrib.nvcc",
    "tilelang.contrib.hipcc",
    "tvm.contrib.cc",
    "tilelang.jit.adapter.libgen",
    "tilelang.jit.adapter.cutedsl.libgen",
)
# The first has its own name for the second's function.
_USING_NVRTC = ("tilelang.jit.adapter.nvrtc.libgen", "tilelang.contrib.nvrtc")
_KNOWN_COMPILER = re.compile(r"(.*-)?(nvcc|gcc|g\+\+|cc|c\+\+|clang|clang\+\+)(-[\d.]+)?")
# In device code and in the host's. The name serves `ls` and `why`, so it need only be the same on every node.
_KERNEL_NAME = re.compile(rb"__global__ void (?:__\w+\([^)]*\) )*(\w{1,100})|int32_t __tvm_ffi_(\w{1,100})\(")


def install(tilelang: ModuleType) -> None:
    """Hooks into TileLang."""
    # A light import has no compiler.
    if not hasattr(tilelang, "JITKernel"):
        return
    builders = [import_now(name) for name in _BUILDERS]
    if all(getattr(each, "subprocess", None) is _SUBPROCESS for each in builders):
        return
    if any(getattr(each, "subprocess", None) is not subprocess for each in builders):
        raise NotRecognised("the way in which TileLang starts its compilers is not recognised")
    seams: list[Wrapped] = [
        (_SUBPROCESS, "Popen", _start),
        (_SUBPROCESS, "run", _start),
        (import_now("tilelang.cuda.target"), "_detect_torch_cuda_arch", _architecture),
    ]
    if import_now("tilelang.jit.adapter.nvrtc").is_nvrtc_available:
        seams += [(import_now(name), "compile_cuda", _compile_with_nvrtc) for name in _USING_NVRTC]
    ADAPTER.wrap(*seams, *own_folder.seams(), *lowering.seams(), library="TileLang")
    for module in builders:
        vars(module)["subprocess"] = _SUBPROCESS
    passes.note_how_it_was_imported(tilelang)


class _Subprocess(ModuleType):
    """What those modules get in place of `subprocess`, so that no other command of the process is changed."""

    def __getattr__(self, name: str) -> Any:
        return getattr(subprocess, name)


_SUBPROCESS = _Subprocess("subprocess")
vars(_SUBPROCESS).update(
    Popen=lambda *arguments, **options: subprocess.Popen(*arguments, **options),
    run=lambda *arguments, **options: subprocess.run(*arguments, **options),
)


def _start(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    with ADAPTER.guard():
        if arguments and isinstance(arguments[0], list) and own_folder.is_in_use() and not options.get("cwd"):
            arguments = (_through_the_launcher(list(map(str, arguments[0]))), *arguments[1:])
    return original(*arguments, **options)


def _through_the_launcher(words: list[str]) -> list[str]:
    sources = [word for word in words[1:] if os.path.splitext(word)[1] in LANGUAGES and os.path.isfile(word)]
    if not sources:
        return words
    with open(sources[0], "rb") as file:
        name = _name_in(file.read())
    if not _KNOWN_COMPILER.fullmatch(compiler := os.path.basename(words[0])):
        ADAPTER.bypass(name, Uncacheable(f"{compiler} compiles it", Cause.UNSUPPORTED))
        return words
    return [*LAUNCHER, GENERATED, name, own_folder.log_of_headers(), *words]


def _compile_with_nvrtc(original: Callable[..., Any], code: str, *rest: Any, **more: Any) -> Any:
    binary = original(code, *rest, **more)
    reason = Uncacheable("TileLang's compiles with NVRTC are not cached", Cause.UNSUPPORTED)
    ADAPTER.bypass(_name_in(code.encode(errors="replace")), reason)
    return binary


def _name_in(source: bytes) -> str:
    found = _KERNEL_NAME.search(source)
    return (found[1] or found[2]).decode() if found else "kernel"


def _architecture(original: Callable[[], str | None]) -> str | None:
    """Under `prewarm`, gives the architecture that TileLang would find on the target's card."""
    if capability := ADAPTER.prewarm_capability():
        return f"sm_{import_now('tilelang.contrib.nvcc').get_target_arch(capability)}"
    return original()
