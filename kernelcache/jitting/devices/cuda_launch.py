"""A CUDA launch's grid and arguments. None of this needs a GPU."""

import math
from typing import NamedTuple

import numpy as np

from kernelcache.jitting.codegen.cuda_dialect import THREADS, pack_width, partial_results
from kernelcache.jitting.planning.geometry import Geometry
from kernelcache.jitting.planning.kernel import Kernel

# Kernels loop over what a grid does not cover. This is the most that CUDA allows in y.
MAX_BLOCKS = 65_535
# Enough loads for a thread to pay for finding its row.
_LOADS_PER_LANE = 4
# As many blocks as the largest GPUs hold at once.
_FULL_GRID = 1024
# A reduction is split while each thread keeps this many loads, and only into enough parts to pay for a second launch.
LOADS_PER_SPLIT_LANE = 16
_FEWEST_PARTS = 4
# A warp of neighbouring columns reads whole memory transactions.
_WARP_BITS = 5
_THREAD_BITS = THREADS.bit_length() - 1


class Stage(NamedTuple):
    """The grid and the integer arguments of one launch."""

    grid: tuple[int, int]
    # The parameters after the numbers, but for `partials`. CuPy passes a NumPy scalar with the size of its dtype.
    integers: tuple[np.int64, ...]


class Configuration(NamedTuple):
    """How to run a kernel on one geometry: in one launch, or in two for a split reduction."""

    stages: list[Stage]
    # The 8-byte words that `partials` must hold, or None if the kernel has no such parameter.
    scratch: int | None
    # What each array's address must be a multiple of.
    alignments: list[int]


def configure(kernel: Kernel, geometry: Geometry, *, dense: bool) -> Configuration:
    """Chooses a variant's grid and lanes. It splits a reduction whose rows are too few to fill the GPU."""
    pack, last = pack_width(kernel) if dense else 1, kernel.rank - 1
    alignments = [size * (pack if last in steps else 1) for size, steps in zip(geometry.itemsizes, geometry.strides)]
    loads = geometry.width // pack
    results = partial_results(kernel)
    outer = math.prod(geometry.sizes[kernel.row_rank : last]) if results else 1
    lane_bits, row_blocks = _lanes(kernel, geometry.rows, outer * loads)
    common = (*geometry.sizes, *geometry.flat_strides, geometry.rows)

    def stage(blocks: int, parts: int, *integers: int) -> Stage:
        return Stage((min(blocks, MAX_BLOCKS), min(parts, MAX_BLOCKS)), tuple(map(np.int64, (*common, *integers))))

    if not results:
        parts = 1 if kernel.reduced else _blocks(loads, _LOADS_PER_LANE << lane_bits)
        return Configuration([stage(row_blocks, parts, lane_bits)], None, alignments)
    width_bits = min(lane_bits, _bits_for(loads))
    across, down = _blocks(loads, 1 << width_bits), _blocks(outer, 1 << (lane_bits - width_bits))
    wanted = min(_FULL_GRID // row_blocks, across * down // LOADS_PER_SPLIT_LANE, MAX_BLOCKS)
    layers = max(min(wanted, down), 1)
    spread = min(wanted // layers, across)
    if (parts := layers * spread) < _FEWEST_PARTS:
        return Configuration([stage(row_blocks, 1, lane_bits, width_bits, 1, 0)], 0, alignments)
    joining_bits, joining_blocks = _lanes(kernel, geometry.rows, parts)
    stages = [
        stage(row_blocks, parts, lane_bits, width_bits, spread, 0),
        stage(joining_blocks, 1, joining_bits, 0, 1, parts),
    ]
    return Configuration(stages, parts * geometry.rows * results, alignments)


def can_be_dense(kernel: Kernel, geometry: Geometry) -> bool:
    """Whether the geometry allows the dense variant.

    The fast loop must have stride 1, and every row must be whole packs and start at one if its array does.
    """
    pack, last = pack_width(kernel), kernel.rank - 1
    strides = [(loop, stride) for steps in geometry.strides if last in steps for loop, stride in steps.items()]
    between_rows = [stride for loop, stride in strides if loop != last and geometry.sizes[loop] > 1]
    return geometry.dense and all(count % pack == 0 for count in (geometry.width, *between_rows))


def _lanes(kernel: Kernel, rows: int, loads: int) -> tuple[int, int]:
    """Returns log2 of the number of lanes for rows of that many loads, and how many blocks the rows then take."""
    bits = min(_bits_for(_blocks(loads, _LOADS_PER_LANE)), _THREAD_BITS)
    if kernel.in_order:
        bits = 0
    elif kernel.by_columns:
        bits = min(bits, _THREAD_BITS - min(_bits_for(rows), _WARP_BITS))
    return bits, _blocks(rows, THREADS >> bits)


def _blocks(count: int, size: int) -> int:
    return max(-(-count // size), 1)


def _bits_for(count: int) -> int:
    return max(count - 1, 0).bit_length()
