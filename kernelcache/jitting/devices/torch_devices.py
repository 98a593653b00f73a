"""The CPU and GPUs for calls on torch tensors. torch allocates and multiplies, and kernels get the addresses."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from kernelcache.compilers.gpu import runs_on
from kernelcache.entries.entry import Entry
from kernelcache.errors import ArgumentError, DeviceError
from kernelcache.jitting.devices import cuda, cuda_driver
from kernelcache.jitting.devices.cpu import CPU, first_outside
from kernelcache.jitting.devices.device import IndexCheck, Launcher
from kernelcache.jitting.planning.geometry import Geometry
from kernelcache.jitting.planning.kernel import Kernel
from kernelcache.jitting.planning.memory import View, contiguous_strides
from kernelcache.jitting.tracing.dtypes import DType, HostArray


class _TorchDevice:
    """What is the same for tensors on every device."""

    def __init__(self, name: str) -> None:
        self._torch: Any = sys.modules["torch"]
        self._device = self._torch.device(name)

    def current(self) -> AbstractContextManager[object]:
        """Returns a context that does nothing, since each call of torch names its device."""
        return nullcontext()

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        """Allocates an uninitialized tensor."""
        tensor = self._torch.empty(shape, dtype=_torch_dtype(dtype), device=self._device)
        if type(tensor) is not self._torch.Tensor or not (tensor.data_ptr() or 0 in shape):
            raise ArgumentError("torch makes tensors without memory here, as under FakeTensorMode; call outside it")
        return tensor

    def address(self, array: Any) -> int:
        """Returns the address of a tensor's first element."""
        return int(array.data_ptr())

    def view_of(self, view: View) -> Callable[[Any], Any]:
        """Returns a function that makes the view from its buffer's tensor.

        A reversed view is a copy, since torch has no negative strides.
        """
        shape, strides, offset = view.shape, view.strides, view.frame.offset
        if 0 in shape or view.is_contiguous():
            strides, offset = contiguous_strides(shape), 0 if 0 in shape else offset
        reversed_axes = [axis for axis, step in enumerate(strides) if step < 0]
        offset += sum(strides[axis] * (shape[axis] - 1) for axis in reversed_axes)
        strides, is_argument = tuple(map(abs, strides)), bool(view.buffer.name)

        def make(tensor: Any) -> Any:
            made = tensor.as_strided(shape, strides, tensor.storage_offset() + offset)
            if reversed_axes:
                # As signed integers, since torch cannot flip its wider unsigned ones.
                return made.view(getattr(self._torch, f"int{8 * made.itemsize}")).flip(reversed_axes).view(made.dtype)
            # Autograd forbids changing a view that an autograd.Function has returned, and this is a new result.
            return made if is_argument else made.detach()

        return make

    def matmul(self, left: Any, right: Any, result: Any) -> None:
        """Stores `left @ right` in `result`. With `out`, autocast does not apply."""
        self._torch.matmul(left, right, out=result)

    def deferred(self, call: Callable[[], Any]) -> Callable[[], Any]:
        """Wraps `call` to run under this thread's gradient and inference modes."""
        torch = self._torch
        inference, gradients = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

        def in_modes() -> Any:
            with torch.inference_mode(inference), torch.set_grad_enabled(gradients):
                return call()

        return in_modes

    def _on_host(self, values: Any) -> Any:
        """Returns a CPU tensor as it is, or a NumPy array as a tensor, which shares its memory if torch can."""
        if not isinstance(values, np.ndarray):
            return values
        # By way of integers, since torch does not know NumPy's bfloat16.
        bits = np.require(values, requirements=["C", "W", "A"]).view(f"i{values.itemsize}")
        return self._torch.from_numpy(bits).view(_torch_dtype(values.dtype))


class TorchCpu(_TorchDevice):
    """This machine's processor, with torch tensors."""

    multiplies_strided = True

    def __str__(self) -> str:
        return "the CPU (torch)"

    @property
    def target(self) -> str:
        """Its level, such as x86-64-v3."""
        return CPU.target

    def runs(self, target: str) -> bool:
        """Whether a library that was built for `target` runs here."""
        return CPU.runs(target)

    def upload(self, values: HostArray) -> Any:
        """Returns a tensor over a host array's memory."""
        return self._on_host(values)

    def copy_in(self, values: Any) -> Any:
        """Copies a NumPy array or a CPU tensor in C order."""
        return self._on_host(values).clone(memory_format=self._torch.contiguous_format)

    def load(self, entry: Entry) -> object:
        """Loads a library once, or raises LoadError."""
        return CPU.load(entry)

    def launcher(self, module: Any, symbol: str, kernel: Kernel, geometry: Geometry) -> Launcher:
        """Returns a function that runs `symbol` on tensors."""
        run, count = CPU.launcher(module, symbol, kernel, geometry), len(kernel.arrays)
        # A NumPy scalar holds its value just where an array holds its address, so the C takes either.
        return lambda objects: run((*[np.uintp(each.data_ptr()) for each in objects[:count]], *objects[count:]))

    def index_check(self, module: Any, symbol: str, indices: View, size: int) -> IndexCheck:
        """Returns a function that compares these indices with an axis of this size."""
        view = self.view_of(indices)
        # Unlike `Tensor.numpy`, DLPack leaves the tensor free to be resized.
        return lambda buffer: first_outside(np.from_dlpack(view(buffer)), size)


