"""Puts kernelcache-cc in front of the compilers that torch, FlashInfer, DeepGEMM, CuPy, tvm-ffi and SGLang run.

A launcher that the user has chosen is left in place.
"""

import os
import re
import sys
from collections.abc import Callable, Mapping, MutableMapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

from kernelcache.integrations.launcher import ninja_files
from kernelcache.integrations.launcher.command import LAUNCHER
from kernelcache.support.imports import import_now, late

if TYPE_CHECKING:
    import shlex

    from kernelcache.cache import adapter as kit
else:
    shlex = late("shlex")
    kit = late("kernelcache.cache.adapter")

_FOR_DEEP_GEMM = os.path.join(os.path.dirname(os.path.abspath(__file__)), "deep_gemm_nvcc")
_DEEP_GEMM_VARIABLE = "DG_JIT_NVCC_COMPILER"


def add_to(environment: MutableMapping[str, str]) -> None:
    """Sets the variables that FlashInfer and DeepGEMM read, if there is an nvcc and the user has not set them.

    Programs such as vLLM take a compiler's variable as a sign that there is a compiler.
    """
    # An outer run may have had an nvcc that this one lacks.
    if environment.get(_DEEP_GEMM_VARIABLE) == _FOR_DEEP_GEMM:
        del environment[_DEEP_GEMM_VARIABLE]
    if not _has_nvcc(environment):
        return
    _add_for_flashinfer(environment)
    is_chosen = any(name in environment for name in (_DEEP_GEMM_VARIABLE, "DJ_JIT_NVCC_COMPILER"))
    # DeepGEMM hands the path to a shell as it is.
    if not is_chosen and os.access(_FOR_DEEP_GEMM, os.X_OK) and shlex.quote(_FOR_DEEP_GEMM) == _FOR_DEEP_GEMM:
        environment[_DEEP_GEMM_VARIABLE] = _FOR_DEEP_GEMM
        environment["_KERNELCACHE_PYTHON"] = sys.executable


def _add_for_flashinfer(environment: MutableMapping[str, str]) -> None:
    for variable in ("FLASHINFER_NVCC_LAUNCHER", "FLASHINFER_CXX_LAUNCHER"):
        environment.setdefault(variable, ninja_files.launcher())


def _has_nvcc(environment: Mapping[str, str]) -> bool:
    """Whether there is one where DeepGEMM looks, as the script `deep_gemm_nvcc` does."""
    if home := environment.get("CUDA_HOME") or environment.get("CUDA_PATH"):
        folders = [f"{home}/bin"]
    else:
        folders = [*os.get_exec_path(environment), "/usr/local/cuda/bin"]
    return any(os.path.isfile(path := os.path.join(each, "nvcc")) and os.access(path, os.X_OK) for each in folders)


def install(module: ModuleType) -> None:
    """Hooks into one of the modules that the registry lists for this adapter."""
    library = module.__name__.partition(".")[0]
    if library in ("tvm_ffi", "sglang"):
        import_now(f"kernelcache.integrations.launcher.for_{library}").install(module)
        return
    # The job may have chosen its toolkit since it was started, as with `module load cuda`.
    if library == "deep_gemm":
        add_to(os.environ)
        return
    if library == "flashinfer":
        _add_for_flashinfer(os.environ)
    wrappers: dict[str, dict[str, Callable[..., Any]]] = {
        "torch": {"_maybe_write": _write_for_torch},
        "flashinfer": {"write_if_different": _write_for_flashinfer},
        "cupy": {"_run_cc": _run_for_cupy, "compile_using_nvcc": _compile_for_cupy},
    }
    kit.Adapter("cc").wrap(*((module, *each) for each in wrappers[library].items()), library=library)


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
    original(filename, new_content)


def _write_for_flashinfer(original: Callable[..., Any], path: Any, content: str, /) -> Any:
    plain = content.replace(ninja_files.launcher(), "")
    return original(path, plain if plain != content and _is_left_alone(path, plain) else content)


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
