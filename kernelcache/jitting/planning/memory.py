"""Buffers, and the ways of looking at them. Strides and offsets count elements."""

import math
from functools import cache, lru_cache
from typing import Any, NamedTuple

from kernelcache.jitting.tracing.dtypes import DType
from kernelcache.jitting.tracing.nodes import Indexed, Shape
from kernelcache.jitting.tracing.views import EVERYTHING, Index


class Buffer:
    """The memory of an argument, a constant or a result. Results are C-contiguous."""

    __slots__ = ("dtype", "escapes", "index", "name", "shape", "storage")

    def __init__(self, index: int, shape: Shape, dtype: DType) -> None:
        self.index = index
        self.shape = shape
        self.dtype = dtype
        self.name = ""
        # Buffers that may overlap have the same storage.
        self.storage = index
        # The caller can see it, so a write to it must reach memory.
        self.escapes = False


class Frame:
    """A strided window on a buffer, less its axes of size 1.

    Frames are compared by identity. Two that happen to be equal at one batch size may differ at the next,
    and the choice of kernels must not depend on that.
    """

    __slots__ = ("buffer", "indexed_axes", "is_cut", "offset", "strides")

    def __init__(self, buffer: Buffer, offset: int, strides: Shape, is_cut: bool, indexed_axes: Shape = ()) -> None:
        self.buffer = buffer
        self.offset = offset
        self.strides = strides
        # An inner axis was sliced, so it is contiguous only when the slice happens to take it all.
        self.is_cut = is_cut
        # For a gather or a scatter: the size and then the stride of each axis that indices pick from.
        self.indexed_axes = indexed_axes


class Step(NamedTuple):
    """A view op that makes the same view of a real array, after the steps before it."""

    before: "Step | None"
    op: str
    argument: Any


class View(NamedTuple):
    """An array as the function sees it: a shape laid over a frame, and the view ops that lead to it."""

    frame: Frame
    shape: Shape
    # For each axis, the frame's axis that it runs along; None if it has size 1 or is broadcast.
    axes: tuple[int | None, ...]
    steps: Step | None

    @property
    def buffer(self) -> Buffer:
        """The buffer that it is a view of."""
        return self.frame.buffer

    @property
    def strides(self) -> Shape:
        """The stride of each axis, which is 0 if the axis has size 1 or is broadcast."""
        return tuple(0 if axis is None else self.frame.strides[axis] for axis in self.axes)

    def is_contiguous(self) -> bool:
        """Whether its elements lie in C order with no gaps."""
        wanted = contiguous_strides(self.shape)
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, wanted))

    def transposed(self, order: tuple[int, ...]) -> "View":
        """Returns the view with its axes in this order."""
        shape, axes = tuple(self.shape[axis] for axis in order), tuple(self.axes[axis] for axis in order)
        return View(self.frame, shape, axes, Step(self.steps, "transpose", order))

    def broadcast(self, shape: Shape) -> "View":
        """Returns the view broadcast to `shape`."""
        axes = (None,) * (len(shape) - len(self.shape)) + self.axes
        return View(self.frame, shape, axes, Step(self.steps, "broadcast", shape))

    def indexed(self, items: Index, shape: Shape) -> "View":
        """Returns the view `self[items]`, whose shape the caller gives."""
        step = Step(self.steps, "index", (*items, Ellipsis))
        sources = list(zip([item for item in items if item is not None], self.shape, self.strides))
        if 0 not in shape and all(item == EVERYTHING or size == 1 for item, size, _ in sources):
            return self._with_other_ones(shape, step)
        offset, is_cut, kept = self.frame.offset, self.frame.is_cut, []
        outermost = max(map(abs, self.strides), default=0)
        for item, size, stride in sources:
            if isinstance(item, int):
                offset += item * stride
            else:
                positions = range(size)[item]
                offset += positions.start * stride if positions else 0
                is_cut |= item != EVERYTHING and size != 1 and abs(stride) != outermost
                if len(positions) != 1:
                    kept.append(positions.step * stride)
        return _view_of_frame(Frame(self.buffer, offset, tuple(kept), is_cut), shape, step)

    def as_table(self, count: int, indexed: Indexed) -> "View":
        """Returns the view through which a gather or a scatter picks from the first `count` axes.

        Its frame is new, so no task that writes this buffer is ever fused with another that touches it.
        """
        pairs = list(zip(self.shape, self.strides))
        strides = tuple([stride for size, stride in pairs[count:] if size != 1])
        indexed_axes = tuple([number for pair in pairs[:count] for number in pair])
        split = count + indexed.start
        shape = (*self.shape[count:split], *[1] * indexed.rank, *self.shape[split:])
        return _view_of_frame(Frame(self.buffer, self.frame.offset, strides, True, indexed_axes), shape, None)

    def reshaped(self, shape: Shape) -> tuple["View | None", bool]:
        """Returns the reshaped view, or None if that takes a copy, and whether the reshape merges any axes."""
        step = Step(self.steps, "reshape", shape)
        old = [(size, stride) for size, stride in zip(self.shape, self.strides) if size != 1]
        new = list(not_ones(shape))
        if [size for size, _ in old] == new:
            return self._with_other_ones(shape, step), False
        strides, merges = [0] * len(new), False
        while old and 0 not in shape:
            # Take the last axes of each shape until both runs hold the same number of elements.
            held, unit = old.pop()
            taken = 1
            while taken != held:
                if taken < held:
                    strides[len(new) - 1] = unit * taken
                    taken *= new.pop()
                else:
                    size, stride = old.pop()
                    if stride != unit * held:
                        return None, True
                    held, merges = held * size, True
        frame = Frame(self.buffer, self.frame.offset, tuple(strides), self.frame.is_cut)
        return _view_of_frame(frame, shape, step), merges

    def _with_other_ones(self, shape: Shape, step: Step) -> "View":
        axes = iter([axis for axis, size in zip(self.axes, self.shape) if size != 1])
        return View(self.frame, shape, tuple(None if size == 1 else next(axes) for size in shape), step)


def whole(buffer: Buffer, strides: Shape | None = None) -> View:
    """Returns a view of the whole buffer, which is C-contiguous unless `strides` is given."""
    kept, axes = _frame_axes(buffer.shape, strides)
    return View(Frame(buffer, 0, kept, False), buffer.shape, axes, None)


# Most of a graph's arrays have one of a few shapes.
@lru_cache(64)
def _frame_axes(shape: Shape, strides: Shape | None) -> tuple[Shape, tuple[int | None, ...]]:
    strides = contiguous_strides(shape) if strides is None else strides
    return tuple([stride for stride, size in zip(strides, shape) if size != 1]), numbered(shape)


def contiguous_strides(shape: Shape) -> Shape:
    """Returns the strides of a C-contiguous array of this shape."""
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def not_ones(shape: Shape) -> Shape:
    """Returns the shape without its axes of size 1."""
    return tuple([size for size in shape if size != 1]) if 1 in shape else shape


@cache
def first_loops(rank: int) -> tuple[int, ...]:
    """Returns (0, 1, ..., rank - 1), as one tuple that all callers share."""
    return tuple(range(rank))


@lru_cache(64)
def numbered(shape: Shape) -> tuple[int | None, ...]:
    """Numbers the axes from 0, with None for each of size 1."""
    count = iter(range(len(shape)))
    return tuple([None if size == 1 else next(count) for size in shape])


def _view_of_frame(frame: Frame, shape: Shape, steps: Step | None) -> View:
    return View(frame, shape, numbered(shape), steps)
