"""A GPU made of the host's memory and processor.

Arrays are real cupy.ndarrays over host memory, and kernelcache's own device code runs unchanged. Only the
CuPy calls that need the driver are replaced. Any other one, such as a kernel of CuPy's own, fails.
"""

import contextlib
import ctypes
import os
import re
import subprocess
import threading
import weakref
from pathlib import Path
from typing import NamedTuple

import cupy
import numpy as np
import xxhash

from kernelcache.jitting.devices import cuda
from kernelcache.workflows.explaining.describe import sources_of
from tools.cupy_modules import driver_error

HERE = Path(__file__).parent
GUARD = 256
# NaN as any float, so a read outside a buffer, or of memory never written, spoils the result.
POISON = 0xFF
# A GPU faults on a load that is not aligned to its size.
STRICT_ALIGNMENT = ("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error")
# Linking with libstdc++, which nothing here uses, would take twice as long as compiling a kernel.
LIBRARIES = ("-nodefaultlibs", "-lm", "-lc", "-lgcc")
ASSERTION = 4
FAILURES = {-1: "arguments do not fit the parameters", 1: "deadlock", 2: "bad shuffle", 3: "bad grid"}


class Launched(NamedTuple):
    device: int
    symbol: str
    source: str
    grid: tuple
    arguments: tuple
    stream: object


def build_library(folder, source, *options):
    path = folder / f"{xxhash.xxh3_64_hexdigest(source.encode())}.so"
    if not path.exists():
        flags = ["-std=c++17", "-shared", "-fPIC", "-ffp-contract=off", f"-I{HERE}", *options]
        # Another process may be building the same library.
        draft = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
        subprocess.run(["g++", *flags, "-x", "c++", "-", "-o", draft, *LIBRARIES], input=source.encode(), check=True)
        with contextlib.suppress(FileExistsError):
            path.hardlink_to(draft)
    return path


class Stream:
    """Work runs at once here, so a stream only notes what was done with it. It serves as its own events."""

    def __init__(self, streams, ptr=None):
        self.streams, self.ptr = streams, id(self) if ptr is None else ptr
        self.waited_for, self.ordered_after = 0, []
        # While a capture lasts, CuPy's streams have this list, which they then hand to the graph.
        self._graph_host_funcargs = None

    def __enter__(self):
        self.outer, self.streams.current = self.streams.current, self
        return self

    def __exit__(self, *_):
        self.streams.current = self.outer

    def record(self):
        return self

    def wait_event(self, event):
        self.ordered_after.append(event)

    def synchronize(self):
        assert not self.is_capturing()
        self.waited_for += 1

    def begin_capture(self):
        self._graph_host_funcargs = []

    def is_capturing(self):
        return self._graph_host_funcargs is not None

    def end_capture(self):
        """Returns all that the graph keeps alive."""
        graph, self._graph_host_funcargs = self._graph_host_funcargs, None
        return graph


class Streams(threading.local):
    """Each thread's current stream, and its stack of current devices."""

    def __init__(self):
        self.current = Stream(self, ptr=0)
        self.devices = [0]


