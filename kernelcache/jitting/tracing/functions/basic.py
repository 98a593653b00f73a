"""Reductions, views, copies and other functions of one array."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from kernelcache.errors import TraceError
from kernelcache.jitting.tracing import advice, elementwise, reductions, views
from kernelcache.jitting.tracing.dtypes import DType, kind_of, largest_finite, supported
from kernelcache.jitting.tracing.nodes import Graph, Node, Reduction, active_graph
from kernelcache.jitting.tracing.operands import Number, as_node
from kernelcache.jitting.tracing.tracer import TracedArray, TracedNumber, computed, on_host, operand


def as_array(value: Any) -> TracedArray:
    """Returns a traced array as it is, and a number as a traced scalar."""
    graph = active_graph()
    node = as_node(graph, operand(graph, value))
    return value if isinstance(value, TracedArray) else computed(graph, graph.add("cast", (node,), (), node.dtype))


def optional_dtype(dtype: Any) -> DType | None:
    """Returns a `dtype` argument as a supported dtype, or None if it was not given."""
    return None if dtype is None else supported(dtype)


def _reduced(a: Any, axis: Any, out: Any, keepdims: Any, build: Callable[[Graph, Node, Reduction], Node]) -> Any:
    a = as_array(a)
    reduction = reductions.over(a.node, axis)
    node = build(a.graph, a.node, reduction)
    if not keepdims:
        node = reductions.without_axes(a.graph, node, reduction.axes)
    target = out[0] if isinstance(out, tuple) else out
    if isinstance(target, TracedArray) and target.shape != node.shape:
        raise TraceError(f"out= has shape {target.shape}, and the result has {node.shape}")
    return computed(a.graph, node, out, "unsafe")


def _total(name: str, /, a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: Any = False) -> Any:
    def build(graph: Graph, array: Node, reduction: Reduction) -> Node:
        # NumPy adds up in the dtype of `out` where that is the wider.
        target = out[0] if isinstance(out, tuple) else out
        wanted = optional_dtype(dtype)
        if wanted is None and target is not None and name not in ("any", "all"):
            wanted = np.result_type(array.dtype, target.dtype)
        if name == "mean":
            return reductions.mean(graph, array, reduction, optional_dtype(dtype))
        return reductions.reduce(graph, name, array, reduction, wanted)

    return _reduced(a, axis, out, keepdims, build)


def _extreme(name: str, /, a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Any:
    return _total(name, a, axis, None, out, keepdims)


def _variance(
    root: bool, /, a: Any, axis: Any = None, dtype: Any = None, out: Any = None, ddof: Any = 0, keepdims: Any = False
) -> Any:
    def build(graph: Graph, array: Node, reduction: Reduction) -> Node:
        correction = operand(graph, ddof)
        if not isinstance(correction, Number):
            raise TraceError("ddof must be a number, not an array")
        node = reductions.variance(graph, array, reduction, optional_dtype(dtype), correction)
        return as_node(graph, elementwise.apply(graph, np.sqrt, node), node.dtype) if root else node

    return _reduced(a, axis, out, keepdims, build)


def _where(condition: Any, *branches: Any) -> Any:
    if len(branches) != 2:
        raise TraceError(
            "np.where cannot be traced without both of its branches, as its size then depends on the values; "
            + advice.KEEP_THE_SHAPE
        )
    graph = active_graph()
    return TracedArray(graph, elementwise.where(graph, *[operand(graph, each) for each in (condition, *branches)]))


def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Any:
    a = as_array(a)
    bounds = [min if a_min is None else a_min, max if a_max is None else a_max]
    low, high = (None if bound is None else operand(a.graph, bound) for bound in bounds)
    return computed(a.graph, elementwise.clip(a.graph, a.node, low, high), out)


def check_order(order: str, allowed: str = "C") -> None:
    """Raises TraceError unless an `order` argument is one of these letters."""
    if order.upper() not in allowed:
        raise TraceError(f"order={order!r} cannot be traced; use C order and transpose")


def _astype(x: Any, dtype: Any, order: str = "K", *, copy: bool = True) -> Any:
    check_order(order, "KC" if copy else "K")
    dtype = supported(dtype)
    if isinstance(x, TracedNumber):
        return on_host(x.graph, dtype.type, x)
    x = as_array(x)
    if not copy and x.dtype == dtype:
        return x
    return TracedArray(x.graph, x.graph.add("cast", (x.node,), x.shape, dtype, order.upper()), is_scalar=x.is_scalar)


def _copy(a: Any, order: str = "C") -> Any:
    return _astype(a := as_array(a), a.dtype, order)


def _copy_as_array(a: Any, order: str = "K") -> Any:
    """Traces `np.copy`. Unlike the method, it keeps the layout and makes an array of a scalar."""
    return TracedArray(active_graph(), _copy(a, order).node)


def _round(a: Any, decimals: int = 0, out: Any = None) -> Any:
    if decimals != 0:
        raise TraceError("round can be traced only with decimals=0; write np.round(x * 10**decimals) / 10**decimals")
    a = as_array(a)
    if a.dtype.kind in "iu":
        return computed(a.graph, _copy(a, "K").node, out)
    return computed(a.graph, elementwise.apply(a.graph, np.rint, a.node), out)


def _nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    x = as_array(x)
    result = _copy_as_array(x) if copy or x.is_scalar else x
    if kind_of(x.dtype) == "f":
        largest = largest_finite(x.dtype)
        masks = np.isnan(x), x == np.inf, x == -np.inf
        values = nan, largest if posinf is None else posinf, -largest if neginf is None else neginf
        for mask, value in zip(masks, values):
            result[mask] = value
    return result if x.ndim else result[()]


def _fill(a: Any, value: Any) -> None:
    a[...] = value


def _reshape(a: Any, shape: Any, order: str = "C", *, copy: bool | None = None) -> Any:
    check_order(order)
    if copy is not None:
        raise TraceError("reshape cannot be traced with copy=; call .copy() on its result")
    a = as_array(a)
    return a.view_as(views.reshape(a.graph, a.node, views.as_shape(shape)))


def _transpose(a: Any, axes: Any = None) -> Any:
    a = as_array(a)
    return a.view_as(views.transpose(a.graph, a.node, range(a.ndim)[::-1] if axes is None else views.as_shape(axes)))


def _swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    order = list(range(rank := as_array(a).ndim))
    first, second = normalize_axis_index(axis1, rank), normalize_axis_index(axis2, rank)
    order[first], order[second] = second, first
    return _transpose(a, order)


def _moveaxis(a: Any, source: Any, destination: Any) -> Any:
    # An array with no elements whose sizes are its axis numbers lets NumPy work out the order.
    return _transpose(a, np.moveaxis(np.empty(range(as_array(a).ndim)), source, destination).shape)


def _expand_dims(a: Any, axis: Any) -> Any:
    a, axes = as_array(a), views.as_shape(axis)
    rank, sizes = a.ndim + len(axes), iter(a.shape)
    axes = normalize_axis_tuple(axes, rank)
    return _reshape(a, [1 if each in axes else next(sizes) for each in range(rank)])


def _squeeze(a: Any, axis: Any = None) -> Any:
    a = as_array(a)
    ones = tuple(each for each, size in enumerate(a.shape) if size == 1)
    axes = ones if axis is None else normalize_axis_tuple(views.as_shape(axis), a.ndim)
    if not set(axes) <= set(ones):
        raise TraceError(f"axis {axis} of shape {a.shape} cannot be squeezed out, as its size is not 1")
    return a.view_as(reductions.without_axes(a.graph, a.node, axes))


def _broadcast_to(array: Any, shape: Any) -> Any:
    array = as_array(array)
    node = views.broadcast(array.graph, array.node, views.as_shape(shape))
    return TracedArray(array.graph, node, read_only="the result of broadcast_to")


def _ravel(a: Any, order: str = "C") -> Any:
    check_order(order)
    a = as_array(a)
    return a.view_as(views.reshape(a.graph, a.node, (a.size,), ravel=True))


def _flatten(a: Any, order: str = "C") -> Any:
    check_order(order)
    a = as_array(a)
    return TracedArray(a.graph, views.private_reshape(a.graph, _copy(a).node, (a.size,)))


def _result_type(*values: Any) -> DType:
    examples = [value.number.example if isinstance(value, TracedNumber) else value for value in values]
    return np.result_type(*[value.dtype if isinstance(value, TracedArray) else value for value in examples])


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(_total, name) for name in ("sum", "prod", "mean")},
    **{name: partial(_extreme, name) for name in ("max", "min", "any", "all")},
    "amax": partial(_extreme, "max"),
    "amin": partial(_extreme, "min"),
    "var": partial(_variance, False),
    "std": partial(_variance, True),
    "where": _where,
    "clip": _clip,
    "round": _round,
    "around": _round,
    "nan_to_num": _nan_to_num,
    "astype": _astype,
    "copy": _copy_as_array,
    ".copy": _copy,
    ".flatten": _flatten,
    ".fill": _fill,
    "reshape": _reshape,
    "transpose": _transpose,
    "swapaxes": _swapaxes,
    "moveaxis": _moveaxis,
    "matrix_transpose": lambda x: _swapaxes(x, -1, -2),
    "squeeze": _squeeze,
    "expand_dims": _expand_dims,
    "ravel": _ravel,
    "broadcast_to": _broadcast_to,
    "result_type": _result_type,
    "shape": lambda a: as_array(a).shape,
    "ndim": lambda a: as_array(a).ndim,
    "size": lambda a, axis=None: as_array(a).size if axis is None else as_array(a).shape[axis],
}
