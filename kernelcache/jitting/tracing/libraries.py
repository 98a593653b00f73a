"""All that differs between the array libraries when a call's arguments are read. `devices` has what runs on them.

CuPy and torch are looked for in `sys.modules`: nobody holds one of their arrays without having imported them.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from kernelcache.errors import TraceError
from kernelcache.jitting.tracing.dtypes import DType, HostArray, supported
from kernelcache.jitting.tracing.nodes import Shape
from kernelcache.jitting.tracing.spec import Spec

# Gives a value a name in a shortcut's source.
Namer = Callable[[Any], str]
# The one flag of a NumPy array that makes no difference to a call.
OWNS_DATA = 4


class Library:
    """One kind of array. This class is NumPy's, and the others override what differs."""

    name = "NumPy arrays"
    # Whether an array can be given other memory or another shape in place, so that no check of it lasts.
    is_mutable = False
    # If not None, it must be told of the arrays that a call is about to change.
    mark_written: Callable[[Sequence[Any]], None] | None = None

    def describe(self, array: Any) -> tuple[Shape, DType]:
        """Returns an array's shape and its NumPy dtype."""
        return array.shape, array.dtype

    def has_values(self, array: Any) -> bool:
        """Whether it can be run on, and not only compiled for."""
        return True

    def gpu_of(self, array: Any) -> int | None:
        """Returns the index of the GPU that holds it, or None for the host."""
        return None

    def strides(self, array: Any) -> Shape | None:
        """Returns its strides in bytes, or None if it is C-contiguous."""
        return None if array.flags.c_contiguous else array.strides

    def fault(self, array: Any, written: bool) -> str | None:
        """Says why a kernel cannot use it now, if so, in words that follow its name."""
        return "is changed in place, but is read-only" if written and not array.flags.writeable else None

    def guards(self, name: str, array: Any, written: bool, constant: Namer) -> list[str]:
        """Returns Python conditions under which `name`, of the same type, passes all the checks that this array did.

        They repeat no rule: they compare all that the checks read, or else call the checks.
        """
        return [
            *_same_layout(name, array, constant),
            f"{name}.flags.num | {OWNS_DATA} == {array.flags.num | OWNS_DATA}",
        ]

    def to_host(self, array: Any) -> HostArray:
        """Returns its values as a NumPy array, which may share its memory."""
        return np.asarray(array)


class _Specs(Library):
    name = "Specs"

    def has_values(self, array: Any) -> bool:
        return False

    def strides(self, array: Any) -> None:
        return None

    def to_host(self, array: Any) -> HostArray:
        raise TraceError("a Spec has no values; use a real array")


class _CuPy(Library):
    name = "CuPy arrays"

    def gpu_of(self, array: Any) -> int:
        return int(array.data.device_id)

    def fault(self, array: Any, written: bool) -> None:
        return None

    def guards(self, name: str, array: Any, written: bool, constant: Namer) -> list[str]:
        placed = f"{name}.data.device_id == {array.data.device_id}", f"not {name}.data.ptr % {array.itemsize}"
        return [*_same_layout(name, array, constant), *placed]

    def to_host(self, array: Any) -> HostArray:
        return np.asarray(array.get())


