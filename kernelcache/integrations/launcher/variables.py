"""The variables that put kernelcache-cc in front of FlashInfer's and DeepGEMM's compilers.

`integrations/early` loads this as Python starts, so it imports little, and by relative names.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, MutableMapping

_FOR_DEEP_GEMM = os.path.join(os.path.dirname(os.path.abspath(__file__)), "deep_gemm_nvcc")
_DEEP_GEMM_VARIABLE = "DG_JIT_NVCC_COMPILER"


def launcher() -> str:
    """Returns the launcher's command, as a ninja file spells it."""
    import shlex

    from .command import LAUNCHER

    return shlex.join(LAUNCHER).replace("$", "$$")


def add_to(environment: "MutableMapping[str, str]") -> None:
    """Sets the variables that FlashInfer and DeepGEMM read, if there is an nvcc and the user has not set them.

    Programs such as vLLM take a compiler's variable as a sign that there is a compiler.
    """
    # An outer run may have had an nvcc that this one lacks.
    if is_deep_gemm_wired(environment):
        del environment[_DEEP_GEMM_VARIABLE]
    if not _has_nvcc(environment):
        return
    import shlex

    add_for_flashinfer(environment)
    is_chosen = any(name in environment for name in (_DEEP_GEMM_VARIABLE, "DJ_JIT_NVCC_COMPILER"))
    # DeepGEMM hands the path to a shell as it is.
    if not is_chosen and os.access(_FOR_DEEP_GEMM, os.X_OK) and shlex.quote(_FOR_DEEP_GEMM) == _FOR_DEEP_GEMM:
        environment[_DEEP_GEMM_VARIABLE] = _FOR_DEEP_GEMM
        environment["_KERNELCACHE_PYTHON"] = sys.executable


def is_deep_gemm_wired(environment: "Mapping[str, str]") -> bool:
    """Whether DeepGEMM's compiles go through kernelcache-cc."""
    return environment.get(_DEEP_GEMM_VARIABLE) == _FOR_DEEP_GEMM


def add_for_flashinfer(environment: "MutableMapping[str, str]") -> None:
    """Sets FlashInfer's variables, unless the user has."""
    for variable in ("FLASHINFER_NVCC_LAUNCHER", "FLASHINFER_CXX_LAUNCHER"):
        environment.setdefault(variable, launcher())


def _has_nvcc(environment: "Mapping[str, str]") -> bool:
    """Whether there is one where DeepGEMM looks, as the script `deep_gemm_nvcc` does."""
    if home := environment.get("CUDA_HOME") or environment.get("CUDA_PATH"):
        folders = [f"{home}/bin"]
    else:
        folders = [*os.get_exec_path(environment), "/usr/local/cuda/bin"]
    return any(os.path.isfile(path := os.path.join(each, "nvcc")) and os.access(path, os.X_OK) for each in folders)
