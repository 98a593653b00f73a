"""Launches kernels on a GPU for any array library, and allocates and multiplies there through CuPy."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from operator import mod
from typing import Any

import numpy as np

from kernelcache.compilers.gpu import Gpu, current_gpu, import_cupy
from kernelcache.errors import DeviceError
from kernelcache.jitting.codegen.cuda_check import CHECK
from kernelcache.jitting.codegen.cuda_dialect import THREADS
from kernelcache.jitting.devices.cuda_indices import sweeps
from kernelcache.jitting.devices.cuda_launch import can_be_dense, configure
from kernelcache.jitting.devices.device import IndexCheck, Launcher
from kernelcache.jitting.devices.views import replayed
from kernelcache.jitting.planning.geometry import Geometry
from kernelcache.jitting.planning.kernel import Kernel
from kernelcache.jitting.planning.memory import View
from kernelcache.jitting.tracing.dtypes import INT64, TYPES, DType, HostArray

# CUDA's handles for the legacy default stream, and for the default stream of whichever thread uses it.
_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2

# What cannot be part of a CUDA graph, and what to do instead.
UPLOAD = "a first call copies its constants to the GPU", "call the function once before the capture"
COPY_IN = "a host array is read only once, not at each replay", "pass an array that is on the GPU"
SUBMIT = "a submitted call waits for the GPU", "call the function directly"
_MATMUL = "CuPy does not call cuBLAS", "capture with torch tensors, or leave the matrix product outside"


class Launching(ABC):
    """What a GPU does in the same way for every array library."""

    multiplies_strided = False

    @abstractmethod
    def function(self, module: Any, symbol: str) -> Any:
        """Finds a kernel in a loaded module, as a function of a grid, a block and NumPy scalars.

        That function launches on the library's current stream.
        """

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        """Allocates an uninitialized array from the library's pool."""

    @abstractmethod
    def address(self, array: Any) -> int:
        """Returns the device address of an array's first element."""

    @abstractmethod
    def pinned_word(self) -> HostArray:
        """Allocates one uninitialized int64 in pinned memory, which a kernel can write at the host's address."""

    @abstractmethod
    def wait(self) -> None:
        """Waits for the work that the current stream has."""

    @abstractmethod
    def is_capturing(self) -> bool:
        """Whether the current stream is being captured into a CUDA graph."""

    @abstractmethod
    def keep_if_capturing(self, *used: object) -> None:
        """Ensures that what a launch uses outlives the CUDA graph that is being captured, if there is one."""

    def refuse_if_capturing(self, cause: str, advice: str) -> None:
        """Raises DeviceError if a CUDA graph is being captured."""
        if self.is_capturing():
            raise DeviceError(f"this cannot be captured in a CUDA graph, where {cause}; {advice}")

    def launcher(self, module: Any, symbol: str, kernel: Kernel, geometry: Geometry) -> Launcher:
        """Returns a function that launches the kernel.

        Each launch uses the dense variant if the geometry and the arrays' alignment allow it.
        """
        configurations = [configure(kernel, geometry, dense=False)]
        if can_be_dense(kernel, geometry):
            configurations.append(configure(kernel, geometry, dense=True))
        variants = [(self.function(module, symbol + each.suffix), each) for each in configurations]
        offsets, alignments = geometry.offsets, variants[-1][1].alignments
        # The kernel takes a 16-bit float as a float.
        halves = [position for position, dtype in enumerate(kernel.numbers) if TYPES[dtype].narrow]

        def launch(objects: tuple[Any, ...]) -> None:
            addresses = [self.address(buffer) + offset for buffer, offset in zip(objects, offsets)]
            numbers = list(objects[len(offsets) :])
            for position in halves:
                numbers[position] = np.float32(numbers[position])
            function, (_, stages, scratch, _) = variants[0 if any(map(mod, addresses, alignments)) else -1]
            # A memory pool hands this memory only to later work on the same stream, so it can be dropped at once.
            partials = self.empty((scratch,), INT64) if scratch else None
            last = () if scratch is None else (np.uint64(0 if partials is None else self.address(partials)),)
            self.keep_if_capturing(function, objects, partials)
            for grid, integers in stages:
                function(grid, (THREADS,), (*map(np.uint64, addresses), *numbers, *integers, *last))

        return launch

    def index_check(self, module: Any, symbol: str, indices: View, size: int) -> IndexCheck:
        """Returns a function that compares these indices with an axis of this size, and waits for the answer.

        No Python runs in a CUDA graph's replay, so there a bad index fails a device-side assertion, as in torch.
        """
        function, launches = self.function(module, symbol + CHECK), list(sweeps(indices, size))

        def launch(buffer: Any, found: int) -> None:
            for grid, offset, integers in launches:
                function(grid, (THREADS,), (np.uint64(self.address(buffer) + offset), *integers, np.uint64(found)))

        def check(buffer: Any) -> int | None:
            if self.is_capturing():
                self.keep_if_capturing(function, buffer)
                launch(buffer, 0)
                return None
            found = self.pinned_word()
            found[0] = 0
            launch(buffer, found.ctypes.data)
            self.wait()
            return int(found[0]) or None

        return check


