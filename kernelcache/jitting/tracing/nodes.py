"""Graph: the array operations of one call, in the order in which the function made them.

A node stands for a NumPy array, not for a value: views share their source's memory, and `assign` changes
it. A node's op is a name from the op table, REDUCTIONS or SCANS, or one of these:

    input, constant            attr: its position among the graph's inputs or constants
    number                     attr: its slot in the host program
    cast                       a copy, broadcast to the node's shape; attr: "C" if NumPy's is surely in C order
    unordered                  its input, a new array of which nothing says how NumPy would lay it out
    transpose, index           views; attr: the axes, or one int, slice or None for each axis
    reshape, broadcast         views, though a reshape copies where it must; its attr: whether it is a ravel
    matmul                     both operands have the same dtype and the same batch axes
    assign                     copies its second input into its first
    empty                      new memory, which later nodes fill
    position                   0, 1, 2 and so on along its one axis
    gather                     reads its first input at the indices that the others hold; attr: an Indexed
    one of SCATTERS            writes its second input into its first, at the others' indices; attr: an Indexed
    check                      raises IndexError if its input holds an index outside an axis; attr: (axis, size)
"""

import bisect
import os
import sys
import threading
from types import CodeType
from typing import Any, NamedTuple

from kernelcache.errors import TraceError
from kernelcache.jitting.tracing.dtypes import DType, HostArray
from kernelcache.jitting.tracing.host import HostProgram
from kernelcache.support import log

Shape = tuple[int, ...]
# A Python loop is unrolled, and planning takes time and memory in proportion to the nodes.
LONG_LOOP, MAX_NODES = 2_000, 1_000_000
_UNROLLED = "write the loop with whole arrays, or jit its body and loop outside"
_NOT_THE_USERS = ("kernelcache.jitting.", "numpy.", "cupy.", "cupyx.", "scipy.")
_ESCAPED = (
    "a traced value was used outside the call, or the thread, that made it; "
    "return it from the jitted function instead of keeping it"
)


class Reduction(NamedTuple):
    """The attr of a reduction, whose node keeps the reduced axes with size 1."""

    axes: tuple[int, ...]
    # Written with axis=None, so there are no rows whatever the rank.
    whole: bool


class Indexed(NamedTuple):
    """The attr of a gather or a scatter, whose first input has its indexed axes first.

    The node's shape is that input's other axes, with the axes of the indices put in among them.
    """

    # Where the axes of the indices begin, and how many they are.
    start: int
    rank: int


class Node:
    """One operation in a graph, with the shape and dtype of the array that it gives."""

    __slots__ = ("attr", "dtype", "index", "inputs", "op", "shape")

    def __init__(self, index: int, op: str, inputs: tuple["Node", ...], shape: Shape, dtype: DType, attr: Any) -> None:
        self.index = index
        self.op = op
        self.inputs = inputs
        self.shape = shape
        self.dtype = dtype
        self.attr = attr


class Graph:
    """The record of one traced call: its nodes, inputs, constants, outputs and host program."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.inputs: list[Node] = []
        self.input_names: list[str] = []
        self.constants: list[HostArray] = []
        self.outputs: list[Node] = []
        self.host = HostProgram()
        # The user's line for each op that can still be refused after tracing: a reshape, or a gather that stands for
        # a view.
        self.lines: dict[int, str] = {}
        # The values of each `arange` that has not been written to.
        self.ranges: dict[Node, range] = {}
        # For each of the user's operations: the index of its first node, its code and its line number.
        self._places: list[tuple[int, CodeType, int]] = []
        # Of the module that made the last one, which most likely makes the next.
        self._users_globals: object = None
        # How often each of the user's instructions has made nodes.
        self._visits: dict[tuple[int, int], int] = {}
        self._has_long_loop = False
        # Whether one of NumPy's functions is being traced. What that calls in turn is no operation of the user's.
        self.in_function = False
        # Whether the function may have told a traced number from a real one, and gone on.
        self.has_seen_stand_in = False

    def note_place(self, depth: int) -> None:
        """Notes the user's line for the nodes that follow. The search skips `depth` frames, the caller's first.

        It warns of a long loop, and raises TraceError once the graph is too large.
        """
        if self.in_function:
            return
        frame = sys._getframe(depth + 1)
        while frame.f_globals is not self._users_globals:
            if frame.f_back and frame.f_globals.get("__name__", "").startswith(_NOT_THE_USERS):
                frame = frame.f_back
            else:
                self._users_globals = frame.f_globals
        self._places.append((len(self.nodes), frame.f_code, frame.f_lineno))
        instruction = id(frame.f_code), frame.f_lasti
        visits = self._visits[instruction] = self._visits.get(instruction, 0) + 1
        if visits == LONG_LOOP and not self._has_long_loop:
            self._has_long_loop, line = True, f"{frame.f_code.co_filename}:{frame.f_lineno}"
            log.warn_once(
                ("long loop", line),
                f"{line} has run {LONG_LOOP:,} times in one trace. kc.jit unrolls Python loops, which is slow to plan "
                f"and stops at {MAX_NODES:,} operations; {_UNROLLED}",
            )
        if len(self.nodes) > MAX_NODES:
            raise TraceError(f"the function makes over {MAX_NODES:,} operations, as loops are unrolled; {_UNROLLED}")

    def line_of(self, index: int) -> str:
        """Returns the place of the user's operation that made this node, as "train.py:42", or "" if there is none."""
        after = bisect.bisect_right(self._places, index, key=lambda place: place[0])
        if not after:
            return ""
        _, code, number = self._places[after - 1]
        return f"{os.path.basename(code.co_filename)}:{number}"

    def add(self, op: str, inputs: tuple[Node, ...], shape: Shape, dtype: DType, attr: Any = None) -> Node:
        """Appends a node and returns it."""
        node = Node(len(self.nodes), op, inputs, shape, dtype, attr)
        self.nodes.append(node)
        return node

    def check_active(self) -> None:
        """Raises TraceError unless this thread is tracing this graph."""
        if tracing.graph is not self:
            raise TraceError(_ESCAPED)


class _Tracing(threading.local):
    """The graph that each thread is tracing, if any."""

    graph: Graph | None = None


tracing = _Tracing()


def active_graph() -> Graph:
    """Returns the graph that this thread is tracing, or raises TraceError if there is none."""
    if tracing.graph is None:
        raise TraceError(_ESCAPED)
    return tracing.graph
