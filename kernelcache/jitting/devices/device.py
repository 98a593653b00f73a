"""What running kernels needs of a device."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from kernelcache.entries.entry import Entry
from kernelcache.jitting.planning.geometry import Geometry
from kernelcache.jitting.planning.kernel import Kernel
from kernelcache.jitting.planning.memory import View
from kernelcache.jitting.tracing.dtypes import DType, HostArray

# Starts a kernel, given the buffer of each of its arrays, and then its numbers as NumPy scalars.
Launcher = Callable[[tuple[Any, ...]], None]
# Given the buffer of some indices, returns one that is out of range, or None.
IndexCheck = Callable[[Any], int | None]


class Device(Protocol):
    """A CPU or a GPU on which kernels run, with the array library that allocates and multiplies there."""

    @property
    def target(self) -> str:
        """The target to compile for, such as x86-64-v3 or sm_90."""

    @property
    def multiplies_strided(self) -> bool:
        """Whether `matmul` also takes matrices that are transposed, or cut out of larger ones, with no copy."""

    def current(self) -> AbstractContextManager[object]:
        """Returns a context that makes this the current device. Arrays are made and kernels launched inside it."""

    def runs(self, target: str) -> bool:
        """Whether a binary that was built for `target` runs on this device."""

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        """Allocates an uninitialized C-contiguous array."""

    def upload(self, values: HostArray) -> Any:
        """Returns a host array's values on this device, ready for use on any stream. It need not copy."""

    def copy_in(self, values: Any) -> Any:
        """Copies a host array to this device in C order. The caller may then change the host array at once.

        The copy is ready only for later work on the current stream.
        """

    def deferred(self, call: Callable[[], Any]) -> Callable[[], Any]:
        """Wraps `call` so that another thread can make it as this one would now, and wait for the device."""

    def address(self, array: Any) -> int:
        """Returns the address of an array's first element."""

    def view_of(self, view: View) -> Callable[[Any], Any]:
        """Returns a function that makes the view from its buffer's array."""

    def matmul(self, left: Any, right: Any, result: Any) -> None:
        """Stores `left @ right` in `result`."""

    def load(self, entry: Entry) -> object:
        """Loads a binary once, however often it is asked for, or raises LoadError."""

    def launcher(self, module: Any, symbol: str, kernel: Kernel, geometry: Geometry) -> Launcher:
        """Returns a function that runs `symbol`, from a module that `load` returned, with this geometry."""

    def index_check(self, module: Any, symbol: str, indices: View, size: int) -> IndexCheck:
        """Returns a function that compares these indices with an axis of this size.

        A GPU needs the module and symbol of a kernel that indexes by an array, and a CPU ignores them.
        """
