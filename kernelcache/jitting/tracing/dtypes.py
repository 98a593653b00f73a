"""The element types that kernels handle."""

from typing import Any

import numpy as np

from kernelcache.errors import TraceError

DType = np.dtype[Any]
HostArray = np.ndarray[Any, Any]

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
# A lookup here is many times quicker than `dtype.name`, and it also folds long long into int64.
DTYPE_NAMES: dict[DType, str] = {np.dtype(name): name for name in _NAMES.split()}
DTYPE_BYTES = {name: dtype.itemsize for dtype, name in DTYPE_NAMES.items()}

BOOL, INT64, UINT64 = np.dtype("bool"), np.dtype("int64"), np.dtype("uint64")
FLOAT16, FLOAT32, FLOAT64 = np.dtype("float16"), np.dtype("float32"), np.dtype("float64")


def supported(dtype: Any) -> DType:
    """Returns `dtype` as a NumPy dtype, or raises TraceError if kernels do not handle it."""
    resolved: DType = np.dtype(dtype)
    if resolved not in DTYPE_NAMES:
        raise TraceError(
            f"dtype {resolved} is not supported; kernels take bool, 8- to 64-bit integers and "
            "float16, float32 or float64, in this machine's byte order"
        )
    return resolved
