"""Adds elementwise ops to a graph, with NumPy 2's promotion."""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np

from kernelcache.errors import TraceError
from kernelcache.jitting.tracing.dtypes import BOOL, INT64, UINT64, DType, is_narrow, kind_of, supported
from kernelcache.jitting.tracing.nodes import Graph, Node
from kernelcache.jitting.tracing.operands import (
    Number,
    Operand,
    as_node,
    broadcast_shapes,
    compute,
    literal,
    promotion_type,
    result_type,
    shape_of,
)
from kernelcache.jitting.tracing.ops import COMPARISONS, OPS, SMALL_POWERS

_shape = attrgetter("shape")


def apply(graph: Graph, ufunc: np.ufunc, *operands: Operand, dtype: DType | None = None) -> Node:
    """Adds a ufunc call to the graph, with its operands cast to the dtypes that NumPy would compute in."""
    return _rule_for(ufunc, dtype, *map(promotion_type, operands))(graph, operands)


def where(graph: Graph, condition: Operand, chosen: Operand, other: Operand) -> Node:
    """Adds `np.where(condition, chosen, other)` to the graph."""
    dtype = result_type(chosen, other)
    # Unlike a ufunc, np.where wraps a Python integer that does not fit.
    branches = [
        compute(graph, partial(_wrapped, dtype), branch)
        if isinstance(branch, Number) and dtype.kind in "iu"
        else branch
        for branch in (chosen, other)
    ]
    nodes = [as_node(graph, branch, dtype) for branch in branches]
    return _node(graph, "where", [*nodes, as_node(graph, condition, BOOL)], dtype)


def clip(graph: Graph, array: Node, low: Operand | None, high: Operand | None) -> Node:
    """Adds `np.clip` to the graph, as a maximum and then a minimum. A bound of None is skipped."""
    dtype = result_type(array, *[bound for bound in (low, high) if bound is not None])
    if low is not None and high is not None and is_narrow(dtype):
        # ml_dtypes has no loop for it, so NumPy clips bfloat16 as float32.
        dtype = np.clip(*[np.zeros(0, dtype)] * 3).dtype
    result = graph.add("cast", (array,), array.shape, dtype)
    for bound, name, loosest in ((low, "maximum", max), (high, "minimum", min)):
        if isinstance(bound, Number) and type(bound.example) is int and array.dtype.kind in "iu":
            limits = np.iinfo(array.dtype)
            bound = compute(graph, partial(loosest, limits.min if loosest is max else limits.max), bound)
        if bound is not None:
            result = _node(graph, name, [as_node(graph, bound, dtype), result], dtype)
    return result


def _node(graph: Graph, name: str, inputs: list[Node], dtype: DType) -> Node:
    return graph.add(name, tuple(inputs), broadcast_shapes(*map(_shape, inputs)), dtype)


# The types are part of the cache's key because np.dtype("float64") == float.
@lru_cache(None, typed=True)
def _rule_for(ufunc: np.ufunc, dtype: DType | None, *kinds: Any) -> Callable[[Graph, tuple[Operand, ...]], Node]:
    """Returns the function that adds a call of a ufunc on operands of these kinds."""
    name = ufunc.__name__
    if name.startswith("logical_"):
        return partial(_plain, name, [BOOL] * len(kinds), BOOL)
    if name in COMPARISONS and int in map(_python_type, kinds) and any(map(_is_integer, kinds)):
        return lambda graph, operands: _compare_with_int(graph, ufunc, *operands)
    if dtype is None:
        resolved = ufunc.resolve_dtypes((*kinds, None))
    else:
        resolved = ufunc.resolve_dtypes((*kinds, None), signature=(*[None] * len(kinds), dtype))
    *loop, result = map(supported, resolved)
    if name in COMPARISONS and loop[0] != loop[1]:
        return lambda graph, operands: _compare_signed_with_unsigned(graph, ufunc, operands, loop)
    if name == "power":
        return lambda graph, operands: _power(graph, operands[0], operands[1], result)
    if kind_of(loop[0]) not in OPS[name]:
        raise TraceError(f"{name} is not supported for {loop[0]}; convert with .astype first")
    return partial(_plain, name, loop, result)


def _plain(name: str, loop: list[DType], result: DType, graph: Graph, operands: tuple[Operand, ...]) -> Node:
    nodes = tuple(map(as_node, repeat(graph), operands, loop))
    return graph.add(name, nodes, broadcast_shapes(*map(_shape, nodes)), result)


def _power(graph: Graph, base: Operand, exponent: Operand, dtype: DType) -> Node:
    name = "power"
    if isinstance(exponent, Number):
        if exponent.literal and type(exponent.example) is int and exponent.example in SMALL_POWERS:
            return _node(graph, SMALL_POWERS[exponent.example], [as_node(graph, base, dtype)], dtype)
        if dtype.kind == "i":
            exponent = compute(graph, _not_negative, exponent)
    if kind_of(dtype) == "f" and not is_narrow(dtype) and shape_of(exponent) == ():
        name = "scalar_power"
    return _node(graph, name, [as_node(graph, base, dtype), as_node(graph, exponent, dtype)], dtype)


def _compare_with_int(graph: Graph, ufunc: np.ufunc, *operands: Operand) -> Node:
    """Compares an integer array with a Python integer.

    The integer may lie outside the dtype's range, and then every element compares with it as 0 does.
    """
    left, right = operands
    number_first = promotion_type(left) is int
    number, array = (left, right) if number_first else (right, left)
    assert isinstance(number, Number)
    limits = np.iinfo(dtype := promotion_type(array))

    def fits(value: int) -> bool:
        return limits.min <= value <= limits.max

    def compared_with_zero(value: int) -> Any:
        sign = 1 if value > 0 else -1
        return ufunc(sign, 0) if number_first else ufunc(0, sign)

    fitted = compute(graph, lambda value: value if fits(value) else 0, number)
    pair = [as_node(graph, each, dtype) for each in ((fitted, array) if number_first else (array, fitted))]
    inside = _node(graph, ufunc.__name__, pair, BOOL)
    return where(graph, compute(graph, fits, number), inside, compute(graph, compared_with_zero, number))


def _compare_signed_with_unsigned(
    graph: Graph, ufunc: np.ufunc, operands: tuple[Operand, ...], loop: list[DType]
) -> Node:
    """Compares an int64 with a uint64 exactly, as NumPy does, although no type holds both."""
    nodes = [as_node(graph, operand, dtype) for operand, dtype in zip(operands, loop)]
    signed_first = loop[0] == INT64
    zero = as_node(graph, literal(graph, 0), INT64)
    negative = _node(graph, "less", [nodes[0 if signed_first else 1], zero], BOOL)
    unsigned = _node(graph, ufunc.__name__, [as_node(graph, node, UINT64) for node in nodes], BOOL)
    return where(graph, negative, literal(graph, ufunc(-1, 0) if signed_first else ufunc(0, -1)), unsigned)


def _python_type(kind: Any) -> type | None:
    return kind if isinstance(kind, type) else None


def _is_integer(kind: Any) -> bool:
    return isinstance(kind, np.dtype) and kind.kind in "iu"


def _wrapped(dtype: DType, value: Any) -> Any:
    return np.asarray(value).astype(dtype)[()]


def _not_negative(exponent: Any) -> Any:
    if exponent < 0:
        raise ValueError("Integers to negative integer powers are not allowed.")
    return exponent
