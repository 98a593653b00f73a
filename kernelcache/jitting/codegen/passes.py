"""Works out what each pass of a kernel over a row computes, and what a later pass needs of an earlier one."""

from collections.abc import Container, Iterable
from functools import lru_cache
from typing import NamedTuple

from kernelcache.jitting.planning.kernel import Kernel
from kernelcache.jitting.tracing.dtypes import TYPES
from kernelcache.jitting.tracing.ops import REDUCTIONS, SCANS, SCATTERS

# An array, and the value that it receives.
Store = tuple[int, int]


class RowPass(NamedTuple):
    """One pass over a row: the reductions that it gathers, and the elements that it stores."""

    reductions: list[int]
    stores: list[Store]


class Schedule(NamedTuple):
    """The order of a kernel's work on one row."""

    passes: list[RowPass]
    # For each value: how many passes must come before it, and whether it changes along the row.
    levels: list[int]
    varies: list[bool]
    # What is stored once for each row, after the passes.
    row_stores: list[Store]


@lru_cache(16)
def schedule_of(kernel: Kernel) -> Schedule:
    """Gives each level of reductions a pass. Elements are stored in the last, as an array may be read and written."""
    levels = kernel.passes()
    passes = [RowPass([], []) for _ in range(max(levels))]
    varies: list[bool] = []
    for at, value in enumerate(kernel.values):
        if value.op in REDUCTIONS:
            passes[levels[at] - 1].reductions.append(at)
            varies.append(False)
        elif value.op == "position":
            varies.append(max(value.operands, default=-1) >= kernel.row_rank)
        elif value.op in SCANS or value.op in SCATTERS:
            varies.append(True)
        else:
            reads_row = value.op in ("load", "gather") and kernel.spans_row(value.operands[0])
            varies.append(reads_row or any(map(varies.__getitem__, value.inputs)))
    element_stores = [store for store in kernel.stores if kernel.spans_row(store[0])]
    if any(levels[value] == len(passes) for _, value in element_stores):
        passes.append(RowPass([], []))
    if element_stores:
        passes[-1].stores.extend(element_stores)
    return Schedule(passes, levels, varies, [store for store in kernel.stores if not kernel.spans_row(store[0])])


def needed(kernel: Kernel, wanted: Iterable[int], known: Container[int], kept: Container[int] = ()) -> list[int]:
    """Returns the wanted values and those that they are computed from, in order.

    `known` values are in scope, and are left out. `kept` ones, like reductions, are fetched and not computed.
    """
    found, pending = set[int](), list(wanted)
    while pending:
        if (at := pending.pop()) not in found and at not in known:
            found.add(at)
            if kernel.values[at].op not in REDUCTIONS and at not in kept:
                pending += kernel.values[at].inputs
    return sorted(found)


@lru_cache(16)
def carried_values(kernel: Kernel) -> dict[int, range]:
    """Finds what must be kept from pass to pass if nothing is to be loaded or computed twice.

    For each such value, it gives the passes after which it is still needed, counting from 0.
    """
    schedule = schedule_of(kernel)
    same_along_row = {at for at, varies in enumerate(schedule.varies) if not varies}
    computed_in: dict[int, int] = {}
    carried: dict[int, range] = {}
    for number, (reductions, stores) in enumerate(schedule.passes):
        wanted = [*[kernel.values[at].operands[0] for at in reductions], *[value for _, value in stores]]
        for at in needed(kernel, wanted, same_along_row, computed_in):
            if computed_in.setdefault(at, number) < number:
                carried[at] = range(computed_in[at], number)
    return carried


def carried_words(kernel: Kernel) -> int:
    """Returns the most 32-bit registers that the carried values take at one time, for each element."""
    words = [0] * len(schedule_of(kernel).passes)
    for at, passes in carried_values(kernel).items():
        for number in passes:
            words[number] += 2 if TYPES[kernel.values[at].dtype].itemsize == 8 else 1
    return max(words, default=0)
