"""What running kernels needs of a device."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from kernelcache.entries.entry import Entry
from kernelcache.jitting.planning.geometry import Geometry
from kernelcache.jitting.planning.kernel import Kernel
from kernelcache.jitting.tracing.dtypes import DType, HostArray

# Starts a kernel, given the buffer of each of its arrays, and then its numbers as NumPy scalars.
Launcher = Callable[[tuple[Any, ...]], None]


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
