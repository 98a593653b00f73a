"""Functions that make new arrays. NumPy hands them over when they are given `like=`."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kernelcache.errors import TraceError
from kernelcache.jitting.tracing import indexing, views
from kernelcache.jitting.tracing.constants import add_constant
from kernelcache.jitting.tracing.dtypes import FLOAT64, DType, HostArray, supported
from kernelcache.jitting.tracing.functions.basic import as_array, check_order
from kernelcache.jitting.tracing.nodes import active_graph
from kernelcache.jitting.tracing.operands import as_node
from kernelcache.jitting.tracing.tracer import Traced, TracedArray, TracedNumber, call_function, on_host, operand

CONVERSIONS = ("array", "asarray", "asanyarray", "ascontiguousarray")


def positions(size: int, trailing_axes: int = 0) -> Any:
    """Returns the traced array 0, 1, ..., size - 1, followed by that many axes of size 1."""
    graph = active_graph()
    (size,) = _sizes(size)
    return TracedArray(graph, indexing.positions(graph, size, trailing_axes))


def frozen(values: HostArray) -> Any:
    """Returns a new traced array with the values of a plain one."""
    graph = active_graph()
    return TracedArray(graph, add_constant(graph, values)).copy()


def holds_traced(value: Any) -> bool:
    """Whether this is a traced value, or a list or tuple with one at any depth."""
    return any(map(holds_traced, value)) if type(value) in (list, tuple) else issubclass(type(value), Traced)


def from_nested(value: Any) -> Any:
    """Returns a traced array for a traced value or a number, or for nested lists of them."""
    if type(value) not in (list, tuple):
        return as_array(value)
    return call_function("stack", value) if holds_traced(value) else frozen(np.array(value))


def _from_items(items: Any, dtype: DType) -> Any:
    """Converts each item of nested lists straight to `dtype`, as NumPy does.

    Going through their common dtype would round a large integer, and wrap one that NumPy refuses.
    """
    if type(items) in (list, tuple):
        if not holds_traced(items):
            return frozen(np.array(items, dtype))
        return call_function("stack", [_from_items(item, dtype) for item in items])
    if isinstance(items, TracedArray):
        return items.astype(dtype, copy=False)
    return on_host(active_graph(), lambda number: np.array([number], dtype)[0], items)


def _sizes(shape: Any) -> tuple[int, ...]:
    sizes = views.as_shape(shape)
    if min(sizes, default=0) < 0:
        raise TraceError(f"{sizes} is not a shape, as a size cannot be negative")
    return sizes


def _full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", *, device: Any = None) -> Any:
    check_order(order)
    graph, sizes = active_graph(), _sizes(shape)
    given = from_nested(fill_value) if type(fill_value) in (list, tuple) else fill_value
    value = as_node(graph, operand(graph, given), None if dtype is None else supported(dtype))
    return TracedArray(graph, graph.add("cast", (views.fitted(graph, value, sizes),), sizes, value.dtype, "C"))


def _filled(value: int, /, shape: Any, dtype: Any = None, order: str = "C", *, device: Any = None) -> Any:
    return _full(shape, value, FLOAT64 if dtype is None else dtype, order)


def _full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None, device: Any = None) -> Any:
    a = as_array(a)
    return _full(a.shape if shape is None else shape, fill_value, a.dtype if dtype is None else dtype)


def _filled_like(value: int, /, a: Any, dtype: Any = None, *, shape: Any = None, device: Any = None) -> Any:
    return _full_like(a, value, dtype, shape=shape)


def _arange(start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None, *, device: Any = None) -> Any:
    if start is None or stop is None:
        start, stop = 0, start if stop is None else stop
    bounds = start, stop, 1 if step is None else step
    if holds_traced(bounds):
        raise TraceError(
            "arange cannot be traced with a bound that is not known until the call, as its size depends on that; "
            "write start + np.arange(length, like=x), or name the argument in static="
        )
    if not all(isinstance(each, int | np.integer) for each in bounds) or (
        dtype is not None and supported(dtype).kind not in "iu"
    ):
        # How a range of floats is rounded is best left to NumPy.
        return frozen(np.arange(*bounds, dtype=None if dtype is None else supported(dtype)))
    graph = active_graph()
    values = TracedArray(graph, indexing.arange(graph, range(*map(operator.index, bounds))))
    return values if dtype is None else values.astype(dtype, copy=False)


def _diagonals(
    compare: np.ufunc,
    /,
    N: int,
    M: int | None = None,
    k: Any = 0,
    dtype: Any = None,
    order: str = "C",
    *,
    device: Any = None,
) -> Any:
    """Traces `eye` or `tri`, which compare each element's row, plus `k`, with its column."""
    check_order(order)
    return compare(positions(N, 1) + k, positions(N if M is None else M)).astype(FLOAT64 if dtype is None else dtype)


