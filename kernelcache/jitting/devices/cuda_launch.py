"""A CUDA launch's grid and arguments. None of this needs a GPU."""

import math
from typing import NamedTuple

import numpy as np

from kernelcache.jitting.codegen.cuda_dialect import HELD, THREADS, held_elements, pack_width, partial_results
from kernelcache.jitting.codegen.dialect import DENSE
from kernelcache.jitting.codegen.passes import schedule_of
from kernelcache.jitting.planning.geometry import Geometry
from kernelcache.jitting.planning.kernel import Kernel

# Kernels loop over what a grid does not cover. This is the most that CUDA allows in y.
MAX_BLOCKS = 65_535
# A kernel that holds its rows does not loop over them. This is the most that CUDA allows in x.
_MAX_ROW_BLOCKS = 2**31 - 1
# Enough loads for a thread to pay for finding its row.
_LOADS_PER_LANE = 4
# As many blocks as the largest GPUs hold at once.
_FULL_GRID = 1024
# A row is split if each thread would have this many loads, which pays for more launches, and then down to this many.
LOADS_WORTH_SPLITTING = 32
_LOADS_PER_SPLIT_LANE = 2
# A warp of neighbouring columns reads whole memory transactions.
_WARP_BITS = 5
_THREAD_BITS = THREADS.bit_length() - 1


class Stage(NamedTuple):
    """The grid and the integer arguments of one launch."""

    grid: tuple[int, int]
    # The parameters after the numbers, but for `partials`. CuPy passes a NumPy scalar with the size of its dtype.
    integers: tuple[np.int64, ...]


class Configuration(NamedTuple):
    """How to run a kernel on one geometry: in one launch, or in several for a split reduction."""

    # What the variant appends to the kernel's symbol.
    suffix: str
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

    suffix = DENSE if dense else ""
    if not results:
        parts = 1 if kernel.reduced else _blocks(loads, _LOADS_PER_LANE << lane_bits)
        return Configuration(suffix, [stage(row_blocks, parts, lane_bits)], None, alignments)
    width_bits = min(lane_bits, _bits_for(loads))
    at_once = stage(row_blocks, 1, lane_bits, width_bits, 1, 0, 0)
    if 0 < outer * geometry.width <= held_elements(kernel, dense=dense) << lane_bits and row_blocks <= _MAX_ROW_BLOCKS:
        return Configuration(HELD + suffix, [at_once._replace(grid=(row_blocks, 1))], 0, alignments)
    across, down = _blocks(loads, 1 << width_bits), _blocks(outer, 1 << (lane_bits - width_bits))
    wanted = min(_FULL_GRID // row_blocks, across * down // _LOADS_PER_SPLIT_LANE)
    layers = max(min(wanted, down), 1)
    spread = min(wanted // layers, across)
    if (parts := layers * spread) < 2 or across * down < LOADS_WORTH_SPLITTING:
        return Configuration(suffix, [at_once], 0, alignments)
    # Every stage has the same lanes, so that all join the parts in one order and agree on the result.
    schedule, split = schedule_of(kernel), (lane_bits, width_bits, spread, parts)
    stages = [stage(row_blocks, parts, *split, number + 1) for number in range(len(schedule.passes))]
    if schedule.row_stores:
        # On their own, since the other parts may still have to read what these overwrite.
        stages.append(stage(row_blocks, 1, *split, len(stages) + 1))
    return Configuration(suffix, stages, parts * geometry.rows * results, alignments)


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
