"""What a back end provides."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from kernelcache.backends.geometry import Geometry
from kernelcache.cache.entry import Entry
from kernelcache.errors import DeviceError
from kernelcache.graph.dtypes import DType, HostArray
from kernelcache.graph.kernel import Kernel

# Starts a kernel, given the buffer of each of its arrays, and then its numbers as NumPy scalars.
Launcher = Callable[[tuple[Any, ...]], None]


class LoadError(DeviceError):
    """The loader refused a binary, so another build of it may do."""


class Built(NamedTuple):
    binary: bytes
    log: str
    lowered_names: Mapping[str, str] = {}


class Toolchain(Protocol):
    @property
    def identity(self) -> str:
        """The compiler and its version to the patch level, with no path or time."""

    def compile(self, source: bytes, options: tuple[str, ...], target: str) -> Built: ...


class Device(Protocol):
    @property
    def target(self) -> str: ...

    def current(self) -> AbstractContextManager[object]:
        """The other methods, and launchers, are called inside this."""

    def runs(self, target: str) -> bool: ...

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any: ...

    def upload(self, values: HostArray) -> Any: ...

    def copy_in(self, values: HostArray) -> Any:
        """A copy in C order. Unlike `upload`'s, it is ready only for later work on the current stream."""

    def deferred(self, call: Callable[[], Any]) -> Callable[[], Any]:
        """Lets another thread make `call` as this one would now, and wait until the device has done it."""

    def address(self, array: Any) -> int: ...

    def matmul(self, left: Any, right: Any, result: Any) -> None: ...

    def load(self, entry: Entry) -> object:
        """Loads a binary once, however often it is asked for, or raises LoadError."""

    def launcher(self, module: Any, symbol: str, kernel: Kernel, geometry: Geometry) -> Launcher: ...