class _Torch(Library):
    name = "torch tensors"
    is_mutable = True

    def describe(self, array: Any) -> tuple[Shape, DType]:
        if array.is_nested:
            raise TraceError("a nested tensor cannot be traced; pass its .values(), or pad it")
        if array.layout is not sys.modules["torch"].strided:
            raise TraceError(f"a tensor of layout {array.layout} cannot be traced; pass its .to_dense()")
        return tuple(map(int, array.shape)), _numpy_dtype(array.dtype)

    def has_values(self, array: Any) -> bool:
        return not array.is_meta

    def gpu_of(self, array: Any) -> int | None:
        if array.device.type not in ("cpu", "cuda"):
            raise TraceError(f"a tensor on {array.device} cannot be run on; move it to the CPU or to CUDA")
        return int(array.device.index) if array.device.type == "cuda" else None

    def strides(self, array: Any) -> Shape | None:
        return None if array.is_contiguous() else tuple([step * array.itemsize for step in array.stride()])

    def fault(self, array: Any, written: bool) -> str | None:
        torch = sys.modules["torch"]
        if array.requires_grad and torch.is_grad_enabled():
            return (
                "needs a gradient, which a kernel does not record; call under torch.no_grad(), pass its .detach(), "
                "or call from the forward and backward of a torch.autograd.Function"
            )
        if not _has_memory(array):
            return (
                "has no memory that a kernel can read, as under torch.func's transforms or after its storage was "
                "freed or shrunk; pass a plain tensor"
            )
        if torch.autograd.forward_ad.unpack_dual(array).tangent is not None:
            return "has a forward-mode tangent, which a kernel would drop; call from a torch.autograd.Function"
        if array.is_neg():
            return "is negated only by a flag, which a kernel does not see; pass its .resolve_neg()"
        if written and array.is_inference() and not torch.is_inference_mode_enabled():
            return "is an inference tensor, which may be changed only under torch.inference_mode(); pass its .clone()"
        if torch.jit.is_tracing():
            return "is being traced by torch.jit.trace, which would not record the kernels; use torch.compile"
        return None

    def guards(self, name: str, array: Any, written: bool, constant: Namer) -> list[str]:
        layout, itemsize = (array.layout, array.device, array.dtype, array.shape, array.stride()), array.itemsize

        def fits(tensor: Any) -> bool:
            return (
                not tensor.is_nested
                and tensor.layout is layout[0]
                and (tensor.layout, tensor.device, tensor.dtype, tensor.shape, tensor.stride()) == layout
                and self.fault(tensor, written) is None
                and not tensor.data_ptr() % itemsize
            )

        return [f"{constant(fits)}({name})"]

    def mark_written(self, arrays: Sequence[Any]) -> None:
        """Bumps their versions, by which autograd notices that a tensor it has saved is changed."""
        for array in arrays:
            sys.modules["torch"].autograd.graph.increment_version(array)

    def to_host(self, array: Any) -> HostArray:
        shape, dtype = self.describe(array)
        # A copy, since torch forbids resizing a tensor once NumPy has seen its memory.
        copy = array.detach().resolve_neg().to("cpu", copy=True).contiguous()
        values: HostArray = copy.as_strided((copy.numel(),), (1,)).view(sys.modules["torch"].uint8).numpy()
        return values.view(dtype).reshape(shape)


NUMPY, SPECS, CUPY, TORCH = Library(), _Specs(), _CuPy(), _Torch()


def library_of(value: Any) -> Library | None:
    """Returns the library of an array that can be an argument, or None for any other value."""
    kind: Any = type(value)
    return NUMPY if kind is np.ndarray else _library_of_type(kind)


def library_of_array(array: Any) -> Library:
    """Returns the library of a value that is known to be an array."""
    return library_of(array) or NUMPY


def subclass_advice(value: Any) -> str | None:
    """Says how to get a plain array from an instance of a subclass that is not taken, if `value` is one."""
    if isinstance(value, np.ndarray):
        return "convert it with np.asarray"
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return "pass the plain tensor, which .to_local() gives for a DTensor and .as_subclass(torch.Tensor) for others"
    return None


@lru_cache(256)
def _library_of_type(kind: type) -> Library | None:
    # Other subclasses, such as masked arrays and DTensors, give the operators another meaning.
    if kind is np.memmap:
        return NUMPY
    if kind is Spec:
        return SPECS
    if issubclass(kind, getattr(sys.modules.get("cupy"), "ndarray", ())):
        return CUPY
    torch: Any = sys.modules.get("torch")
    if issubclass(kind, getattr(torch, "Tensor", ())) and kind in (torch.Tensor, torch.nn.Parameter):
        return TORCH
    return None


def _same_layout(name: str, array: Any, constant: Namer) -> list[str]:
    return [f"{name}.{field} == {constant(getattr(array, field))}" for field in ("shape", "strides", "dtype")]


@cache
def _numpy_dtype(dtype: Any) -> DType:
    try:
        return supported(str(dtype).removeprefix("torch."))
    except (TypeError, TraceError):
        raise TraceError(f"a tensor of {dtype} cannot be traced; convert it, as .float() does") from None


def _has_memory(tensor: Any) -> bool:
    """Whether a tensor's storage exists and reaches to its last element."""
    try:
        address, count, start, itemsize = tensor.data_ptr(), tensor.numel(), tensor.storage_offset(), tensor.itemsize
        if not count:
            return True
        if not tensor.is_contiguous():
            count = 1 + sum([(size - 1) * step for size, step in zip(tensor.shape, tensor.stride())])
        # With no storage, the address is the offset from 0.
        return bool(address > start * itemsize and (start + count) * itemsize <= tensor.untyped_storage().nbytes())
    except RuntimeError:
        return False
