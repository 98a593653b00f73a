"""Adds reductions and matrix products to a graph."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from kernelcache.errors import TraceError
from kernelcache.jitting.tracing import elementwise, views
from kernelcache.jitting.tracing.dtypes import BOOL, FLOAT32, FLOAT64, INT64, UINT64, DType, is_narrow, kind_of
from kernelcache.jitting.tracing.nodes import Graph, Node, Reduction
from kernelcache.jitting.tracing.operands import Number, as_node, broadcast_shapes, compute, literal

# By the kind of the terms: the dtype in which NumPy adds or multiplies them up, where that is not their own.
_TOTAL_DTYPES = {"b": INT64, "i": INT64, "u": UINT64}


def over(array: Node, axis: Any) -> Reduction:
    """Converts NumPy's `axis` argument to a Reduction of this array."""
    rank = len(array.shape)
    # NumPy lets axis 0 or -1 of a 0-d array pass.
    if axis is None or (rank == 0 and axis in (0, -1)):
        return Reduction(tuple(range(rank)), whole=True)
    return Reduction(tuple(sorted(normalize_axis_tuple(views.as_shape(axis), rank))), whole=False)


def reduce(graph: Graph, name: str, array: Node, reduction: Reduction, dtype: DType | None = None) -> Node:
    """Adds a sum, prod, max, min, any or all to the graph. The reduced axes are kept, with size 1."""
    if name in ("any", "all"):
        return _reduce(graph, "max" if name == "any" else "min", as_node(graph, array, BOOL), reduction)
    if name in ("max", "min") and not _count(array, reduction):
        raise TraceError(f"{name} over an empty axis has no value; test the size first")
    if dtype is None and name in ("sum", "prod"):
        dtype = _TOTAL_DTYPES.get(kind_of(array.dtype))
    return _reduce(graph, name, as_node(graph, array, dtype), reduction)


def scan(graph: Graph, name: str, array: Node, axis: int, dtype: DType | None) -> Node:
    """Adds a cumsum or a cumprod to the graph."""
    terms = as_node(graph, array, _TOTAL_DTYPES.get(kind_of(array.dtype)) if dtype is None else dtype)
    return graph.add(name, (terms,), terms.shape, terms.dtype, axis)


def mean(graph: Graph, array: Node, reduction: Reduction, dtype: DType | None) -> Node:
    """Adds a mean to the graph. By default 16-bit floats are summed as float32, and integers and bools as float64."""
    if dtype is None and is_narrow(array.dtype):
        return as_node(graph, mean(graph, array, reduction, FLOAT32), array.dtype)
    if dtype is None and kind_of(array.dtype) != "f":
        dtype = FLOAT64
    total = reduce(graph, "sum", array, reduction, dtype)
    return _divided(graph, total, literal(graph, _count(array, reduction)))


def variance(graph: Graph, array: Node, reduction: Reduction, dtype: DType | None, ddof: Number) -> Node:
    """Adds a variance to the graph, in two passes: the mean, then the squared deviations from it."""
    if dtype is None and kind_of(array.dtype) != "f":
        dtype = FLOAT64
    count = _count(array, reduction)
    center = _divided(graph, reduce(graph, "sum", array, reduction, dtype), literal(graph, count))
    squares = elementwise.apply(graph, np.square, elementwise.apply(graph, np.subtract, array, center))
    degrees_of_freedom = compute(graph, lambda correction: float(max(count - correction, 0)), ddof)
    return _divided(graph, reduce(graph, "sum", squares, reduction, dtype), degrees_of_freedom)


def without_axes(graph: Graph, array: Node, axes: tuple[int, ...]) -> Node:
    """Adds a reshape that drops these axes, which must have size 1."""
    return views.reshape(graph, array, tuple(size for axis, size in enumerate(array.shape) if axis not in axes))


def matmul(graph: Graph, left: Node, right: Node) -> Node:
    """Adds a matrix product to the graph.

    The array library gets only the products that CuPy does without kernels of its own, which would be compiled
    uncached. The rest become a multiplication and a sum.
    """
    if not left.shape or not right.shape or left.shape[-1] != right.shape[-min(2, len(right.shape))]:
        raise TraceError(f"shapes {left.shape} and {right.shape} do not fit a matrix product")
    dtype = np.matmul.resolve_dtypes((left.dtype, right.dtype, None))[-1]
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    shape = batch + left.shape[-2:-1] + (right.shape[-1:] if len(right.shape) > 1 else ())
    left, right = as_node(graph, left, dtype), as_node(graph, right, dtype)
    if len(left.shape) == 1:
        left = views.reshape(graph, left, (1, *left.shape))
    if len(right.shape) == 1:
        right = views.reshape(graph, right, (*right.shape, 1))
    working = FLOAT32 if is_narrow(dtype) else dtype
    if kind_of(dtype) != "f" or left.shape[-2] == right.shape[-1] == 1:
        product = _multiply_and_sum(graph, as_node(graph, left, working), as_node(graph, right, working))
    elif len(right.shape) == 2:
        rows = math.prod(left.shape[:-1])
        matrix = views.private_reshape(graph, left, (rows, left.shape[-1]))
        product = graph.add("matmul", (matrix, right), (rows, right.shape[1]), dtype)
    else:
        stacks = [as_node(graph, each, working) for each in (left, right)]
        stacks = [
            each if each.shape[:-2] == batch else views.broadcast(graph, each, batch + each.shape[-2:])
            for each in stacks
        ]
        product = graph.add("matmul", tuple(stacks), (*batch, left.shape[-2], right.shape[-1]), working)
    return views.private_reshape(graph, as_node(graph, product, dtype), shape)


def _multiply_and_sum(graph: Graph, left: Node, right: Node) -> Node:
    left = views.reshape(graph, left, (*left.shape, 1))
    right = views.reshape(graph, right, (*right.shape[:-2], 1, *right.shape[-2:]))
    terms = elementwise.apply(graph, np.multiply, left, right)
    return _reduce(graph, "sum", terms, over(terms, -2))


def _reduce(graph: Graph, name: str, array: Node, reduction: Reduction) -> Node:
    shape = tuple(1 if axis in reduction.axes else size for axis, size in enumerate(array.shape))
    return graph.add(name, (array,), shape, array.dtype, reduction)


def _count(array: Node, reduction: Reduction) -> int:
    return math.prod(array.shape[axis] for axis in reduction.axes)


def _divided(graph: Graph, total: Node, count: Number) -> Node:
    """Divides a total by a count. Like NumPy it uses float64, as a long axis's length fits no narrower type."""
    quotient = elementwise.apply(graph, np.divide, as_node(graph, total, FLOAT64), count)
    return as_node(graph, quotient, total.dtype)
