"""How a call's arrays lie in memory: their strides, and which of them overlap."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from kernelcache.errors import ArgumentError
from kernelcache.jitting.planning.plan import Plan
from kernelcache.jitting.tracing.libraries import library_of_array
from kernelcache.jitting.tracing.nodes import Graph, Shape

# In bytes, or None for a C-contiguous array.
Strides = tuple[Shape | None, ...]


class Layout:
    """The plan and the arrays' extents, which are shared by every call whose arrays have the same strides."""

    def __init__(
        self, graph: Graph, arrays: list[Any], byte_strides: Strides, plan: Callable[[Graph, list[Shape | None]], Plan]
    ) -> None:
        self.strides = in_elements(arrays, byte_strides, graph.input_names)
        self.plan = plan(graph, self.strides)
        self.written = frozenset(self.plan.written)
        self.itemsizes = [node.dtype.itemsize for node in graph.inputs]
        self.extents = [
            extent(node.shape, steps, node.dtype.itemsize) for node, steps in zip(graph.inputs, self.strides)
        ]
        for index in self.plan.written:
            if self.strides[index] and overlaps_itself(graph.inputs[index].shape, self.strides[index]):
                raise ArgumentError(
                    f"`{graph.input_names[index]}` is changed in place, but some of its elements share memory"
                )


def strides_of(arrays: Sequence[Any]) -> Strides:
    """Returns each array's strides in bytes, or None for a Spec or a C-contiguous array."""
    return tuple([library_of_array(array).strides(array) for array in arrays])


def in_elements(arrays: Sequence[Any], strides: Strides, names: Sequence[str]) -> list[Shape | None]:
    """Converts strides from bytes to elements. Raises ArgumentError if one is not a whole number of elements."""
    counted: list[Shape | None] = []
    for array, steps, name in zip(arrays, strides, names):
        if steps and any(step % array.itemsize for step, size in zip(steps, array.shape) if size > 1):
            raise misaligned(name)
        counted.append(steps and tuple(step // array.itemsize for step in steps))
    return counted


def misaligned(name: str) -> ArgumentError:
    """Makes the error for an argument that is not aligned to the size of its elements."""
    return ArgumentError(f"`{name}` is not aligned to the size of its elements; pass a copy of it")


def extent(shape: Shape, strides: Shape | None, itemsize: int) -> tuple[int, int]:
    """Returns the start and end of the bytes that an array spans, from its address. `strides` counts elements."""
    if 0 in shape:
        return 0, 0
    if not strides:
        return 0, math.prod(shape) * itemsize
    reaches = [(size - 1) * step * itemsize for size, step in zip(shape, strides)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + itemsize


def overlaps_itself(shape: Shape, strides: Shape | None) -> bool:
    """Whether two elements may lie at one address, as in a broadcast or a sliding window."""
    span = 1
    for step, size in sorted((abs(step), size) for step, size in zip(strides or (), shape) if size > 1):
        if step < span:
            return 0 not in shape
        span += step * (size - 1)
    return False


def overlapping(addresses: list[int], extents: list[tuple[int, int]], written: frozenset[int]) -> tuple[int, ...]:
    """Returns the positions of the arrays in each run of overlapping spans that includes a written array."""
    spans = sorted(
        [(at + low, at + high, index) for index, (at, (low, high)) in enumerate(zip(addresses, extents)) if high]
    )
    runs: list[list[int]] = []
    reach = previous = 0
    joined = False
    for start, end, index in spans:
        if start < reach:
            if not joined:
                runs.append([previous])
            runs[-1].append(index)
        joined, previous, reach = start < reach, index, max(reach, end)
    return tuple(sorted(index for run in runs if not written.isdisjoint(run) for index in run)) if runs else ()


def overlap_ranges(extents: list[tuple[int, int]], written: frozenset[int]) -> list[tuple[int, int, int, int]]:
    """Returns each pair of arrays that `overlapping` could report, and the distances between which they overlap.

    A distance is the first one's address less the second's.
    """
    return [
        (one, other, other_low - high, other_high - low)
        for one, (low, high) in enumerate(extents)
        for other, (other_low, other_high) in enumerate(extents[:one])
        if high and other_high and (one in written or other in written)
    ]
