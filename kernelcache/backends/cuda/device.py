"""All that needs a real GPU: load, launch, allocate and multiply, through CuPy."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, cached_property
from operator import mod
from typing import Any

import numpy as np

from kernelcache.backends.base import Launcher, LoadError
from kernelcache.backends.cuda.dialect import THREADS
from kernelcache.backends.cuda.launch import can_be_dense, configure, runs_on
from kernelcache.backends.geometry import Geometry
from kernelcache.backends.render import DENSE
from kernelcache.cache.entry import Entry
from kernelcache.cache.table import Table
from kernelcache.errors import DeviceError
from kernelcache.graph.dtypes import INT64, DType, HostArray
from kernelcache.graph.kernel import Kernel

_WITHOUT_A_GPU = "To compile without a GPU, name a target such as sm_90."
# The driver's codes for an image that is invalid, for another GPU, of too new a version, or lacks the symbol.
_REJECTIONS = (200, 209, 218, 222, 300, 500)
# A launcher keeps its own module loaded, so one that leaves this table is at worst loaded again.
_MODULES = 4096


class Gpu:
    def __init__(self, index: int) -> None:
        self._cupy = import_cupy()
        self._device = self._cupy.cuda.Device(index)
        self._modules: Table[bytes, Any] = Table(_MODULES)
        self.index = index

    def __str__(self) -> str:
        return f"cuda:{self.index}"

    @cached_property
    def target(self) -> str:
        # CuPy's own choice of architecture asks NVRTC for its version, which would map the library.
        return f"sm_{self._device.compute_capability}"

    def current(self) -> AbstractContextManager[object]:
        device: AbstractContextManager[object] = self._device
        return device

    def runs(self, target: str) -> bool:
        return runs_on(target, self.target)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        return self._cupy.empty(shape, dtype)

    def upload(self, values: HostArray) -> Any:
        # Blocking, since later calls may use the array on any stream.
        return self.copy_in(values, blocking=True)

    def copy_in(self, values: HostArray, blocking: bool = False) -> Any:
        # CuPy stages the values in pinned memory from its own pool, and keeps that until the copy is done.
        # It would fill a 0-d array with a kernel of its own, so every array goes with one more axis.
        return self._cupy.asarray(values[None], order="C", blocking=blocking)[0, ...]

    def deferred(self, call: Callable[[], Any]) -> Callable[[], Any]:
        with self._device:
            stream = self._cupy.cuda.get_current_stream()

        def finished() -> Any:
            with self._device, stream:
                result = call()
                stream.record().synchronize()
            return result

        return finished

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def matmul(self, left: Any, right: Any, result: Any) -> None:
        try:
            self._cupy.matmul(left, right, out=result)
        except ImportError as error:
            raise DeviceError(
                f"a matrix product needs cuBLAS ({error}); install kernelcache's cuda12 or cuda13 extra"
            ) from error

    def load(self, entry: Entry) -> Any:
        if (module := self._modules.get(entry.binary)) is None:
            module = self._cupy.cuda.Module()
            refusable(self._cupy, module.load, entry.binary)
        return self._modules.insert(entry.binary, module)

    def function(self, module: Any, symbol: str) -> Any:
        return refusable(self._cupy, module.get_function, symbol)

    def launcher(self, module: Any, symbol: str, kernel: Kernel, geometry: Geometry) -> Launcher:
        variants = [
            (self.function(module, symbol + DENSE * dense), configure(kernel, geometry, dense=dense))
            for dense in (False, True)[: 1 + can_be_dense(kernel, geometry)]
        ]
        offsets, alignments = geometry.offsets, variants[-1][1].alignments
        # The kernel takes a float16 number as a float.
        halves = [position for position, dtype in enumerate(kernel.numbers) if dtype == "float16"]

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


def refusable(cupy: Any, call: Any, argument: object) -> Any:
    """Turns the driver's refusal of a binary into a LoadError."""
    try:
        return call(argument)
    except cupy.cuda.driver.CUDADriverError as error:
        if error.status not in _REJECTIONS:
            raise
        raise LoadError(f"{error}; the driver may be older than the NVRTC that built it") from error


@cache
def gpu(index: int) -> Gpu:
    return Gpu(index)


def current_gpu() -> Gpu:
    runtime = import_cupy().cuda.runtime
    try:
        runtime.getDeviceCount()
        return gpu(runtime.getDevice())
    except runtime.CUDARuntimeError as error:
        raise DeviceError(
            f"no GPU can be used ({error}); install or update the NVIDIA driver, and check CUDA_VISIBLE_DEVICES. "
            + _WITHOUT_A_GPU
        ) from None


def numbered_gpu(index: int) -> Gpu:
    current_gpu()
    if index >= (count := import_cupy().cuda.runtime.getDeviceCount()):
        raise DeviceError(f"there is no cuda:{index}; this process sees {count}, numbered from 0")
    return gpu(index)


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise DeviceError(
            "running on a GPU needs CuPy; install kernelcache's cuda13 extra, or cuda12 for an older driver. "
            + _WITHOUT_A_GPU
        ) from error
    return cupy
