"""Finds NVRTC and tells its version from file names, so that a warm start never maps it."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

from kernelcache.compilers.job import Built
from kernelcache.compilers.nvrtc import library
from kernelcache.entries.key import digest
from kernelcache.errors import CompileError
from kernelcache.settings.folder import Folder
from kernelcache.storage.local.memo_files import remembered, stamps

# NVRTC's defaults already keep subnormals and exact division and square roots.
OPTIONS = ("--std=c++17", "--fmad=false")

# For each CUDA major version, the wheel's name and its library folder.
_WHEELS = {13: ("nvidia_cuda_nvrtc", "nvidia/cu13/lib"), 12: ("nvidia_cuda_nvrtc_cu12", "nvidia/cuda_nvrtc/lib")}
_SYSTEM_FOLDERS = (
    "/usr/local/cuda/lib64",
    "/opt/cuda/lib64",
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
    "/usr/lib64",
)


class Nvrtc(NamedTuple):
    """NVRTC, as a Toolchain."""

    identity: str
    path: str

    def compile(
        self,
        source: bytes,
        options: tuple[str, ...],
        target: str,
        headers: Mapping[str, bytes] | None = None,
        name_expressions: tuple[str, ...] = (),
        source_path: str | None = None,
    ) -> Built:
        """Compiles CUDA source to a cubin, or raises CompileError."""
        options += (f"--gpu-architecture={target}",)
        given = library.Input(source, options, headers or {}, name_expressions, source_path or library.PROGRAM_NAME)
        return self.run(given)

    def run(self, given: library.Input) -> Built:
        """Hands an input to the library."""
        return library.compile_program(self.path, given)


def find(folder: Folder | None) -> Nvrtc:
    """Finds the NVRTC to use, or raises CompileError."""
    path, version = _locate(cupy_major())
    return Nvrtc(f"nvrtc {version or remembered(folder, stamps(path), lambda: _ask_version(path))}", path)


def cupy_major() -> int | None:
    """Returns the CUDA version that CuPy was built for, if CuPy is in use."""
    driver = sys.modules.get("cupy_backends.cuda.api.driver")
    return int(driver.get_build_version()) // 1000 if hasattr(driver, "get_build_version") and driver else None


@cache
def _locate(wanted: int | None) -> tuple[str, str | None]:
    """Returns NVRTC's path, and its version if a file name tells it.

    It is memoized, so that the library that has been loaded stays the one that keys name.
    """
    standard = os.path.dirname(os.__file__)
    sites = [site for site in sys.path if isinstance(site, str) and site not in (standard, f"{standard}/lib-dynload")]
    installed = {site: _distributions(site) for site in sites}
    # A cubin from a newer major version may not load with the driver that CuPy's was chosen for.
    suits = (
        {wanted}
        if wanted
        else {major for major in _WHEELS for names in installed.values() if f"cupy_cuda{major}x" in names}
    )
    majors = sorted(_WHEELS, key=lambda major: major not in suits)
    for major in majors:
        wheel, libraries = _WHEELS[major]
        for site, versions in installed.items():
            if wheel in versions and os.path.isfile(path := os.path.join(site, libraries, f"libnvrtc.so.{major}")):
                return os.path.abspath(path), versions[wheel]
        for toolkit in _toolkit_folders():
            if os.path.isfile(path := os.path.realpath(os.path.join(toolkit, f"libnvrtc.so.{major}"))):
                match = re.search(r"\.so\.(\d+\.\d+\.\d+)$", path)
                return path, match[1] if match else None
    raise CompileError(
        "NVRTC is not installed; install kernelcache's nvrtc13 extra (nvrtc12 for CUDA 12), "
        "or set CUDA_HOME to a toolkit that has it"
    )


def _distributions(site: str) -> dict[str, str]:
    """Returns the version of each of NVIDIA's and CuPy's distributions in a folder, by name."""
    try:
        # Python has listed the folder for its imports, and to list a large one again takes as long as a lookup.
        finder: Any = sys.path_importer_cache.get(site)
        is_listed = getattr(finder, "_path_mtime", None) == os.stat(site or ".").st_mtime
        names = (is_listed and getattr(finder, "_path_cache", None)) or os.listdir(site or ".")
    except OSError:
        return {}
    wanted = sorted([name for name in names if "_cuda" in name and name.endswith(".dist-info")])
    return dict(name.removesuffix(".dist-info").partition("-")[::2] for name in wanted)


def _toolkit_folders() -> Iterator[str]:
    """Yields the folders that may hold a toolkit's NVRTC, in the order in which CuPy looks."""
    yield from (os.path.join(root, "lib") for root in (sys.prefix, os.environ.get("CONDA_PREFIX")) if root)
    yield from filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    for root in filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH"))):
        yield from (os.path.join(root, "lib64"), os.path.join(root, "lib"))
    yield from _SYSTEM_FOLDERS


def _ask_version(path: str) -> str:
    """Loads NVRTC to ask for its version. It does not tell its patch level, so its digest stands in for that."""
    with open(path, "rb") as file:
        return f"{library.version(path)} ({digest(file.read())})"
