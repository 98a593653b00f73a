"""Subscripts that hold arrays, lists or traced numbers, and the functions that index as they do."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from kernelcache.errors import TraceError
from kernelcache.jitting.tracing import advice, blame, indexing
from kernelcache.jitting.tracing.constants import add_constant
from kernelcache.jitting.tracing.dtypes import BOOL, INT64, kind_of, supported
from kernelcache.jitting.tracing.functions.basic import as_array
from kernelcache.jitting.tracing.functions.creation import from_nested, holds_traced, positions
from kernelcache.jitting.tracing.nodes import Graph, Node
from kernelcache.jitting.tracing.operands import Number, result_type
from kernelcache.jitting.tracing.ops import OPS, SCATTERS
from kernelcache.jitting.tracing.tracer import TracedArray, TracedNumber, computed, is_basic, operand
from kernelcache.jitting.tracing.views import EVERYTHING


def along(axis: int, item: Any) -> tuple[Any, ...]:
    """Returns the subscript that applies `item` to one axis, which is not negative."""
    return (*[EVERYTHING] * axis, item)


def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    """Traces `np.diagonal`."""
    a = np.moveaxis(from_nested(a), (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    steps = positions(min(a.shape[-2:]))
    copy = a[..., steps, steps]
    # NumPy's diagonal is read-only, so `+=` must not reach the matrix as it does for `x[i]`.
    copy.origin = None
    return _standing_for_a_view(copy, advice.DIAGONAL)


def _unpacked(subscript: Any) -> tuple[Any, ...]:
    """Returns the items of a subscript, which may be a frozen tuple such as `kc.constant(np.triu_indices(n))`."""
    is_tuple = subscript.is_tuple if isinstance(subscript, TracedArray) else isinstance(subscript, tuple)
    return tuple(subscript) if is_tuple else (subscript,)


def _items(graph: Graph, subscript: Any) -> indexing.Items:
    """Converts a subscript's traced values, lists and ranges to operands."""
    items: list[Any] = []
    for item in _unpacked(subscript):
        if is_basic((item,)):
            items.append(item)
        elif type(item) is range:
            items.append(indexing.arange(graph, item))
        elif type(item) in (list, tuple) and not holds_traced(item):
            values = np.array(item)
            items.append(_index(add_constant(graph, values if values.size else values.astype(INT64))))
        else:
            items.append(_index(operand(graph, from_nested(item) if type(item) in (list, tuple) else item)))
    return tuple(items)


def _index(index: Node | Number) -> Node | Number:
    dtype = result_type(index)
    if isinstance(index, Number) and dtype == BOOL:
        raise TraceError("a bool cannot be traced as an index; use None for a new axis, or np.where")
    if kind_of(dtype) == "f":
        raise blame.OutOfBounds(f"an index must hold integers, not {dtype}; convert it with .astype(int)")
    return index


def _has_mask(items: indexing.Items) -> bool:
    return any(isinstance(item, Node) and item.dtype == BOOL for item in items)


def _select(array: Node, graph: Graph, items: indexing.Items) -> indexing.Selection:
    """Selects by indices, and by masks that are constants."""
    expanded: list[Any] = []
    masks = {}
    for item in items:
        if not _has_mask((item,)):
            expanded.append(item)
        elif item.op == "constant" and item.shape:
            for size, indices in zip(item.shape, graph.constants[item.attr].nonzero()):
                masks[node := add_constant(graph, indices)] = size
                expanded.append(node)
        else:
            raise indexing.refuse_mask()
    selection = indexing.select(graph, array, tuple(expanded))
    picking = [item for item in expanded if isinstance(item, Node | Number)]
    for item, size in zip(picking, selection.table.shape):
        if isinstance(item, Node) and masks.get(item, size) != size:
            raise blame.OutOfBounds(f"a mask of size {masks[item]} does not fit an axis of size {size}")
    return selection


def _is_one_integer(item: Any) -> bool:
    return isinstance(item, TracedNumber) or (isinstance(item, TracedArray) and item.is_scalar)


def _standing_for_a_view(copy: TracedArray, what: str) -> TracedArray:
    """Marks a gather for which NumPy gives a view, so that no write can show the difference."""
    copy.read_only = what
    copy.graph.lines[copy.node.index] = blame.current_line()
    return copy


def _getitem(array: TracedArray, subscript: Any) -> TracedArray:
    graph = array.graph
    given = _unpacked(subscript)
    node = indexing.gather(graph, _select(array.node, graph, _items(graph, given)))
    if not node.shape and not any(item is Ellipsis for item in given):
        return computed(graph, node)
    result = TracedArray(graph, node)
    result.origin = array, subscript
    if all(is_basic((item,)) or _is_one_integer(item) for item in given):
        return _standing_for_a_view(result, advice.TRACED_ROW)
    return result


