"""Adds views, and writes through them, to a graph."""

import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from kernelcache.errors import TraceError
from kernelcache.jitting.tracing import blame
from kernelcache.jitting.tracing.nodes import Graph, Node, Shape
from kernelcache.jitting.tracing.operands import Operand, as_node, broadcast_shapes

Index = tuple[int | slice | None, ...]
EVERYTHING = slice(None)
VIEW_OPS = frozenset({"transpose", "index", "reshape", "broadcast"})


def as_shape(sizes: Any) -> Shape:
    """Converts an integer, or a sequence of them, to a tuple of plain ints."""
    is_sequence = isinstance(sizes, tuple | list) or (type(sizes) is np.ndarray and sizes.ndim)
    return tuple(map(operator.index, sizes if is_sequence else (sizes,)))


def transpose(graph: Graph, array: Node, axes: Iterable[int]) -> Node:
    """Adds a view with the axes in the given order."""
    order = normalize_axis_tuple(as_shape(tuple(axes)), len(array.shape))
    if len(order) != len(array.shape):
        raise TraceError(f"axes {order} do not match an array of shape {array.shape}")
    return graph.add("transpose", (array,), tuple(array.shape[axis] for axis in order), array.dtype, order)


def reshape(graph: Graph, array: Node, shape: Shape, *, ravel: bool = False) -> Node:
    """Adds a reshape, in which one size may be -1. With `ravel`, it copies any array that is not contiguous."""
    size, known = math.prod(array.shape), math.prod(each for each in shape if each != -1)
    resolved = tuple(size // known if each == -1 and known else each for each in shape)
    if shape.count(-1) > 1 or math.prod(resolved) != size or min(resolved, default=0) < 0:
        raise TraceError(f"an array of shape {array.shape} cannot be reshaped to {shape}")
    node = graph.add("reshape", (array,), resolved, array.dtype, ravel)
    if ravel or [each for each in resolved if each != 1] != [each for each in array.shape if each != 1]:
        graph.lines[node.index] = blame.current_line()
    return node


def private_reshape(graph: Graph, array: Node, shape: tuple[int, ...]) -> Node:
    """Adds a reshape that is free to copy or not, because the user never holds both arrays."""
    return array if array.shape == shape else graph.add("reshape", (array,), shape, array.dtype)


def broadcast(graph: Graph, array: Node, shape: Shape) -> Node:
    """Adds a view that is broadcast to `shape`."""
    if broadcast_shapes(array.shape, shape) != shape:
        raise TraceError(f"an array of shape {array.shape} cannot be broadcast to {shape}")
    return graph.add("broadcast", (array,), shape, array.dtype)


def basic_index(shape: Shape, subscript: Any) -> Index:
    """Normalizes a subscript: an int in range or a slice of plain ints for each axis, and None for each new axis."""
    items = subscript if isinstance(subscript, tuple) else (subscript,)
    named = sum(item is not None and item is not Ellipsis for item in items)
    ellipses = sum(item is Ellipsis for item in items)
    if named > len(shape) or ellipses > 1:
        raise TraceError(f"too many indices for an array of shape {shape}")
    index: list[int | slice | None] = []
    axis = 0
    for item in items if ellipses else (*items, Ellipsis):
        if item is None:
            index.append(None)
        elif item is Ellipsis:
            index += [EVERYTHING] * (len(shape) - named)
            axis += len(shape) - named
        else:
            index.append(_axis_index(item, axis, shape[axis]))
            axis += 1
    return tuple(index)


def index(graph: Graph, array: Node, items: Index) -> Node:
    """Adds the view `array[items]`. `items` comes from `basic_index`."""
    sizes, shape = iter(array.shape), []
    for item in items:
        size = 1 if item is None else next(sizes)
        if not isinstance(item, int):
            shape.append(len(range(size)[item or EVERYTHING]))
    return graph.add("index", (array,), tuple(shape), array.dtype, items)


def assign(graph: Graph, destination: Node, value: Operand) -> None:
    """Adds the write `destination[...] = value`, which casts and broadcasts the value."""
    source = fitted(graph, as_node(graph, value, destination.dtype), destination.shape)
    note_write(graph, destination)
    graph.add("assign", (destination, source), destination.shape, destination.dtype)


def fitted(graph: Graph, source: Node, shape: Shape) -> Node:
    """Returns a value that is to be written to a place of this shape, less any extra leading axes of size 1."""
    if (extra := len(source.shape) - len(shape)) > 0 and set(source.shape[:extra]) == {1}:
        source = reshape(graph, source, source.shape[extra:])
    if broadcast_shapes(source.shape, shape) != shape:
        raise TraceError(f"a value of shape {source.shape} does not fit a place of shape {shape}")
    return source


def note_write(graph: Graph, destination: Node) -> None:
    """Forgets what was known of the values that `destination` is a view of."""
    while graph.ranges and destination.op in VIEW_OPS:
        destination = destination.inputs[0]
    graph.ranges.pop(destination, None)


def check_index(axis: int, size: int, position: int) -> int:
    """Returns an index, or raises OutOfBounds."""
    if not -size <= position < size:
        raise blame.OutOfBounds(f"index {position} is out of bounds for axis {axis} with size {size}")
    return position


def _axis_index(item: Any, axis: int, size: int) -> int | slice:
    if isinstance(item, slice):
        bounds = (item.start, item.stop, item.step)
        return slice(*[None if bound is None else operator.index(bound) for bound in bounds])
    return check_index(axis, size, operator.index(item)) % size
