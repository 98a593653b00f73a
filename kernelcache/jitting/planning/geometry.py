"""The loop sizes, strides and offsets of one launch."""

import math
from typing import NamedTuple

from kernelcache.jitting.planning.plan import Launch


class Geometry(NamedTuple):
    """The sizes, strides and offsets with which a kernel is launched."""

    sizes: tuple[int, ...]
    # For each array: its stride along each of its loops, and in bytes, its start in its buffer and its elements' size.
    strides: list[dict[int, int]]
    offsets: list[int]
    itemsizes: list[int]
    dense: bool
    rows: int
    # The length of the last loop, which the lanes share out.
    width: int
    is_empty: bool
    # The size and the stride of each axis that a gather or a scatter indexes.
    indexed_axes: list[int]

    @property
    def flat_strides(self) -> list[int]:
        """Every array's strides and then the indexed axes, in the order of the kernel's parameters."""
        return [stride for strides in self.strides for stride in strides.values()] + self.indexed_axes


def geometry_of(launch: Launch) -> Geometry:
    """Computes a launch's geometry.

    It folds a loop into the next where memory allows, so that a short last axis costs nothing.
    """
    kernel, sizes = launch.kernel, list(launch.sizes)
    strides = [dict(zip(array.loops, place.strides)) for array, place in zip(kernel.arrays, launch.arrays)]
    counted = kernel.counted_loops
    for outer in range(kernel.rank - 1):
        inner = outer + 1
        if outer in counted or inner in counted:
            continue
        if inner != kernel.rank - kernel.reduced and all(
            steps[outer] == steps[inner] * sizes[inner]
            if outer in steps and inner in steps
            else outer not in steps and inner not in steps
            for steps in strides
        ):
            sizes[outer], sizes[inner] = 1, sizes[outer] * sizes[inner]
    rows = math.prod(sizes[: kernel.row_rank])
    itemsizes = [place.buffer.dtype.itemsize for place in launch.arrays]
    return Geometry(
        tuple(sizes),
        strides,
        [place.offset * itemsize for place, itemsize in zip(launch.arrays, itemsizes)],
        itemsizes,
        all(steps.get(kernel.fast_loop, 1) == 1 for steps in strides),
        rows,
        sizes[-1],
        # A reduction over nothing still has a result to store.
        rows == 0 or (sizes[-1] == 0 and not kernel.reduced),
        [number for place in launch.arrays for number in place.indexed_axes],
    )
