"""Operands: a node, or a number that Python holds until an op gives it a dtype."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kernelcache.errors import TraceError
from kernelcache.jitting.tracing.dtypes import BOOL, DType, is_ml_scalar, supported
from kernelcache.jitting.tracing.nodes import Graph, Node, Shape

NUMBER_TYPES = (int, float, np.bool_, np.integer, np.floating)


class Number(NamedTuple):
    """A Python or NumPy number: its slot in the host program, and its value during tracing."""

    slot: int
    example: Any
    # Written in the function, and so the same at every call.
    literal: bool


Operand = Node | Number


def literal(graph: Graph, value: Any) -> Number:
    """Adds a fixed number to the graph's host program."""
    return Number(graph.host.literal(value), value, True)


def compute(graph: Graph, function: Callable[..., Any], *numbers: Number) -> Number:
    """Adds `function(*numbers)` to the graph's host program."""
    slot = graph.host.apply(function, *[number.slot for number in numbers])
    return Number(slot, graph.host.examples[slot], all(number.literal for number in numbers))


def shape_of(operand: Operand) -> Shape:
    """Returns an operand's shape, which is () for a number."""
    return operand.shape if isinstance(operand, Node) else ()


def promotion_type(operand: Operand) -> Any:
    """Returns the type by which an operand takes part in promotion.

    That is a dtype, or `int` or `float` for a Python number, which yields to the other operand's precision.
    """
    if isinstance(operand, Node):
        return operand.dtype
    kind = type(operand.example)
    if kind is int or kind is float:
        return kind
    if not (isinstance(operand.example, NUMBER_TYPES) or is_ml_scalar(operand.example)):
        raise TraceError(f"a {kind.__name__} cannot be used in a kernel; use arrays and real numbers")
    return BOOL if kind is bool else supported(np.result_type(operand.example))


def result_type(*operands: Operand) -> DType:
    """Returns the dtype to which NumPy promotes these operands."""
    kinds = map(promotion_type, operands)
    return np.result_type(*[kind() if isinstance(kind, type) else kind for kind in kinds])


def as_node(graph: Graph, operand: Operand, dtype: DType | None = None) -> Node:
    """Converts an operand to a node of `dtype` as NumPy would. Each use of a number is a separate launch argument."""
    if dtype is None:
        dtype = result_type(operand)
    if isinstance(operand, Number):
        return graph.add("number", (), (), dtype, graph.host.apply(dtype.type, operand.slot))
    return operand if operand.dtype == dtype else graph.add("cast", (operand,), operand.shape, dtype)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Returns the shape that these broadcast to, or raises TraceError if there is none."""
    # `np.broadcast_shapes` makes an array of each, which would be a tenth of a trace's time.
    result: Shape = ()
    for shape in shapes:
        if not result:
            result = shape
        elif shape and shape != result:
            sizes, shorter = (list(shape), result) if len(shape) > len(result) else (list(result), shape)
            for axis, size in enumerate(shorter, -len(shorter)):
                if sizes[axis] == 1:
                    sizes[axis] = size
                elif size not in (1, sizes[axis]):
                    raise TraceError(f"shapes {' and '.join(map(str, shapes))} cannot be broadcast together")
            result = tuple(sizes)
    return result
