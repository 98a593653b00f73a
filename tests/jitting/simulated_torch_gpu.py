"""Gives a CPU build of torch the simulator's GPUs.

A CUDA tensor is a real tensor over the simulator's guarded memory, which says that it is on a GPU. The driver's entry
points are real C function pointers, so kernelcache's calls of them are marshalled as they would be for libcuda.
"""

import contextlib
import ctypes
import re
import threading
import weakref
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint, c_void_p
from types import SimpleNamespace

import cupy
import numpy as np
import torch

from kernelcache.jitting.devices import cuda_driver, torch_devices
from kernelcache.workflows.explaining.describe import sources_of
from tests.simulator.gpu import Module, host_view

ARCHITECTURES = [(9, 0), (9, 0), (8, 0)]
# A handle must survive as a whole 64-bit pointer.
HANDLES = 1 << 40
PARAMETER_TYPES = {"long long": "i8", "double": "f8", "float": "f4", "int": "i4", "short": "i2", "char|bool": "i1"}
INVALID_CONTEXT = 201


class Stream:
    def __init__(self, device):
        self.device, self.cuda_stream = device, id(self)
        self.waited_for, self.is_capturing = 0, False

    def record_event(self):
        return self

    def synchronize(self):
        self.waited_for += 1


class Thread(threading.local):
    def __init__(self):
        self.device, self.streams, self.contexts = 0, {}, []


