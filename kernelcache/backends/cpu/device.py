"""Loads and calls C kernels."""

import ctypes
import os
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import numpy.typing as npt
import xxhash

from kernelcache.backends.base import Launcher, LoadError
from kernelcache.backends.cpu.levels import host_runs, host_target
from kernelcache.backends.geometry import Geometry
from kernelcache.backends.render import DENSE
from kernelcache.cache import forks
from kernelcache.cache.entry import Entry
from kernelcache.errors import DeviceError
from kernelcache.graph.dtypes import DType
from kernelcache.graph.kernel import Kernel

_NUMBER_TYPES: dict[str, Any] = {
    "bool": ctypes.c_bool, "float16": ctypes.c_float, "float32": ctypes.c_float, "float64": ctypes.c_double,
    **{f"{sign}int{bits}": getattr(ctypes, f"c_{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)},
}  # fmt: skip


class Cpu:
    def __init__(self) -> None:
        # Libraries are never unloaded: another thread may be running one.
        self._libraries: dict[int, ctypes.CDLL] = {}
        self._context = nullcontext()

    def __str__(self) -> str:
        return "the CPU (NumPy)"

    @property
    def target(self) -> str:
        return host_target()

    def current(self) -> AbstractContextManager[object]:
        return self._context

    def runs(self, target: str) -> bool:
        return host_runs(target)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        return np.empty(shape, dtype)

    def upload(self, values: npt.NDArray[Any]) -> Any:
        return values

    def copy_in(self, values: npt.NDArray[Any]) -> Any:
        return np.array(values, order="C")

    def deferred(self, call: Callable[[], Any]) -> Callable[[], Any]:
        return call

    def address(self, array: Any) -> int:
        return int(array.ctypes.data)

    def matmul(self, left: Any, right: Any, result: Any) -> None:
        np.matmul(left, right, out=result)

    def load(self, entry: Entry) -> ctypes.CDLL:
        digest = xxhash.xxh3_128_intdigest(entry.binary)
        return self._libraries.get(digest) or self._libraries.setdefault(digest, _open_library(entry.binary, digest))

    def launcher(self, module: ctypes.CDLL, symbol: str, kernel: Kernel, geometry: Geometry) -> Launcher:
        try:
            # Subscripting makes a new function object, so these argtypes are ours alone.
            function = module[symbol + DENSE * geometry.dense]
        except AttributeError as error:
            raise LoadError(f"it has no function {symbol}") from error
        integers = [ctypes.c_int64(value) for value in (*geometry.sizes, *geometry.strides)]
        function.restype = None
        function.argtypes = [
            *[ctypes.c_void_p] * len(kernel.arrays),
            *[_NUMBER_TYPES[dtype] for dtype in kernel.numbers],
            *[ctypes.c_int64] * len(integers),
        ]
        return lambda addresses, numbers: function(*addresses, *numbers, *integers)


def _open_library(binary: bytes, digest: int) -> ctypes.CDLL:
    """The loader answers a path that it has seen with the earlier library, so each path spells its digest."""
    try:
        with forks.no_fork():
            if not (hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd")):
                with tempfile.NamedTemporaryFile(prefix=f"kernelcache-{digest:032x}-", suffix=".so") as file:
                    return _write_and_open(file, binary, file.name)
            # A file in memory needs no free disk, and no folder that allows execution.
            with open(os.memfd_create("kernelcache"), "wb") as file:
                detours = "".join("./" if digit == "1" else "/" for digit in f"{digest:0128b}")
                return _write_and_open(file, binary, f"/proc/self/fd/{detours}{file.fileno()}")
    except OSError as error:
        raise DeviceError(f"a kernel cannot be put where the loader can read it: {error}") from error


def _write_and_open(file: Any, binary: bytes, path: str) -> ctypes.CDLL:
    file.write(binary)
    file.flush()
    try:
        return ctypes.CDLL(path)
    except OSError as error:
        raise LoadError(str(error).replace(f"{path}: ", "").replace(path, "the kernel")) from None


CPU = Cpu()
