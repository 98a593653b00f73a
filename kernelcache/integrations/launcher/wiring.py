"""Puts kernelcache-cc in front of the compilers that torch, FlashInfer, DeepGEMM, CuPy, tvm-ffi and SGLang run.

A launcher that the user has chosen is left in place.
"""

import os
import re
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from kernelcache.integrations.launcher import ninja_files, variables
from kernelcache.integrations.launcher.command import LAUNCHER
from kernelcache.support.imports import import_now, late

if TYPE_CHECKING:
    from kernelcache.cache import adapter as kit
    from kernelcache.integrations import own_copies
else:
    kit = late("kernelcache.cache.adapter")
    own_copies = late("kernelcache.integrations.own_copies")
    # `variables` imports it when it is called, which may be after the process has dropped root.
    late("shlex")


def install(module: ModuleType) -> None:
    """Hooks into one of the modules that the registry lists for this adapter."""
    library = module.__name__.partition(".")[0]
    if library in ("tvm_ffi", "sglang"):
        import_now(f"kernelcache.integrations.launcher.for_{library}").install(module)
        return
    # The job may have chosen its toolkit since it was started, as with `module load cuda`.
    if library == "deep_gemm":
        variables.add_to(os.environ)
        move_deep_gemms_folder()
        return
    if library == "flashinfer":
        variables.add_for_flashinfer(os.environ)
    wrappers: dict[str, dict[str, Callable[..., Any]]] = {
        "torch": {"_maybe_write": _write_for_torch},
        "flashinfer": {"write_if_different": _write_for_flashinfer},
        "cupy": {"_run_cc": _run_for_cupy, "compile_using_nvcc": _compile_for_cupy},
    }
    kit.Adapter("cc").wrap(*((module, *each) for each in wrappers[library].items()), library=library)


def move_deep_gemms_folder() -> None:
    """Keeps DeepGEMM from the cubins that it had before a revocation. It reads the variable at its first compile."""
    if variables.is_deep_gemm_wired(os.environ):
        # SGLang sets the first from the second.
        own_copies.move_folder(kit.Adapter("cc"), "deep-gemm", "DG_JIT_CACHE_DIR", "SGLANG_DG_CACHE_DIR")


def _write_for_torch(original: Callable[..., None], filename: Any, new_content: str) -> None:
    """Adds the launcher to the compile rules of an extension's build.ninja."""
    is_wanted = os.path.basename(filename) == "build.ninja" and not os.environ.get("TORCH_NO_COMPILER_WRAPPER")
    if is_wanted and not _is_left_alone(filename, new_content):
        for name, variable in (("cxx", "CXX"), ("nvcc", "PYTORCH_NVCC")):
            if "cache" in os.path.basename(os.environ.get(variable, "").partition(" ")[0]):
                continue
            # Torch adds ccache by itself wherever that is installed.
            new_content = re.sub(rf"^{name} = s?ccache ", f"{name} = ", new_content, flags=re.MULTILINE)
            new_content = ninja_files.with_launcher(new_content, name)
    if os.path.basename(filename) == "build.ninja":
        new_content = ninja_files.with_revocations(new_content, kit.Adapter("cc").revocations_digest)
    original(filename, new_content)


def _write_for_flashinfer(original: Callable[..., Any], path: Any, content: str, /) -> Any:
    plain = content.replace(variables.launcher(), "")
    if plain != content and _is_left_alone(path, plain):
        return original(path, plain)
    return original(path, ninja_files.with_revocations(content, kit.Adapter("cc").revocations_digest))


def _is_left_alone(build_file: Any, content: str) -> bool:
    # A recording must hold every kernel.
    return ninja_files.is_built(build_file, content) and not kit.Adapter("cc").is_recording


def _run_for_cupy(original: Callable[..., str], cmd: list[str], cwd: str, backend: str, *rest: Any, **more: Any) -> str:
    has_launcher = not cmd[1].startswith("-")
    return original(cmd if has_launcher or backend != "nvcc" else [*LAUNCHER, *cmd], cwd, backend, *rest, **more)


def _compile_for_cupy(
    original: Callable[..., Any],
    source: str,
    options: Any = (),
    arch: Any = None,
    filename: str = "kern.cu",
    *rest: Any,
    **more: Any,
) -> Any:
    # CuPy names the file by a hash of options that hold this node's paths.
    return original(source, options, arch, re.sub(r"^[0-9a-f]{32,}", "kern", filename), *rest, **more)