class TorchGpu(_TorchDevice, cuda.Launching):
    """A GPU, with torch's memory pool, streams and cuBLAS."""

    def __init__(self, index: int) -> None:
        super().__init__(f"cuda:{index}")
        if self._torch.version.hip:
            raise DeviceError("this torch is built for ROCm, and kernels are CUDA; move the tensors to the CPU")
        self.index = index
        self._modules: dict[bytes, object] = {}
        self._constants: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._kept_for_ever: dict[int, Any] = {}

    def __str__(self) -> str:
        return f"cuda:{self.index}"

    @cached_property
    def target(self) -> str:
        """Its architecture, such as sm_90."""
        major, minor = self._torch.cuda.get_device_capability(self.index)
        return f"sm_{major}{minor}"

    @cached_property
    def _context(self) -> cuda_driver.Context:
        return cuda_driver.Context(self.index)

    def runs(self, target: str) -> bool:
        """Whether a cubin that was built for `target` runs on it."""
        return runs_on(target, self.target)

    def upload(self, values: HostArray) -> Any:
        """Copies a host array to the GPU, and waits for the copy."""
        self.refuse_if_capturing(*cuda.UPLOAD)
        tensor = self._on_host(values).to(self._device)
        self._constants[id(tensor)] = tensor
        return tensor

    def copy_in(self, values: Any) -> Any:
        """Copies a NumPy array or a CPU tensor to the GPU in C order, on the current stream."""
        self.refuse_if_capturing(*cuda.COPY_IN)
        source = self._on_host(values)
        # torch keeps pinned memory out of its pool until the copy from it is done.
        staged = self._torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=True)
        return staged.copy_(source).to(self._device, non_blocking=True)

    def deferred(self, call: Callable[[], Any]) -> Callable[[], Any]:
        """Wraps `call` to run on this GPU and the stream that is current now, and then wait for that stream."""
        self.refuse_if_capturing(*cuda.SUBMIT)
        in_modes, stream = super().deferred(call), self._torch.cuda.current_stream(self.index)

        def finished() -> Any:
            # For good: going back to a thread's first device, GPU 0, could make a context there.
            self._torch.cuda.set_device(self.index)
            with self._torch.cuda.stream(stream):
                result = in_modes()
                stream.record_event().synchronize()
            return result

        return finished

    def matmul(self, left: Any, right: Any, result: Any) -> None:
        """Stores `left @ right` in `result`."""
        self.keep_if_capturing()
        super().matmul(left, right, result)

    def load(self, entry: Entry) -> object:
        """Loads a cubin once, or raises LoadError."""
        if entry.binary not in self._modules:
            self._modules[entry.binary] = self._context.load(entry.binary)
        return self._modules[entry.binary]

    def function(self, module: Any, symbol: str) -> Any:
        """Finds a kernel in a loaded module, as a function that launches it on torch's current stream."""
        context, function = self._context, self._context.function(module, symbol)
        # Inductor's and Triton's launchers ask in this way too. The public call makes a Stream object each time.
        current_stream = self._torch._C._cuda_getCurrentRawStream

        def launch(grid: tuple[int, int], block: tuple[int], arguments: tuple[np.generic, ...]) -> None:
            context.launch(function, grid, block[0], current_stream(self.index), arguments)

        return launch

    def pinned_word(self) -> HostArray:
        """Allocates one uninitialized int64 from torch's pool of pinned memory."""
        word: HostArray = self._torch.empty((1,), dtype=self._torch.int64, device="cpu", pin_memory=True).numpy()
        return word

    def wait(self) -> None:
        """Waits for the work that torch's current stream has."""
        self._torch.cuda.current_stream(self.index).synchronize()

    def is_capturing(self) -> bool:
        """Whether torch's current stream is being captured."""
        # torch answers for its current device, which during a capture is the stream's.
        return bool(self._torch.cuda.current_device() == self.index and self._torch.cuda.is_current_stream_capturing())

    def keep_if_capturing(self, *used: object) -> None:
        """Keeps the constants for a graph's replays. torch itself keeps what is allocated during a capture."""
        if self._constants and self.is_capturing():
            self._kept_for_ever.update(self._constants)


@cache
def torch_device(index: int | None) -> TorchCpu | TorchGpu:
    """Returns the one device for a GPU's index, or for None the CPU."""
    return TorchCpu("cpu") if index is None else TorchGpu(index)


def chosen_gpu(index: int | None) -> TorchCpu | TorchGpu:
    """Returns the GPU with this index, or for None torch's current one. Raises DeviceError if there is none."""
    runtime = sys.modules["torch"].cuda
    if not runtime.is_available():
        raise DeviceError("torch can use no GPU; install a build of it for CUDA, and check CUDA_VISIBLE_DEVICES")
    if index is not None and index >= (count := runtime.device_count()):
        raise DeviceError(f"there is no cuda:{index}; this process sees {count}, numbered from 0")
    return torch_device(runtime.current_device() if index is None else index)


@cache
def _torch_dtype(dtype: DType) -> Any:
    return getattr(sys.modules["torch"], dtype.name)
