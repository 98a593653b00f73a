"""Spec: an array's shape and dtype, standing in for the array."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kernelcache.errors import ArgumentError, TraceError
from kernelcache.jitting.tracing.dtypes import DType, supported

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


@dataclass(frozen=True, init=False)
class Spec:
    """A C-contiguous array that need not exist, for compiling ahead of a call."""

    shape: tuple[int, ...]
    dtype: DType

    def __init__(self, shape: int | Iterable[int], dtype: "DTypeLike") -> None:
        try:
            sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
            resolved = supported(str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype)
        except (TypeError, TraceError) as error:
            raise ArgumentError(f"Spec({shape!r}, {dtype!r}): {error}") from None
        if min(sizes, default=0) < 0:
            raise ArgumentError(f"Spec({shape!r}, {dtype!r}): a size cannot be negative")
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", resolved)

    def __repr__(self) -> str:
        return f"Spec({self.shape}, '{self.dtype}')"