class TorchGpus:
    def __init__(self, monkeypatch, simulator):
        self.simulator, self.thread = simulator, Thread()
        self.default_streams = [Stream(index) for index in range(len(ARCHITECTURES))]
        # The stream of each launch, and the devices whose contexts have been used.
        self.streams, self.contexts = [], set()
        self.modules, self.functions, self.failures = [], [], []
        self.devices = weakref.WeakKeyDictionary()
        real_empty, real_to, real_device = torch.empty, torch.Tensor.to, torch.Tensor.device.__get__
        real_load, real_open = torch_devices.TorchGpu.load, ctypes.CDLL

        def empty(shape, *, dtype, device, pin_memory=False):
            if torch.device(device).type != "cuda":
                return real_empty(shape, dtype=dtype, device=device)
            memory = host_view(simulator.empty((max(int(np.prod(shape)), 1) * dtype.itemsize,), "uint8"))
            tensor = torch.from_numpy(memory).view(dtype)[: int(np.prod(shape))].view(shape).detach()
            self.devices[tensor.untyped_storage()] = torch.device(device)
            return tensor

        def to(tensor, device, non_blocking=False, **options):
            if isinstance(device, torch.dtype) or torch.device(device).type != "cuda":
                return real_to(tensor, device, **options)
            return empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor)

        def load(gpu, entry):
            simulator.sources[entry.binary] = sources_of(entry)["kernel.cu"]
            return real_load(gpu, entry)

        def device_of(tensor):
            return self.devices.get(tensor.untyped_storage()) or real_device(tensor)

        def open_library(name, *options):
            return self.driver() if name == "libcuda.so.1" else real_open(name, *options)

        monkeypatch.setattr(ctypes, "CDLL", open_library)
        monkeypatch.setattr(torch_devices.TorchGpu, "load", load)
        monkeypatch.setattr(torch, "empty", empty)
        monkeypatch.setattr(torch.Tensor, "to", to)
        monkeypatch.setattr(torch.Tensor, "device", property(device_of))
        raw = lambda index: self.current_stream(index).cuda_stream  # noqa: E731
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", raw, raising=False)
        for name, function in {
            "is_available": lambda: True,
            "device_count": lambda: len(ARCHITECTURES),
            "get_device_capability": ARCHITECTURES.__getitem__,
            "current_device": lambda: self.thread.device,
            "set_device": lambda index: setattr(self.thread, "device", index),
            "current_stream": self.current_stream,
            "stream": self.use_stream,
            "Stream": Stream,
            "is_current_stream_capturing": lambda: self.current_stream(self.thread.device).is_capturing,
        }.items():
            monkeypatch.setattr(torch.cuda, name, function)
        forget()

    def current_stream(self, index):
        return self.thread.streams.get(index, self.default_streams[index])

    @contextlib.contextmanager
    def use_stream(self, stream):
        outer, self.thread.streams[stream.device] = self.current_stream(stream.device), stream
        yield
        self.thread.streams[stream.device] = outer

    def driver(self):
        """Returns the entry points, with the prototypes of cuda.h. Each is given its own types back by `cast`."""
        handle = POINTER(c_void_p)
        entry_points = {
            "cuInit": (lambda flags: None, c_uint),
            "cuGetErrorName": (lambda status, text: text.__setitem__(0, b"CUDA_ERROR"), c_int, POINTER(c_char_p)),
            "cuDeviceGet": (lambda device, index: device.__setitem__(0, index), POINTER(c_int), c_int),
            "cuDevicePrimaryCtxRetain": (self.retain, handle, c_int),
            "cuCtxPushCurrent_v2": (lambda context: self.thread.contexts.append(context - HANDLES), c_void_p),
            "cuCtxPopCurrent_v2": (lambda out: out.__setitem__(0, HANDLES + self.thread.contexts.pop()), handle),
            "cuModuleLoadData": (self.load, handle, c_void_p),
            "cuModuleGetFunction": (self.get_function, handle, c_void_p, c_char_p),
            "cuLaunchKernel": (self.launch, c_void_p, *[c_uint] * 7, c_void_p, handle, handle),
        }
        self.callbacks = {
            name: CFUNCTYPE(c_int, *types)(self.status_of(f)) for name, (f, *types) in entry_points.items()
        }
        return SimpleNamespace(**{name: ctypes.cast(each, CFUNCTYPE(c_int)) for name, each in self.callbacks.items()})

    def status_of(self, function):
        def call(*arguments):
            try:
                return function(*arguments) or 0
            except cupy.cuda.driver.CUDADriverError as error:
                return error.status
            except Exception as error:
                self.failures.append(error)
                return 999

        return call

    def retain(self, context, device):
        self.contexts.add(device)
        context[0] = HANDLES + device

    def load(self, handle, image):
        if not self.thread.contexts:
            return INVALID_CONTEXT
        by_size = sorted(self.simulator.sources, key=len)
        # It compares a byte at a time, since nothing says how long the image is.
        data = ctypes.cast(image, POINTER(ctypes.c_ubyte))
        cubin = next(each for each in by_size if all(data[at] == byte for at, byte in enumerate(each)))
        module = Module(self.simulator)
        with cupy.cuda.Device(self.thread.contexts[-1]):
            module.load(cubin)
        self.modules.append(module)
        handle[0] = HANDLES + len(self.modules) - 1

    def get_function(self, handle, module, symbol):
        module, symbol = self.modules[module - HANDLES], symbol.decode()
        launch = module.get_function(symbol)
        declared = re.search(rf"\b{symbol}\((.*?)\)", module.source, re.DOTALL)[1].split(",")
        types = [
            "u8" if "*" in each else next(code for kind, code in PARAMETER_TYPES.items() if re.search(kind, each))
            for each in declared
        ]
        self.functions.append((launch, types))
        handle[0] = HANDLES + len(self.functions) - 1

    def launch(self, function, x, y, z, threads, block_y, block_z, shared, stream, pointers, extra):
        if not self.thread.contexts:
            return INVALID_CONTEXT
        assert (z, block_y, block_z, shared, bool(extra)) == (1, 1, 1, 0, False)
        launch, types = self.functions[function - HANDLES]
        arguments = [
            np.frombuffer(ctypes.string_at(pointers[at], int(code[1])), code)[0] for at, code in enumerate(types)
        ]
        with cupy.cuda.Device(self.thread.contexts[-1]):
            launch((x, y), (threads,), arguments)
        self.streams.append(stream)


def forget():
    """Drops the devices and the driver that kernelcache has found."""
    torch_devices.torch_device.cache_clear()
    cuda_driver._driver.cache_clear()
