"""The versions that are in the keys of entries, and so must be the same wherever a plan's cells run."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata

from kernelcache import __version__

# The distributions that compile, or whose code or headers are compiled.
_COMPILING = (
    r"torch|(?:pytorch-)?triton.*|jax|jaxlib|jax-cuda.*|cupy.*|warp-lang|tilelang|helion|flashinfer.*|vllm|sglang"
    r"|apache-tvm-ffi|cuda-core|nvidia-cutlass-dsl.*|nvidia-nvvm|nvidia-cuda-(?:nvrtc|nvcc|runtime|cccl|crt).*"
)
_PROGRAMS = ("nvcc", "cc", "g++")
_TIMEOUT_SECONDS = 60


def with_own_python(environment: Mapping[str, str]) -> dict[str, str]:
    """Puts this Python on PATH, where a service has started it without activating its environment."""
    folder, path = os.path.dirname(sys.executable), environment.get("PATH", os.defpath)
    return {**environment, "PATH": path if folder in path.split(os.pathsep) else f"{folder}{os.pathsep}{path}"}


def versions_here() -> dict[str, str]:
    """Returns this process's versions of kernelcache, Python, the libraries and the compilers, by name."""
    versions = {"kernelcache": __version__, "Python": "{}.{}".format(*sys.version_info), "machine": os.uname().machine}
    for each in metadata.distributions():
        # A package's metadata can be broken.
        with suppress(LookupError, OSError, TypeError, ValueError):
            if re.fullmatch(_COMPILING, name := re.sub(r"[-_.]+", "-", each.name).lower()):
                versions.setdefault(name, each.version)
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    path = os.pathsep.join([with_own_python(os.environ)["PATH"], os.path.join(home, "bin")])
    return versions | {name: _version_of(found) for name in _PROGRAMS if (found := shutil.which(name, path=path))}


def differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    """Describes each version in which a worker differs from the driver."""
    return [
        f"{name} is {ours.get(name, 'missing')} there and {theirs.get(name, 'missing')} on the driver"
        for name in sorted({*ours, *theirs})
        if ours.get(name) != theirs.get(name)
    ]


def _version_of(program: str) -> str:
    try:
        said = subprocess.run(
            [program, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS
        ).stdout.decode(errors="replace")
    except (OSError, subprocess.TimeoutExpired):
        said = ""
    # nvcc's is not on its first line. That of the others also names the build, which is in their keys.
    return found[1] if (found := re.search(r", V([\d.]+)", said)) else said.partition("\n")[0] or "broken"
