"""Finds a GPU and loads cubins on it, through CuPy."""

from functools import cache, cached_property
from typing import Any

from kernelcache.entries.entry import Entry
from kernelcache.errors import DeviceError, LoadError
from kernelcache.support.imports import import_now
from kernelcache.support.table import Table

_WITHOUT_A_GPU = "To compile without a GPU, name a target such as sm_90."
# The driver's codes for an image that is invalid, for another GPU, of too new a version, or lacks the symbol.
REJECTIONS = (200, 209, 218, 222, 300, 500)
# A launcher keeps its own module loaded, so one that leaves this table is at worst loaded again.
_MODULES = 4096


class Gpu:
    """One CUDA device, and the modules that have been loaded on it."""

    def __init__(self, index: int) -> None:
        self._cupy = import_cupy()
        self._device = self._cupy.cuda.Device(index)
        self._modules: Table[bytes, Any] = Table(_MODULES)
        self.index = index

    def __str__(self) -> str:
        return f"cuda:{self.index}"

    @cached_property
    def target(self) -> str:
        """Its architecture, such as sm_90."""
        # CuPy's own choice of architecture asks NVRTC for its version, which would map the library.
        return f"sm_{self._device.compute_capability}"

    def runs(self, target: str) -> bool:
        """Whether a cubin that was built for `target` runs on it."""
        return runs_on(target, self.target)

    def load(self, entry: Entry) -> Any:
        """Loads a cubin once, however often it is asked for, or raises LoadError."""
        if (module := self._modules.get(entry.binary)) is None:
            module = self._cupy.cuda.Module()
            refusable(self._cupy, module.load, entry.binary)
        return self._modules.insert(entry.binary, module)

    def function(self, module: Any, symbol: str) -> Any:
        """Finds a kernel in a loaded module, or raises LoadError."""
        return refusable(self._cupy, module.get_function, symbol)


def runs_on(built_for: str, device: str) -> bool:
    """Whether a cubin runs on a device. It does on later minor versions too, unless its target ends in `a`."""
    if not built_for.startswith("sm_"):
        return False
    wanted, present = int(built_for[3:].rstrip("af")), int(device[3:])
    return wanted == present or (not built_for.endswith("a") and wanted // 10 == present // 10 and wanted < present)


def refusable(cupy: Any, call: Any, argument: object) -> Any:
    """Returns `call(argument)`, and turns the driver's refusal of a binary into a LoadError."""
    try:
        return call(argument)
    except cupy.cuda.driver.CUDADriverError as error:
        if error.status not in REJECTIONS:
            raise
        raise rejection(error) from error


def rejection(cause: object) -> LoadError:
    """Makes the error for a binary that the driver has refused with one of REJECTIONS."""
    return LoadError(f"{cause}; the driver may be older than the NVRTC that built it")


@cache
def gpu(index: int) -> Gpu:
    """Returns the one Gpu for a device index."""
    return Gpu(index)


def current_gpu() -> Gpu:
    """Returns this thread's current device, or raises DeviceError if there is none."""
    runtime = import_cupy().cuda.runtime
    try:
        runtime.getDeviceCount()
        return gpu(runtime.getDevice())
    except runtime.CUDARuntimeError as error:
        raise DeviceError(
            f"no GPU can be used ({error}); install or update the NVIDIA driver, and check CUDA_VISIBLE_DEVICES. "
            + _WITHOUT_A_GPU
        ) from None


def import_cupy() -> Any:
    """Imports CuPy, or raises DeviceError."""
    try:
        return import_now("cupy")
    except ImportError as error:
        raise DeviceError(
            "running on a GPU needs CuPy; install kernelcache's cuda13 extra, or cuda12 for an older driver. "
            + _WITHOUT_A_GPU
        ) from error
