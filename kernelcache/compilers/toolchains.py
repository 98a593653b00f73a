"""Picks the compiler for a target."""

from kernelcache.compilers.cc import toolchain as cpu_toolchain
from kernelcache.compilers.job import Toolchain
from kernelcache.compilers.nvrtc import toolchain as cuda_toolchain
from kernelcache.compilers.targets import is_cuda
from kernelcache.errors import CompileError
from kernelcache.settings.folder import Folder


def find_toolchain(target: str, folder: Folder | None) -> Toolchain | CompileError:
    """Returns the compiler for `target`, or the error that says why there is none.

    The compiler is run only if its files do not identify it, and then once for each `folder`.
    """
    try:
        return cuda_toolchain.find(folder) if is_cuda(target) else cpu_toolchain.find(folder)
    except CompileError as missing:
        return missing
