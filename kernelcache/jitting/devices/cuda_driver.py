"""Loads and launches cubins through the CUDA driver itself, so that a job on torch tensors needs no CuPy."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_void_p
from functools import cache
from typing import Any

import numpy as np

from kernelcache.compilers.gpu import REJECTIONS, rejection
from kernelcache.errors import DeviceError

# Each returns a status, which is 0 for success.
_PARAMETERS: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuModuleLoadData": [POINTER(c_void_p), c_char_p],
    "cuModuleGetFunction": [POINTER(c_void_p), c_void_p, c_char_p],
    # The function; the grid, the block and the shared bytes; the stream, the arguments and further options.
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_char_p), c_void_p],
}


class Context:
    """A GPU's primary context, which torch uses too.

    It is made current for each call and no longer, so any thread may call, and its current device stays as it was.
    """

    def __init__(self, index: int) -> None:
        device, self._handle = c_int(), c_void_p()
        _call("cuInit", 0)
        _call("cuDeviceGet", byref(device), index)
        _call("cuDevicePrimaryCtxRetain", byref(self._handle), device)

    def load(self, cubin: bytes) -> c_void_p:
        """Loads a module for the life of the process, or raises LoadError."""
        module = c_void_p()
        self._call("cuModuleLoadData", byref(module), cubin)
        return module

    def function(self, module: c_void_p, symbol: str) -> c_void_p:
        """Finds a kernel in a module, or raises LoadError."""
        function = c_void_p()
        self._call("cuModuleGetFunction", byref(function), module, symbol.encode())
        return function

    def launch(
        self, function: c_void_p, grid: tuple[int, int], threads: int, stream: int, arguments: Sequence[np.generic]
    ) -> None:
        """Queues a kernel on a stream. The driver copies each argument's bytes before it returns."""
        pointers = (c_char_p * len(arguments))(*[each.tobytes() for each in arguments])
        self._call("cuLaunchKernel", function, *grid, 1, threads, 1, 1, 0, stream, pointers, None)

    def _call(self, name: str, *arguments: Any) -> None:
        _call("cuCtxPushCurrent_v2", self._handle)
        try:
            _call(name, *arguments)
        finally:
            # Unchecked, so that it cannot hide the call's own error.
            _driver().cuCtxPopCurrent_v2(byref(c_void_p()))


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        text = c_char_p()
        _driver().cuGetErrorName(status, byref(text))
        error = text.value.decode() if text.value else f"error {status}"
        if name.startswith("cuModule") and status in REJECTIONS:
            raise rejection(error)
        raise DeviceError(f"the CUDA driver's {name} failed with {error}")


@cache
def _driver() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise DeviceError(f"the CUDA driver cannot be loaded ({error}); install the NVIDIA driver") from None
    for name, parameters in _PARAMETERS.items():
        getattr(library, name).argtypes = parameters
    return library
