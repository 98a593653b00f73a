"""Loads and calls C kernels."""

import _ctypes
import ctypes
import errno
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from kernelcache.compilers.cc.levels import host_runs, host_target
from kernelcache.entries.entry import Entry
from kernelcache.errors import DeviceError, LoadError
from kernelcache.jitting.codegen import c_call, c_python
from kernelcache.jitting.devices.device import IndexCheck, Launcher
from kernelcache.jitting.devices.views import replayed
from kernelcache.jitting.planning.geometry import Geometry
from kernelcache.jitting.planning.kernel import Kernel
from kernelcache.jitting.planning.memory import View
from kernelcache.jitting.tracing.dtypes import INT64, HostArray
from kernelcache.support import forks
from kernelcache.support.imports import late
from kernelcache.support.limits import cause_of

if TYPE_CHECKING:
    import tempfile
else:
    tempfile = late("tempfile")

# A Python that was built for an old glibc, as conda-forge's is, has no `os.memfd_create`.
_LIBC = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1

_word_at = ctypes.c_size_t.from_address


class Cpu:
    """This machine's processor, as a Device."""

    empty: Any = staticmethod(np.empty)
    view_of: Any = staticmethod(replayed)
    multiplies_strided = True

    def __init__(self) -> None:
        # Their handles. Libraries are never unloaded: another thread may be running one.
        self._libraries: dict[int, int] = {}
        self._context = nullcontext()
        # Those of any kernel that has been loaded, for what all kernels have alike.
        self.builtins: c_python.Builtins | None = None

    def __str__(self) -> str:
        return "the CPU (NumPy)"

    @property
    def target(self) -> str:
        """Its level, such as x86-64-v3."""
        return host_target()

    def current(self) -> AbstractContextManager[object]:
        """Returns a context that does nothing, as there is only one CPU."""
        return self._context

    def runs(self, target: str) -> bool:
        """Whether a library that was built for `target` runs here."""
        return host_runs(target)

    def upload(self, values: HostArray) -> Any:
        """Returns a host array's values as kernels read them."""
        return values

    def copy_in(self, values: HostArray) -> Any:
        """Copies a host array in C order."""
        return np.array(values, order="C")

    def deferred(self, call: Callable[[], Any]) -> Callable[[], Any]:
        """Prepares `call` to be made on another thread."""
        return call

    def address(self, array: Any) -> int:
        """Returns the address of an array's first element."""
        return _word_at(id(array) + c_python.PAYLOAD).value

    def matmul(self, left: Any, right: Any, result: Any) -> None:
        """Stores `left @ right` in `result`."""
        np.matmul(left, right, out=result)

    def load(self, entry: Entry) -> int:
        """Loads a library once, however often it is asked for, or raises LoadError."""
        digest = xxhash.xxh3_128_intdigest(entry.binary)
        return self._libraries.get(digest) or self._libraries.setdefault(digest, _open_library(entry.binary, digest))

    def launcher(self, module: int, symbol: str, kernel: Kernel, geometry: Geometry) -> Launcher:
        """Returns a function that runs `symbol` with this geometry."""
        try:
            builtins = c_python.Builtins(module, symbol)
        except OSError as error:
            raise LoadError(f"it has no function {symbol}") from error
        self.builtins = builtins
        return builtins.launcher(c_call.pack(kernel, geometry))

    def index_check(self, module: Any, symbol: str, indices: View, size: int) -> IndexCheck:
        """Returns a function that compares these indices with an axis of this size."""
        view = replayed(indices)
        return lambda buffer: first_outside(view(buffer), size)


def first_outside(indices: HostArray, size: int) -> int | None:
    """Returns the first index that is outside an axis of this size, or None."""
    # NumPy too takes every index as an int64, in which the largest unsigned ones are negative.
    indices = np.asarray(indices, INT64)
    if indices.min() >= -size and indices.max() < size:
        return None
    return int(indices[(indices < -size) | (indices >= size)][0])


def _open_library(binary: bytes, digest: int) -> int:
    """Loads a library. The loader answers a known path with the earlier library, so each path spells its digest."""
    try:
        with forks.no_fork():
            if not (hasattr(_LIBC, "memfd_create") and os.path.isdir("/proc/self/fd")):
                with tempfile.NamedTemporaryFile(prefix=f"kernelcache-{digest:032x}-", suffix=".so") as file:
                    return _write_and_open(file, binary, file.name)
            # A file in memory needs no free disk, and no folder that allows execution.
            if (descriptor := _LIBC.memfd_create(b"kernelcache", _MFD_CLOEXEC)) < 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            with open(descriptor, "wb") as file:
                detours = f"{digest:0128b}".replace("1", "./").replace("0", "/")
                return _write_and_open(file, binary, f"/proc/self/fd/{detours}{file.fileno()}")
    except OSError as error:
        raise DeviceError(f"a kernel cannot be put where the loader can read it: {cause_of(error)}") from error


def _write_and_open(file: Any, binary: bytes, path: str) -> int:
    file.write(binary)
    file.flush()
    try:
        # `ctypes.CDLL` would also make a class for each, which takes a third as long as loading it.
        return _ctypes.dlopen(path, os.RTLD_NOW)
    except OSError as error:
        # The loader gives no error number, and this is no fault of the binary.
        if os.strerror(errno.EMFILE) in str(error):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE)) from None
        raise LoadError(str(error).replace(f"{path}: ", "").replace(path, "the kernel")) from None


CPU = Cpu()
