"""The launches that check an array of indices on a GPU. None of this needs a GPU."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from kernelcache.jitting.codegen.cuda_check import AXES
from kernelcache.jitting.codegen.cuda_dialect import THREADS
from kernelcache.jitting.planning.memory import View

# As many blocks as the largest GPUs hold at once.
_BLOCKS = 1024


class Sweep(NamedTuple):
    """One launch of the check."""

    grid: tuple[int, int]
    # In bytes, from the address of the buffer.
    offset: int
    # The parameters between the two pointers.
    integers: tuple[np.int64, ...]


def sweeps(indices: View, size: int) -> Iterator[Sweep]:
    """Yields the launches that together compare each index with an axis of this size. Nearly always there is one."""
    dtype = indices.buffer.dtype
    axes = [(1, 0)] * AXES + sorted(_merged_axes(indices))
    outer, (counts, steps) = axes[:-AXES], zip(*axes[-AXES:])
    width = -dtype.itemsize if dtype.kind == "i" else dtype.itemsize
    integers = tuple(map(np.int64, (width, *counts, *[step * dtype.itemsize for step in steps], size)))
    blocks = min(-(-math.prod(counts) // THREADS), _BLOCKS)
    for starts in product(*[[at * step for at in range(count)] for count, step in outer]):
        yield Sweep((blocks, 1), (indices.frame.offset + sum(starts)) * dtype.itemsize, integers)


def _merged_axes(view: View) -> list[tuple[int, int]]:
    """Returns the size and stride of each axis that moves in memory. Axes that continue each other count as one."""
    merged: list[tuple[int, int]] = []
    for count, step in sorted(zip(view.shape, view.strides), key=lambda axis: abs(axis[1])):
        if merged and step == math.prod(merged[-1]):
            merged[-1] = merged[-1][0] * count, merged[-1][1]
        elif step:
            merged.append((count, step))
    return merged