class CudaDevice(Gpu, Launching):
    """A GPU that `kc.jit` runs on, with CuPy arrays."""

    view_of: Any = staticmethod(replayed)

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._kept_for_ever: list[object] = []

    def current(self) -> AbstractContextManager[object]:
        """Returns a context in which this GPU is CuPy's current device."""
        device: AbstractContextManager[object] = self._device
        return device

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        """Allocates an uninitialized array from CuPy's pool."""
        return self._cupy.empty(shape, dtype)

    def upload(self, values: HostArray) -> Any:
        """Copies a host array to the GPU, and waits for the copy."""
        self.refuse_if_capturing(*UPLOAD)
        # Blocking, since later calls may use the array on any stream.
        return self._copy(values, blocking=True)

    def copy_in(self, values: HostArray) -> Any:
        """Copies a host array to the GPU in C order, on the current stream."""
        self.refuse_if_capturing(*COPY_IN)
        # CuPy reads a pinned array only when the stream gets to it, by when the caller may have refilled its own.
        try:
            memory = self._cupy.cuda.alloc_pinned_memory(max(values.nbytes, 1))
            staged = np.ndarray(values.shape, values.dtype, memory)
        except self._cupy.cuda.runtime.CUDARuntimeError:
            staged = np.empty(values.shape, values.dtype)
        staged[...] = values
        return self._copy(staged, blocking=False)

    def _copy(self, values: HostArray, blocking: bool) -> Any:
        # CuPy would fill a 0-d array with a kernel of its own, so every array goes with one more axis.
        return self._cupy.asarray(values[None], order="C", blocking=blocking)[0, ...]

    def deferred(self, call: Callable[[], Any]) -> Callable[[], Any]:
        """Wraps `call` to run on this GPU after the work that the current stream has now, and then wait for it."""
        self.refuse_if_capturing(*SUBMIT)
        stream, queued = self._cupy.cuda.get_current_stream(self.index), None
        if stream.ptr == _PER_THREAD_STREAM:
            with self._device:
                queued = stream.record()
            # On another thread that handle is another stream, whose pool would reuse a result's memory while the
            # caller's stream still reads it. The legacy stream waits for the default streams of all threads.
            stream = self._cupy.cuda.Stream.from_external(_LegacyStream())

        def finished() -> Any:
            # For good: going back to a thread's first device, GPU 0, would make a context there.
            self._device.use()
            with stream:
                if queued is not None:
                    stream.wait_event(queued)
                result = call()
                stream.record().synchronize()
            return result

        return finished

    def address(self, array: Any) -> int:
        """Returns the device address of an array's first element."""
        return int(array.data.ptr)

    def matmul(self, left: Any, right: Any, result: Any) -> None:
        """Stores `left @ right` in `result`. Raises DeviceError if cuBLAS is missing."""
        self.refuse_if_capturing(*_MATMUL)
        try:
            self._cupy.matmul(left, right, out=result)
        except ImportError as error:
            raise DeviceError(
                f"a matrix product needs cuBLAS ({error}); install kernelcache's cuda12 or cuda13 extra"
            ) from error

    def pinned_word(self) -> HostArray:
        """Allocates one uninitialized int64 from CuPy's pool of pinned memory."""
        return np.ndarray((1,), INT64, self._cupy.cuda.alloc_pinned_memory(INT64.itemsize))

    def wait(self) -> None:
        """Waits for the work that CuPy's current stream on this GPU has."""
        self._cupy.cuda.get_current_stream(self.index).synchronize()

    def is_capturing(self) -> bool:
        """Whether CuPy's current stream on this GPU is being captured."""
        stream = self._cupy.cuda.get_current_stream(self.index)
        # The legacy stream cannot be, and asking it is an error while another stream is.
        return bool(stream.ptr > _LEGACY_STREAM and stream.is_capturing())

    def keep_if_capturing(self, *used: object) -> None:
        """Keeps a captured launch's module and memory, which CuPy's pool would otherwise hand out between replays."""
        if self.is_capturing():
            # CuPy hands this list on to the Graph. It has none for a capture that another library began.
            held = getattr(self._cupy.cuda.get_current_stream(self.index), "_graph_host_funcargs", None)
            (self._kept_for_ever if held is None else held).append(used)


class _LegacyStream:
    """The legacy default stream. `Stream.null` is not it when CuPy uses a default stream for each thread."""

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, _LEGACY_STREAM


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
