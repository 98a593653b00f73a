"""Adds reads and writes at arrays of indices, and writes under a mask, to a graph."""

import math
import operator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kernelcache.errors import TraceError
from kernelcache.jitting.tracing import advice, blame, elementwise, views
from kernelcache.jitting.tracing.dtypes import INT64
from kernelcache.jitting.tracing.nodes import Graph, Indexed, Node, Shape
from kernelcache.jitting.tracing.operands import Number, Operand, as_node, compute, literal, shape_of
from kernelcache.jitting.tracing.views import EVERYTHING

# The items of a subscript: None, `...`, slices, ints, and operands that hold indices or a mask.
Items = tuple[Any, ...]


class Selection(NamedTuple):
    """The elements that a subscript with indices picks."""

    # A view of the array with its indexed axes first.
    table: Node
    # For each of those axes. They broadcast to `shape`.
    indices: list[Node]
    shape: Shape
    indexed: Indexed
    # Whether it is certain that no element is picked twice.
    is_distinct: bool


def arange(graph: Graph, values: range) -> Node:
    """Adds an array of these integers. Kernels compute it where it is used, if they can."""
    scaled = elementwise.apply(graph, np.multiply, positions(graph, len(values)), literal(graph, values.step))
    node = elementwise.apply(graph, np.add, scaled, literal(graph, values.start))
    graph.ranges[node] = values
    return node


def positions(graph: Graph, size: int, trailing_axes: int = 0) -> Node:
    """Adds the array 0, 1, ..., size - 1, followed by that many axes of size 1."""
    node = graph.add("position", (), (size,), INT64)
    graph.ranges[node] = range(size)
    return views.private_reshape(graph, node, (size, *[1] * trailing_axes))


def select(graph: Graph, array: Node, items: Items) -> Selection:
    """Works out what `array[items]` picks, by NumPy's rules, and adds the checks of its indices."""
    view, places = _basic_view(graph, array, items)
    picking = [at for at, item in enumerate(items) if isinstance(item, Node | Number)]
    try:
        index_shape = np.broadcast_shapes(*[shape_of(items[at]) for at in picking])
    except ValueError:
        listed = " and ".join(str(shape_of(items[at])) for at in picking)
        raise blame.OutOfBounds(f"indices of shapes {listed} cannot be broadcast together") from None
    # The axes of the indices go where those stand if they stand together, and otherwise first. An int counts as one.
    advanced = [at for at, item in enumerate(items) if not (item is None or item is Ellipsis or type(item) is slice)]
    start = places[advanced[0]][1] if advanced[-1] - advanced[0] == len(advanced) - 1 else 0
    picked = [places[at][1] for at in picking]
    table = views.transpose(graph, view, [*picked, *[axis for axis in range(len(view.shape)) if axis not in picked]])
    others = table.shape[len(picked) :]
    indices = []
    for at, size in zip(picking, table.shape):
        index = _checked(graph, items[at], places[at][0], size) if all(index_shape) else as_node(graph, items[at])
        ones = (1,) * (len(others) - start) if index.shape else ()
        indices.append(views.private_reshape(graph, index, index.shape + ones))
    shape = others[:start] + index_shape + others[start:]
    is_distinct = _are_distinct(graph, [items[at] for at in picking], index_shape)
    return Selection(table, indices, shape, Indexed(start, len(index_shape)), is_distinct)


def gather(graph: Graph, selection: Selection) -> Node:
    """Adds a copy of the selected elements."""
    table, indices, shape, indexed, _ = selection
    if 0 in table.shape[: len(indices)]:
        # There are no indices, as none would be in range, and no nearest element that a kernel could safely read.
        return graph.add("cast", (as_node(graph, literal(graph, 0), table.dtype),), shape, table.dtype)
    return graph.add("gather", (table, *indices), shape, table.dtype, indexed)


def scatter(graph: Graph, selection: Selection, value: Operand, *, repeats_agree: bool = False) -> None:
    """Adds the write of a value to the selected elements. Of several for one element, the last is written.

    `repeats_agree` promises that those are all equal.
    """
    source = views.fitted(graph, as_node(graph, value, selection.table.dtype), selection.shape)
    start, rank = selection.indexed
    lined_up = (1,) * (len(selection.shape) - len(source.shape)) + source.shape
    if not (selection.is_distinct or repeats_agree or set(lined_up[start : start + rank]) <= {1}):
        selection = _last_of_repeats(graph, selection)
    update(graph, "scatter", selection, source)


def update(graph: Graph, op: str, selection: Selection, source: Node) -> None:
    """Adds one of SCATTERS."""
    table, indices, shape, indexed, _ = selection
    views.note_write(graph, table)
    graph.add(op, (table, views.fitted(graph, source, shape), *indices), shape, table.dtype, indexed)