class Simulator:
    def __init__(self, monkeypatch, folder, architectures=("90", "90", "80")):
        self.architectures = architectures = list(architectures)
        self.folder = folder
        ctypes.CDLL(build_library(folder, (HERE / "scheduler.cpp").read_text(), "-O2"), ctypes.RTLD_GLOBAL)
        self.launches, self.loads, self.products, self.copies = [], [], 0, 0
        self.streams = Streams()
        # The devices that have been made current, which since CUDA 12 makes a context there.
        self.contexts = set()
        # Each host array that CuPy was given to copy in its own time.
        self.copied_later = []
        self.sources = {}
        self.allocations = weakref.WeakValueDictionary()
        simulator, real_load = self, cuda.Gpu.load

        class Device:
            def __init__(self, index):
                self.id, self.compute_capability = index, architectures[index]

            def __enter__(self):
                simulator.current.append(self.id)
                simulator.contexts.add(self.id)

            def __exit__(self, *_):
                simulator.current.pop()
                simulator.contexts.add(simulator.current[-1])

            def use(self):
                simulator.current[-1] = self.id
                simulator.contexts.add(self.id)

        def load(gpu, entry):
            self.sources[entry.binary] = sources_of(entry)["kernel.cu"]
            return real_load(gpu, entry)

        monkeypatch.setattr(cuda.Gpu, "load", load)
        monkeypatch.setattr(cupy.cuda, "Device", Device)
        monkeypatch.setattr(cupy.cuda, "Module", lambda: Module(self))
        monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", lambda: len(architectures))
        monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda: self.current[-1])
        monkeypatch.setattr(cupy, "empty", self.empty)
        monkeypatch.setattr(cupy, "asarray", self.asarray)
        monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda device_id=-1: self.streams.current)
        monkeypatch.setattr(cupy.cuda, "alloc_pinned_memory", bytearray)
        monkeypatch.setattr(cupy.cuda.Stream, "from_external", lambda it: Stream(self.streams, it.__cuda_stream__()[1]))
        monkeypatch.setattr(cupy, "matmul", self.matmul)

    @property
    def current(self):
        return self.streams.devices

    def empty(self, shape, dtype, index=None):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        block = np.full(size + 2 * GUARD, POISON, np.uint8)
        self.allocations[id(block)] = block
        index = self.current[-1] if index is None else index
        memory = cupy.cuda.UnownedMemory(block.ctypes.data + GUARD, size, block, index)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))

    def to_device(self, values, index=None):
        array = self.empty(values.shape, values.dtype, index)
        host_view(array)[...] = values
        return array

    def asarray(self, values, order, blocking):
        assert values.ndim, "CuPy would run a kernel of its own"
        self.copies += 1
        if not blocking:
            self.copied_later.append(values)
        return self.to_device(values)

    def to_host(self, array):
        return host_view(array).copy()

    def matmul(self, left, right, out):
        """Refuses whatever would make CuPy run a kernel of its own instead of only calling cuBLAS."""
        assert left.dtype == right.dtype == out.dtype
        assert out.dtype.kind == "f"
        assert out.flags.c_contiguous
        assert left.ndim == right.ndim >= 2
        assert left.shape[:-2] == right.shape[:-2]
        if left.size and right.size:
            assert out.shape != (1, 1)
            assert left.ndim == 2 or out.dtype != np.float16
            assert all(
                each.flags.c_contiguous or (each.ndim == 2 and each.flags.f_contiguous) for each in (left, right)
            )
        self.products += 1
        np.matmul(host_view(left), host_view(right), out=host_view(out))

    def check_guards(self):
        for block in list(self.allocations.values()):
            assert (block[:GUARD] == POISON).all(), "wrote outside a buffer"
            assert (block[-GUARD:] == POISON).all(), "wrote outside a buffer"


class Module:
    def __init__(self, simulator):
        self.simulator = simulator

    def load(self, cubin):
        if not cubin.startswith(b"\x7fELF"):
            raise driver_error(200)
        self.cubin, self.device = cubin, self.simulator.current[-1]
        self.source = self.simulator.sources[cubin]
        self.simulator.loads.append((self.device, cubin))
        exports = "".join(f"SIM_EXPORT({name})\n" for name in re.findall(r"__global__ .*?\b(kc_\w+)\(", self.source))
        source = f'#include "cuda.h"\n{self.source}{exports}'
        self.library = ctypes.CDLL(build_library(self.simulator.folder, source, *STRICT_ALIGNMENT))

    def get_function(self, symbol):
        if symbol.encode() + b"\0" not in self.cubin:
            raise driver_error(500)
        simulator = self.simulator

        def launch(grid, block, arguments):
            assert simulator.current[-1] == self.device
            assert all(isinstance(each, np.generic) for each in arguments)
            values = [np.array(each) for each in arguments]
            pointers = (ctypes.c_void_p * len(values))(*[each.ctypes.data for each in values])
            sizes = (ctypes.c_int * len(values))(*[each.itemsize for each in values])
            status = self.library[f"launch_{symbol}"](pointers, sizes, len(values), *grid, *block)
            if status == ASSERTION:
                raise driver_error(710)
            assert status == 0, FAILURES[status]
            simulator.launches.append(
                Launched(self.device, symbol, self.source, grid, arguments, simulator.streams.current)
            )
            simulator.check_guards()

        return launch


def host_view(array):
    class Exposed:
        owner = array

    Exposed.__array_interface__ = {
        "version": 3,
        "shape": array.shape,
        "strides": array.strides,
        "typestr": f"V{array.itemsize}",
        "data": (array.data.ptr, False),
    }
    return np.asarray(Exposed()).view(array.dtype)
