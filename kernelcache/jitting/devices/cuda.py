"""Launches, allocates and multiplies on a GPU, through CuPy."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from operator import mod
from typing import Any

import numpy as np

from kernelcache.compilers.gpu import Gpu, current_gpu, import_cupy
from kernelcache.errors import DeviceError
from kernelcache.jitting.codegen.cuda_dialect import THREADS
from kernelcache.jitting.codegen.render import DENSE
from kernelcache.jitting.devices.cuda_launch import can_be_dense, configure
from kernelcache.jitting.devices.device import Launcher
from kernelcache.jitting.planning.geometry import Geometry
from kernelcache.jitting.planning.kernel import Kernel
from kernelcache.jitting.tracing.dtypes import INT64, TYPES, DType, HostArray


class CudaDevice(Gpu):
    """A GPU that `kc.jit` runs on."""

    def current(self) -> AbstractContextManager[object]:
        """Returns a context in which this GPU is CuPy's current device."""
        device: AbstractContextManager[object] = self._device
        return device

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        """Allocates an uninitialized array from CuPy's pool."""
        return self._cupy.empty(shape, dtype)

    def upload(self, values: HostArray) -> Any:
        """Copies a host array to the GPU, and waits for the copy."""
        # Blocking, since later calls may use the array on any stream.
        return self.copy_in(values, blocking=True)

    def copy_in(self, values: HostArray, blocking: bool = False) -> Any:
        """Copies a host array to the GPU in C order, on the current stream."""
        # CuPy stages the values in pinned memory from its own pool, and keeps that until the copy is done.
        # It would fill a 0-d array with a kernel of its own, so every array goes with one more axis.
        return self._cupy.asarray(values[None], order="C", blocking=blocking)[0, ...]

    def deferred(self, call: Callable[[], Any]) -> Callable[[], Any]:
        """Wraps `call` to run on this GPU and the stream that is current now, and then wait for that stream."""
        with self._device:
            stream = self._cupy.cuda.get_current_stream()

        def finished() -> Any:
            with self._device, stream:
                result = call()
                stream.record().synchronize()
            return result

        return finished

    def address(self, array: Any) -> int:
        """Returns the device address of an array's first element."""
        return int(array.data.ptr)

    def matmul(self, left: Any, right: Any, result: Any) -> None:
        """Stores `left @ right` in `result`. Raises DeviceError if cuBLAS is missing."""
        try:
            self._cupy.matmul(left, right, out=result)
        except ImportError as error:
            raise DeviceError(
                f"a matrix product needs cuBLAS ({error}); install kernelcache's cuda12 or cuda13 extra"
            ) from error

    def launcher(self, module: Any, symbol: str, kernel: Kernel, geometry: Geometry) -> Launcher:
        """Returns a function that launches the kernel.

        Each launch uses the dense variant if the geometry and the arrays' alignment allow it.
        """
        variants = [(self.function(module, symbol), configure(kernel, geometry, dense=False))]
        if can_be_dense(kernel, geometry):
            variants.append((self.function(module, symbol + DENSE), configure(kernel, geometry, dense=True)))
        offsets, alignments = geometry.offsets, variants[-1][1].alignments
        # The kernel takes a 16-bit float as a float.
        halves = [position for position, dtype in enumerate(kernel.numbers) if TYPES[dtype].narrow]

        def launch(objects: tuple[Any, ...]) -> None:
            addresses = [buffer.data.ptr + offset for buffer, offset in zip(objects, offsets)]
            numbers = list(objects[len(offsets) :])
            for position in halves:
                numbers[position] = np.float32(numbers[position])
            function, (stages, scratch, _) = variants[0 if any(map(mod, addresses, alignments)) else -1]
            # CuPy's pool hands this memory only to later work on the same stream, so it can be dropped at once.
            partials = self.empty((scratch,), INT64) if scratch else None
            last = () if scratch is None else (np.uint64(0 if partials is None else partials.data.ptr),)
            for grid, integers in stages:
                # With no stream named, CuPy launches on the current one.
                function(grid, (THREADS,), (*map(np.uint64, addresses), *numbers, *integers, *last))

        return launch


@cache
def cuda_device(index: int) -> CudaDevice:
    """Returns the one CudaDevice for this index, without checking that the GPU exists."""
    return CudaDevice(index)


def current_device() -> CudaDevice:
    """Returns this thread's current GPU, or raises DeviceError if none can be used."""
    return cuda_device(current_gpu().index)


def numbered_device(index: int) -> CudaDevice:
    """Returns the GPU with this index, or raises DeviceError if there is none."""
    current_gpu()
    if index >= (count := import_cupy().cuda.runtime.getDeviceCount()):
        raise DeviceError(f"there is no cuda:{index}; this process sees {count}, numbered from 0")
    return cuda_device(index)
