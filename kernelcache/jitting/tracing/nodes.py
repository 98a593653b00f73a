"""Graph: the array operations of one call, in the order in which the function made them.

A node stands for a NumPy array, not for a value: views share their source's memory, and `assign` changes
it. A node's op is a name from the op table or from REDUCTIONS, or one of these:

    input, constant, number    attr: its position among the graph's inputs, constants or numbers
    cast                       a copy, broadcast to the node's shape; attr: "C" if NumPy's is surely in C order
    transpose, index           views; attr: the axes, or one int, slice or None for each axis
    reshape, broadcast         views, though a reshape copies where it must; its attr: whether it is a ravel
    matmul                     both operands have the same dtype and the same batch axes
    assign                     copies its second input into its first
"""

import threading
from typing import Any, NamedTuple

from kernelcache.errors import TraceError
from kernelcache.jitting.tracing.dtypes import DType, HostArray
from kernelcache.jitting.tracing.host import HostProgram

Shape = tuple[int, ...]
_ESCAPED = (
    "a traced value was used outside the call, or the thread, that made it; "
    "return it from the jitted function instead of keeping it"
)


class Reduction(NamedTuple):
    """The attr of a reduction, whose node keeps the reduced axes with size 1."""

    axes: tuple[int, ...]
    # Written with axis=None, so there are no rows whatever the rank.
    whole: bool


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
        # The user's line for each reshape, the one op that can still be refused after tracing.
        self.lines: dict[int, str] = {}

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
