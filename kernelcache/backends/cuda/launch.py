"""A CUDA launch's grid and arguments. None of this needs a GPU."""

from typing import Any, NamedTuple

import numpy as np

from kernelcache.backends.cuda.dialect import THREADS
from kernelcache.backends.geometry import Geometry
from kernelcache.graph.kernel import Kernel

# Kernels loop over what a grid does not cover. This is the most that CUDA allows in y.
MAX_BLOCKS = 65_535
# Enough work for a thread to pay for finding its row.
_ELEMENTS_PER_LANE = 4
# A warp of neighbouring columns reads whole memory transactions.
_WARP_BITS = 5
_THREAD_BITS = THREADS.bit_length() - 1


class Configuration(NamedTuple):
    grid: tuple[int, int]
    block: tuple[int]
    integers: tuple[np.int64, ...]
    # The positions of the float16 numbers, which the kernel takes as floats.
    halves: tuple[int, ...]

    def arguments(self, addresses: list[int], numbers: list[Any]) -> tuple[Any, ...]:
        """CuPy passes each NumPy scalar with the size of its dtype."""
        for position in self.halves:
            numbers[position] = np.float32(numbers[position])
        return (*map(np.uint64, addresses), *numbers, *self.integers)


def configure(kernel: Kernel, geometry: Geometry) -> Configuration:
    lane_bits = min(_bits_for(_blocks(geometry.width, _ELEMENTS_PER_LANE)), _THREAD_BITS)
    if kernel.in_order:
        lane_bits = 0
    elif kernel.by_columns:
        lane_bits = min(lane_bits, _THREAD_BITS - min(_bits_for(geometry.rows), _WARP_BITS))
    row_blocks = _blocks(geometry.rows, THREADS >> lane_bits)
    spread = 1 if kernel.reduced else _blocks(geometry.width, _ELEMENTS_PER_LANE << lane_bits)
    return Configuration(
        (min(row_blocks, MAX_BLOCKS), min(spread, MAX_BLOCKS)),
        (THREADS,),
        tuple(map(np.int64, (*geometry.sizes, *geometry.strides, geometry.rows, lane_bits))),
        tuple(position for position, dtype in enumerate(kernel.numbers) if dtype == "float16"),
    )


def runs_on(built_for: str, device: str) -> bool:
    """A cubin runs on later minor versions of its architecture, unless its target ends in `a`."""
    if not built_for.startswith("sm_"):
        return False
    wanted, present = int(built_for[3:].rstrip("af")), int(device[3:])
    return wanted == present or (not built_for.endswith("a") and wanted // 10 == present // 10 and wanted < present)


def _blocks(count: int, size: int) -> int:
    return max(-(-count // size), 1)


def _bits_for(count: int) -> int:
    return max(count - 1, 0).bit_length()