def _setitem(array: TracedArray, subscript: Any, value: Any) -> None:
    graph, destination = array.graph, array.writable()
    # This is how `x[i] += y` ends.
    returns = (
        isinstance(value, TracedArray) and value.origin and value.origin[0] is array and value.origin[1] is subscript
    )
    if returns and value.read_only:
        return
    repeats_agree = bool(returns) and _changed_only_by_numbers(graph, value.node)
    source = array.to_store(value)
    items = _items(graph, subscript)
    operands = [item for item in items if isinstance(item, Node | Number)]
    if len(operands) == 1 and _has_mask(items) and not (isinstance(operands[0], Node) and operands[0].op == "constant"):
        indexing.assign_under_mask(graph, destination, items, source)
    else:
        indexing.scatter(graph, _select(destination, graph, items), source, repeats_agree=repeats_agree)


def _changed_only_by_numbers(graph: Graph, gathered: Node) -> bool:
    """Whether all that followed a gather was to update it with numbers, which leaves repeated elements equal."""
    alike = {gathered}
    for node in graph.nodes[gathered.index + 1 :]:
        if node.op == "assign" and node.inputs[0] is not gathered:
            return False
        if node.op not in ("number", "cast", "assign") and node.op not in OPS:
            return False
        if not all(each in alike or not each.shape for each in node.inputs):
            return False
        alike.add(node)
    return True


def _at(ufunc: np.ufunc, a: Any, indices: Any, b: Any = None) -> None:
    """Traces `ufunc.at`."""
    name = "add" if ufunc is np.subtract else ufunc.__name__
    if f"{name}_at" not in SCATTERS:
        raise TraceError(
            f"np.{name}.at cannot be traced; add, subtract, multiply, maximum and minimum can. "
            f"If no index is repeated, write x[i] = np.{name}(x[i], ...)"
        )
    a, b = as_array(a), from_nested(b)
    graph = a.graph
    working = supported(ufunc.resolve_dtypes((a.dtype, b.dtype, None))[0])
    if name == "add" and a.dtype.kind in "iu" and working.kind in "iu":
        # Integers wrap to the same bits either way, and a GPU adds an element's own dtype in one instruction.
        working = a.dtype
    terms = b.astype(working, copy=False)
    terms = -terms if ufunc is np.subtract else terms
    items = _items(graph, indices)
    if is_basic(items):
        a[items] = ufunc(a[items], b)
    else:
        indexing.update(graph, f"{name}_at", _select(a.writable(), graph, items), terms.node)


def _take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Any:
    a = as_array(a)
    a, axis = (a.ravel(), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))
    if mode not in ("raise", "wrap", "clip"):
        raise TraceError(f"take has no mode {mode!r}; it has 'raise', 'wrap' and 'clip'")
    if mode != "raise" or (isinstance(indices, TracedArray) and indices.dtype == BOOL):
        indices = from_nested(indices)
        indices = indices if kind_of(indices.dtype) == "f" else indices.astype(INT64)
    if mode != "raise":
        indices = indices % a.shape[axis] if mode == "wrap" else np.clip(indices, 0, a.shape[axis] - 1)
    return computed(a.graph, a[along(axis, indices)].copy().node, out)


def _along_axis(arr: Any, indices: Any, axis: int | None) -> tuple[Any, tuple[Any, ...]]:
    """Returns the array and the subscript by which `take_along_axis` and `put_along_axis` index it."""
    arr, indices = as_array(arr), as_array(indices)
    arr, axis = (arr.ravel(), 0) if axis is None else (arr, normalize_axis_index(axis, arr.ndim))
    if indices.ndim != arr.ndim or indices.dtype == BOOL:
        raise TraceError(f"the indices must be integers with the array's {arr.ndim} axes; add any with None")
    last = arr.ndim - 1
    return arr, tuple([indices if at == axis else positions(size, last - at) for at, size in enumerate(arr.shape)])


def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Any:
    arr, subscript = _along_axis(arr, indices, axis)
    return arr[subscript]


def _put_along_axis(arr: Any, indices: Any, values: Any, axis: int) -> None:
    if axis is None:
        raise TraceError("put_along_axis cannot be traced with axis=None; write x.reshape(-1)[indices] = values")
    arr, subscript = _along_axis(arr, indices, axis)
    arr[subscript] = values


def _diag(v: Any, k: int = 0) -> Any:
    v = as_array(v)
    if v.ndim == 2:
        return diagonal(v, k)
    if v.ndim != 1:
        raise TraceError(f"diag needs an array with 1 or 2 axes, not {v.ndim}; use np.diagonal")
    square, steps = np.zeros_like(v, shape=(len(v) + abs(k),) * 2), positions(len(v))
    square[max(-k, 0) :, max(k, 0) :][steps, steps] = v
    return square


def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None) -> Any:
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype, out)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    ".__getitem__": _getitem,
    ".__setitem__": _setitem,
    "ufunc.at": _at,
    "take": _take,
    "take_along_axis": _take_along_axis,
    "put_along_axis": _put_along_axis,
    "diagonal": diagonal,
    "diag": _diag,
    "trace": _trace,
}