def assign_under_mask(graph: Graph, array: Node, items: Items, value: Operand) -> None:
    """Adds `array[items] = value`, where one of the items is a mask and none holds indices."""
    (at,) = (at for at, item in enumerate(items) if isinstance(item, Node))
    mask = items[at]
    view, places = _basic_view(graph, array, (*items[:at], *[EVERYTHING] * len(mask.shape), *items[at + 1 :]))
    start = places[at][1]
    covered, trailing = view.shape[start : start + len(mask.shape)], view.shape[start + len(mask.shape) :]
    # In NumPy, a mask's axis of size 0 fits any axis.
    if any(size not in (0, wanted) for size, wanted in zip(mask.shape, covered)):
        raise blame.OutOfBounds(f"a mask of shape {mask.shape} does not fit axes of shape {covered}")
    if covered != mask.shape:
        return
    source = as_node(graph, value, array.dtype)
    if math.prod(source.shape[: max(len(source.shape) - len(trailing), 0)]) != 1:
        raise TraceError(
            "x[mask] = y cannot be traced with a value for each element, as their number depends on the mask; "
            "give y the shape of x, and write x[...] = np.where(mask, y, x)"
        )
    condition = views.private_reshape(graph, mask, mask.shape + (1,) * len(trailing))
    views.assign(graph, view, elementwise.where(graph, condition, views.fitted(graph, source, trailing), view))


def refuse_mask() -> TraceError:
    """Makes the error for reading under a mask."""
    return TraceError(
        f"x[mask] cannot be read when traced, as its size depends on the values; {advice.KEEP_THE_SHAPE}. "
        "To change those elements, write x[mask] = number, or x[...] = np.where(mask, y, x)"
    )


def _basic_view(graph: Graph, array: Node, items: Items) -> tuple[Node, list[tuple[int, int]]]:
    """Adds the view that applies all items but the operands, whose axes it keeps whole.

    For each item, and for the end, it also returns the next axis of the array and that of the view.
    """
    basic = tuple([EVERYTHING if isinstance(item, Node | Number) else item for item in items])
    view = views.index(graph, array, views.basic_index(array.shape, basic))
    unnamed = len(array.shape) - sum(item is not None and item is not Ellipsis for item in basic)
    places = [(0, 0)]
    for item in basic:
        axis, view_axis = places[-1]
        if item is Ellipsis:
            places.append((axis + unnamed, view_axis + unnamed))
        else:
            places.append((axis + (item is not None), view_axis + (item is None or type(item) is slice)))
    return view, places


def _checked(graph: Graph, index: Operand, axis: int, size: int) -> Node:
    """Returns an index as a node, and has it checked: now if its values are known, and otherwise at each call."""
    check = partial(views.check_index, axis, size)
    if isinstance(index, Number):
        return as_node(graph, compute(graph, check, compute(graph, operator.index, index)), INT64)
    source = _rearranged_from(index)
    if values := graph.ranges.get(source):
        check(values[0]), check(values[-1])
    elif source.op == "constant":
        frozen = graph.constants[source.attr].astype(INT64)
        check(int(frozen.min())), check(int(frozen.max()))
    elif size == 0:
        raise blame.OutOfBounds(f"every index is out of bounds for axis {axis} with size 0")
    else:
        graph.add("check", (index,), index.shape, index.dtype, (axis, size))
    return index


def _rearranged_from(node: Node) -> Node:
    """Returns the array of which this is a view that has each element just once, or else the node itself."""
    while node.op in ("transpose", "reshape") or (
        node.op == "index" and all(item is None or item == EVERYTHING for item in node.attr)
    ):
        node = node.inputs[0]
    return node


def _are_distinct(graph: Graph, indices: list[Operand], shape: Shape) -> bool:
    """Whether a range runs along every axis of the indices, as in `p[np.arange(n), y]`."""
    uncovered = {axis for axis in range(-len(shape), 0) if shape[axis] != 1}
    for index in indices:
        values = graph.ranges.get(_rearranged_from(index)) if isinstance(index, Node) else None
        # A negative index may be the same element as a positive one.
        if values is not None and (not values or min(values[0], values[-1]) >= 0):
            uncovered -= {axis for axis in range(-len(shape_of(index)), 0) if shape_of(index)[axis] != 1}
    return not uncovered


def _last_of_repeats(graph: Graph, selection: Selection) -> Selection:
    """Moves every index that a later one repeats out of range, where a write is dropped.

    A GPU writes in no fixed order, so the indices first agree on the latest turn at which each element is picked.
    """
    table, indices, shape, (start, rank), _ = selection
    sizes = shape[start : start + rank] + (1,) * (len(shape) - start - rank)

    def turns() -> Node:
        # Made anew for each kernel, so that it is computed there and not stored.
        turn = positions(graph, sizes[0], len(sizes) - 1)
        for axis in range(1, rank):
            scaled = elementwise.apply(graph, np.multiply, turn, literal(graph, sizes[axis]))
            turn = elementwise.apply(graph, np.add, scaled, positions(graph, sizes[axis], len(sizes) - 1 - axis))
        return turn

    scratch = graph.add("empty", (), table.shape[: len(indices)], INT64)
    latest = Selection(scratch, indices, sizes, Indexed(0, len(sizes)), False)
    update(graph, "scatter", latest, as_node(graph, literal(graph, 0), INT64))
    update(graph, "maximum_at", latest, turns())
    is_last = elementwise.apply(graph, np.equal, gather(graph, latest), turns())
    first = elementwise.where(graph, is_last, as_node(graph, indices[0], INT64), literal(graph, table.shape[0]))
    return selection._replace(indices=[first, *indices[1:]])
