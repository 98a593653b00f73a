"""Functions that join, split, repeat, reverse or pad arrays."""

import itertools
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from kernelcache.errors import TraceError
from kernelcache.jitting.tracing import views
from kernelcache.jitting.tracing.constants import add_constant
from kernelcache.jitting.tracing.dtypes import INT64, UINT64, DType, HostArray, supported
from kernelcache.jitting.tracing.functions.basic import as_array
from kernelcache.jitting.tracing.functions.creation import from_nested, holds_traced, positions
from kernelcache.jitting.tracing.functions.subscripts import along
from kernelcache.jitting.tracing.nodes import Shape, active_graph
from kernelcache.jitting.tracing.tracer import TracedArray, computed, on_host
from kernelcache.jitting.tracing.views import EVERYTHING


def _unfilled(shape: Shape, dtype: DType) -> TracedArray:
    graph = active_graph()
    return TracedArray(graph, graph.add("empty", (), shape, dtype))


def _concatenate(
    arrays: Any, /, axis: int | None = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    given = list(arrays)
    parts = list(map(from_nested, given))
    # A Python number, which only `axis=None` takes, yields to the precision of the arrays.
    kinds = [each.__class__() if each.__class__ in (int, float) else part.dtype for each, part in zip(given, parts)]
    if axis is None:
        parts, axis = [part.ravel() for part in parts], 0
    first = parts[0]
    axis = normalize_axis_index(axis, first.ndim)
    dtype = supported(np.result_type(*kinds) if dtype is None else dtype)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for part, kind in zip(parts, kinds):
        if part.ndim != first.ndim or (part.shape[:axis], part.shape[axis + 1 :]) != (before, after):
            raise TraceError(f"shapes {first.shape} and {part.shape} can differ only along axis {axis} to be joined")
        if not np.can_cast(kind if isinstance(kind, np.dtype) else np.result_type(kind, dtype), dtype, casting):
            raise TraceError(f"{part.dtype} cannot be joined into {dtype}; convert it with .astype first")
    ends = list(itertools.accumulate(part.shape[axis] for part in parts))
    joined = _unfilled((*before, ends[-1], *after), dtype)
    for part, start, end in zip(parts, [0, *ends], ends):
        joined[along(axis, slice(start, end))] = part
    return computed(joined.graph, joined.node, out, casting)


def _stack(arrays: Any, axis: int = 0, out: Any = None, **options: Any) -> Any:
    parts = list(map(from_nested, arrays))
    if len(shapes := dict.fromkeys(part.shape for part in parts)) > 1:
        raise TraceError(f"shapes {' and '.join(map(str, shapes))} must be equal to be stacked; use np.concatenate")
    return _concatenate([np.expand_dims(part, axis) for part in parts], axis, out, **options)


def _at_least(rank: int, /, *arrays: Any) -> Any:
    raised = [each[(None,) * (rank - each.ndim)] if each.ndim < rank else each for each in map(from_nested, arrays)]
    return raised[0] if len(raised) == 1 else tuple(raised)


def _hstack(tup: Any, **options: Any) -> Any:
    parts = [_at_least(1, part) for part in tup]
    return _concatenate(parts, 0 if parts[0].ndim == 1 else 1, **options)


def _vstack(tup: Any, **options: Any) -> Any:
    return _concatenate([_at_least(2, part) for part in tup], 0, **options)


def _column_stack(tup: Any) -> Any:
    return _concatenate([part if part.ndim > 1 else part.reshape(-1, 1) for part in map(from_nested, tup)], 1)


def _split(divide: Callable[..., list[Any]], /, ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    ary = as_array(ary)
    axis = normalize_axis_index(axis, ary.ndim)
    if holds_traced(indices_or_sections):
        raise TraceError("split cannot be traced at traced positions, as sizes depend on them; name them in static=")
    if np.ndim(indices_or_sections):
        cuts = [0, *indices_or_sections, ary.shape[axis]]
    else:
        # NumPy works out the lengths on an array that takes no memory.
        cuts = [0, *itertools.accumulate(map(len, divide(np.empty((ary.shape[axis], 0)), indices_or_sections)))]
    return [ary[along(axis, slice(start, end))] for start, end in itertools.pairwise(cuts)]


def _fixed_counts(name: str, counts: Any) -> HostArray:
    if holds_traced(counts):
        raise TraceError(f"{name} cannot be traced with a traced count, as its size depends on it; name it in static=")
    values: HostArray = np.asarray(counts)
    if values.dtype.kind not in "iub" or (values < 0).any():
        raise TraceError(f"{name} needs whole numbers from 0 up, not {counts!r}")
    return values


def _picked(a: Any, axis: int, indices: HostArray) -> Any:
    return np.take(a, TracedArray(a.graph, add_constant(a.graph, indices)), axis)


def _spread(a: Any, wide: Shape, shape: Shape) -> Any:
    """Copies `a` broadcast to `wide`, and gives the copy this shape."""
    copy: Any = np.broadcast_to(a, wide).copy()
    return TracedArray(a.graph, views.private_reshape(a.graph, copy.node, shape))


def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    a, counts = as_array(a), _fixed_counts("repeat", repeats)
    a, axis = (a.ravel(), 0) if axis is None or not a.ndim else (a, normalize_axis_index(axis, a.ndim))
    if counts.size != 1:
        return _picked(a, axis, np.arange(a.shape[axis]).repeat(counts))
    before, size, count, after = a.shape[:axis], a.shape[axis], int(counts.item()), a.shape[axis + 1 :]
    return _spread(np.expand_dims(a, axis + 1), (*before, size, count, *after), (*before, size * count, *after))


def _tile(A: Any, reps: Any) -> Any:
    counts = list(map(int, _fixed_counts("tile", reps).ravel()))
    a = _at_least(len(counts), A)
    counts = [1] * (a.ndim - len(counts)) + counts
    wide = tuple([size for pair in zip(counts, a.shape) for size in pair])
    return _spread(a[(None, EVERYTHING) * a.ndim], wide, tuple(map(operator.mul, counts, a.shape)))


def _flip(m: Any, axis: Any = None) -> Any:
    m = as_array(m)
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple([slice(None, None, -1) if at in axes else EVERYTHING for at in range(m.ndim)])]


def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    a = as_array(a)
    if axis is None:
        return _roll(a.ravel(), shift, 0).reshape(a.shape)
    shifts = list(shift) if _is_sequence(shift) else [shift]
    if any(map(_is_sequence, shifts)):
        raise ValueError("'shift' and 'axis' should be scalars or 1D sequences")
    pairs = list(zip(*np.broadcast_arrays(np.arange(len(shifts)), views.as_shape(axis))))
    for which, at in pairs:
        size = a.shape[normalize_axis_index(at, a.ndim)]
        a = np.take(a, (positions(size) - _within(shifts[which], size or 1)) % size, at)
    return a if pairs else a.copy()


def _is_sequence(value: Any) -> bool:
    return type(value) in (list, tuple, range) or bool(getattr(value, "shape", ()))


def _within(shift: Any, size: int) -> Any:
    """Returns a shift of any type as an integer from 0 to size - 1, so that no arithmetic on it overflows."""
    if isinstance(shift, TracedArray):
        wide: Any = shift if shift.dtype == UINT64 else shift.astype(INT64)
        return (wide % size).astype(INT64)
    return on_host(active_graph(), lambda by: int(by) % size, shift[()] if type(shift) is np.ndarray else shift)


def _pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    array = as_array(array)
    widths = np.broadcast_to(_fixed_counts("pad", pad_width), (array.ndim, 2)).tolist()
    if mode in ("edge", "reflect", "symmetric", "wrap"):
        for axis, width in enumerate(widths):
            array = _picked(array, axis, np.pad(np.arange(array.shape[axis]), width, mode))
        return array
    if mode != "constant":
        raise TraceError(f"pad cannot be traced with mode {mode!r}; use constant, edge, reflect, symmetric or wrap")
    padded = _unfilled(tuple([size + sum(width) for size, width in zip(array.shape, widths)]), array.dtype)
    inside = [slice(before, before + size) for (before, _), size in zip(widths, array.shape)]
    if holds_traced(constant_values) or not np.ndim(constant_values):
        if np.ndim(value := from_nested(constant_values)):
            raise TraceError("pad cannot be traced with several traced values; pad one side at a time")
        padded[...] = value
    else:
        for axis, (before, after) in enumerate(np.broadcast_to(constant_values, (array.ndim, 2))):
            padded[along(axis, slice(0, inside[axis].start))] = before
            padded[along(axis, slice(inside[axis].stop, None))] = after
    padded[tuple(inside)] = array
    return padded


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "concatenate": _concatenate,
    "append": lambda arr, values, axis=None: _concatenate(map(from_nested, (arr, values)), axis),
    "stack": _stack,
    "hstack": _hstack,
    "vstack": _vstack,
    "column_stack": _column_stack,
    "atleast_1d": partial(_at_least, 1),
    "atleast_2d": partial(_at_least, 2),
    "split": partial(_split, np.split),
    "array_split": partial(_split, np.array_split),
    "hsplit": lambda ary, indices_or_sections: _split(np.split, ary, indices_or_sections, min(ary.ndim - 1, 1)),
    "vsplit": lambda ary, indices_or_sections: _split(np.split, ary, indices_or_sections, 0),
    "unstack": lambda x, axis=0: tuple(np.moveaxis(x, axis, 0)),
    "repeat": _repeat,
    "tile": _tile,
    "flip": _flip,
    "flipud": lambda m: _flip(m, 0),
    "fliplr": lambda m: _flip(m, 1),
    "roll": _roll,
    "pad": _pad,
}
