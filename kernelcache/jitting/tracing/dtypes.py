"""The element types that kernels handle, one row each."""

from typing import Any, NamedTuple

import numpy as np

from kernelcache.errors import TraceError

DType = np.dtype[Any]
HostArray = np.ndarray[Any, Any]


class ElementType(NamedTuple):
    """What tracing and code generation need to know of a dtype."""

    # The column of the op table: b, i, u or f. NumPy's own kind for bfloat16 is V.
    kind: str
    itemsize: int
    # Its C type in a register.
    c_type: str
    # For a float that is stored in 16 bits and computed as a float32: the word in its conversions' names.
    narrow: str = ""

    @property
    def stored_type(self) -> str:
        """Its C type in memory."""
        return "unsigned short" if self.narrow else self.c_type


TYPES = {
    "bool": ElementType("b", 1, "unsigned char"),
    "int8": ElementType("i", 1, "signed char"),
    "int16": ElementType("i", 2, "short"),
    "int32": ElementType("i", 4, "int"),
    "int64": ElementType("i", 8, "long long"),
    "uint8": ElementType("u", 1, "unsigned char"),
    "uint16": ElementType("u", 2, "unsigned short"),
    "uint32": ElementType("u", 4, "unsigned int"),
    "uint64": ElementType("u", 8, "unsigned long long"),
    "float16": ElementType("f", 2, "float", narrow="half"),
    "bfloat16": ElementType("f", 2, "float", narrow="bfloat"),
    "float32": ElementType("f", 4, "float"),
    "float64": ElementType("f", 8, "double"),
}
_FROM_ML_DTYPES = frozenset(TYPES).difference(vars(np))


class _Names(dict[DType, str]):
    """The name of each supported dtype. One from ml_dtypes is added when it is first seen, which saves the import."""

    def __missing__(self, dtype: DType) -> str:
        if dtype.name not in _FROM_ML_DTYPES or dtype != dtype_named(dtype.name) or not dtype.isnative:
            raise TraceError(
                f"dtype {dtype} is not supported; kernels take bool, 8- to 64-bit integers and "
                "float16, bfloat16, float32 or float64, in this machine's byte order; convert it with .astype"
            )
        return self.setdefault(dtype, dtype.name)


# A lookup here is many times quicker than `dtype.name`, and it also folds long long into int64.
DTYPE_NAMES = _Names({np.dtype(name): name for name in TYPES if name not in _FROM_ML_DTYPES})

BOOL, INT64, UINT64 = np.dtype("bool"), np.dtype("int64"), np.dtype("uint64")
FLOAT32, FLOAT64 = np.dtype("float32"), np.dtype("float64")


def dtype_named(name: str) -> DType:
    """Returns the dtype for a key of TYPES."""
    if name not in _FROM_ML_DTYPES:
        return np.dtype(name)
    import ml_dtypes

    dtype: DType = np.dtype(getattr(ml_dtypes, name))
    return dtype


def supported(dtype: Any) -> DType:
    """Returns `dtype` as a NumPy dtype, or raises TraceError if kernels do not handle it."""
    resolved: DType = dtype_named(dtype) if type(dtype) is str else np.dtype(dtype)
    DTYPE_NAMES[resolved]
    return resolved


def kind_of(dtype: DType) -> str:
    """Returns b, i, u or f."""
    return TYPES[DTYPE_NAMES[dtype]].kind


def is_narrow(dtype: DType) -> bool:
    """Whether it is a 16-bit float, which is computed as a float32."""
    return bool(TYPES[DTYPE_NAMES[dtype]].narrow)


def largest_finite(dtype: DType) -> float:
    """Returns the largest finite value of a float dtype."""
    # Its bits are those of infinity, less one.
    bits = np.array(np.inf, dtype).view(f"u{dtype.itemsize}")
    return float((bits - 1).view(dtype))


def is_ml_scalar(value: Any) -> bool:
    """Whether `value` is a scalar of a supported dtype from ml_dtypes, which derives from no NumPy number class."""
    return isinstance(value, np.generic) and type(value).__name__ in _FROM_ML_DTYPES
