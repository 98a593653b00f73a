"""Functions that search, accumulate or measure along axes, built from reductions and scans."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from kernelcache.errors import TraceError
from kernelcache.jitting.tracing import reductions
from kernelcache.jitting.tracing.dtypes import BOOL, FLOAT64, kind_of
from kernelcache.jitting.tracing.functions.basic import as_array, optional_dtype
from kernelcache.jitting.tracing.functions.creation import positions
from kernelcache.jitting.tracing.functions.subscripts import along
from kernelcache.jitting.tracing.tracer import computed


def _along_one_axis(a: Any, axis: int | None) -> tuple[Any, int]:
    """Returns the array, flattened if there is no axis, and the axis as a number from 0."""
    a = as_array(a)
    a = a.ravel() if axis is None or not a.ndim else a
    return a, normalize_axis_index(axis or 0, a.ndim)


def _position_of(extreme: str, /, a: Any, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Any:
    """Traces `argmax` or `argmin`: the first position that holds the extreme, or a NaN."""
    values, at = _along_one_axis(a, axis)
    found = values == getattr(values, extreme)(at, keepdims=True)
    if kind_of(values.dtype) == "f":
        found |= np.isnan(values)
    size = values.shape[at]
    first = np.where(found, positions(size, values.ndim - 1 - at), size).min(at, keepdims=keepdims)
    if keepdims and values.ndim != np.ndim(a):
        first = first.reshape((1,) * np.ndim(a))
    return computed(first.graph, first.node, out)


def _scan(name: str, /, a: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> Any:
    a, axis = _along_one_axis(a, axis)
    return computed(a.graph, reductions.scan(a.graph, name, a.node, axis, optional_dtype(dtype)), out, "unsafe")


def _accumulate(ufunc: np.ufunc, array: Any, axis: int = 0, dtype: Any = None, out: Any = None) -> Any:
    if ufunc not in (np.add, np.multiply):
        raise TraceError(
            f"np.{ufunc.__name__}.accumulate cannot be traced; those of add and multiply can. "
            "For a short axis, write a Python loop over it"
        )
    return _scan("cumsum" if ufunc is np.add else "cumprod", array, axis, dtype, out)


def _diff(a: Any, n: int = 1, axis: int = -1) -> Any:
    if n < 0:
        raise ValueError(f"the order of a difference cannot be negative, as {n} is")
    a = as_array(a)
    axis = normalize_axis_index(axis, a.ndim)
    for _ in range(n):
        later, earlier = a[along(axis, slice(1, None))], a[along(axis, slice(None, -1))]
        a = later != earlier if a.dtype == BOOL else later - earlier
    return a


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = as_array(x)
    x = x if x.dtype.kind == "f" else x.astype(FLOAT64)
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if (axis, ord) == (None, None) or (len(axes), ord) in ((1, None), (1, 2), (2, None), (2, "fro"), (2, "f")):
        return np.sqrt((x * x).sum(axis, keepdims=keepdims))
    if len(axes) == 1 and not isinstance(ord, str):
        return _vector_norm(abs(x), ord, axis, keepdims)
    if len(axes) != 2 or ord not in (1, -1, np.inf, -np.inf):
        raise TraceError(
            f"norm cannot be traced with ord={ord!r} over {len(axes)} axes; use any order of a vector, or "
            "'fro', 1, -1, inf or -inf of a matrix"
        )
    sums = abs(x).sum(axes[0] if abs(ord) == 1 else axes[1], keepdims=True)
    return (sums.max if ord > 0 else sums.min)(axes, keepdims=keepdims)


def _vector_norm(sizes: Any, order: float, axis: Any, keepdims: bool) -> Any:
    if abs(order) == np.inf:
        return (sizes.max if order > 0 else sizes.min)(axis, keepdims=keepdims)
    if order in (0, 1):
        return (sizes if order else (sizes != 0).astype(sizes.dtype)).sum(axis, keepdims=keepdims)
    return (sizes ** float(order)).sum(axis, keepdims=keepdims) ** (1 / float(order))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "argmax": partial(_position_of, "max"),
    "argmin": partial(_position_of, "min"),
    "cumsum": partial(_scan, "cumsum"),
    "cumprod": partial(_scan, "cumprod"),
    "ufunc.accumulate": _accumulate,
    "diff": _diff,
    "count_nonzero": lambda a, axis=None, *, keepdims=False: np.not_equal(a, 0).sum(axis, keepdims=keepdims),
    "linalg.norm": _norm,
}