def _triangle(compare: np.ufunc, /, m: Any, k: Any = 0) -> Any:
    m = as_array(m)
    if not m.ndim:
        raise TraceError("tril and triu need an array with at least one axis")
    return np.where(_diagonals(compare, m.shape[-2:][0], m.shape[-1], k, "bool"), m, m.dtype.type(0))


def _linspace(start: Any, stop: Any, *args: Any, device: Any = None, **kwargs: Any) -> Any:
    if holds_traced((start, stop)):
        raise TraceError(
            "linspace cannot be traced between traced values; "
            "write start + (stop - start) * np.arange(n, like=x) / (n - 1)"
        )
    return frozen(np.linspace(start, stop, *args, **kwargs))


def _asarray(
    a: Any, dtype: Any = None, order: str | None = None, *, device: Any = None, copy: bool | None = None
) -> Any:
    check_order(order or "K", "KAC")
    if not holds_traced(a):
        return frozen(np.asarray(a, None if dtype is None else supported(dtype)))
    if dtype is not None and type(a) in (list, tuple):
        a = _from_items(a, supported(dtype))
    elif dtype is not None and isinstance(a, TracedNumber):
        a = a.astype(dtype)
    array = from_nested(a)
    dtype = array.dtype if dtype is None else supported(dtype)
    if order and order.upper() == "C" and not copy and dtype == array.dtype and not array.is_scalar:
        # It is the array itself just where `ravel` gives a view.
        return array.ravel().reshape(array.shape)
    if not (copy or array.is_scalar or dtype != array.dtype):
        return array
    return TracedArray(array.graph, array.astype(dtype, "C" if order == "C" else "K").node)


def _array(object: Any, dtype: Any = None, *, copy: bool | None = True, order: str = "K", ndmin: int = 0) -> Any:
    array = _asarray(object, dtype, order, copy=copy)
    return array[(None,) * (ndmin - array.ndim)] if ndmin > array.ndim else array


def _scalar(value: Any, scalar_type: Any) -> Any:
    """Traces a call such as `np.float32(value)`."""
    if isinstance(value, TracedNumber):
        return value.astype(scalar_type)
    converted = _asarray(value, scalar_type)
    return converted if converted.ndim else converted[()]


_NEW_ARRAYS: dict[str, Callable[..., Any]] = {
    "full": _full,
    "zeros": partial(_filled, 0),
    "empty": partial(_filled, 0),
    "ones": partial(_filled, 1),
    "arange": _arange,
    "linspace": _linspace,
    "eye": partial(_diagonals, np.equal),
    "identity": lambda n, dtype=None: _diagonals(np.equal, n, dtype=dtype),
    "tri": partial(_diagonals, np.greater_equal),
    "array": _array,
    "asarray": _asarray,
    "asanyarray": _asarray,
    "ascontiguousarray": lambda a, dtype=None: _array(a, dtype, copy=None, order="C", ndmin=1),
}


class _Namespace:
    """What `x.__array_namespace__()` gives: NumPy, as if each function that makes an array were given `like=x`."""

    __name__ = "numpy"

    def __getattr__(self, name: str) -> Any:
        return partial(call_function, name) if name in _NEW_ARRAYS else getattr(np, name)


_NAMESPACE = _Namespace()

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_NEW_ARRAYS,
    "full_like": _full_like,
    "zeros_like": partial(_filled_like, 0),
    "empty_like": partial(_filled_like, 0),
    "ones_like": partial(_filled_like, 1),
    "tril": partial(_triangle, np.greater_equal),
    "triu": partial(_triangle, np.less_equal),
    ".scalar": _scalar,
    ".__array_namespace__": lambda: _NAMESPACE,
}
