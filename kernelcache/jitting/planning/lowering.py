"""Turns a graph into tasks: loops that read and write buffers, in an order that gives NumPy's result."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, cast

from kernelcache.jitting.planning.memory import Buffer, Frame, View, first_loops, not_ones, numbered, whole
from kernelcache.jitting.tracing import blame
from kernelcache.jitting.tracing.dtypes import INT64, DType
from kernelcache.jitting.tracing.nodes import Graph, Node, Shape
from kernelcache.jitting.tracing.ops import OPS, REDUCTIONS, SCANS, SCATTERS

_UNSURE_RESHAPE = (
    "this reshapes a result of transposed operands, which NumPy may or may not copy, and one of the "
    "two arrays is then changed in place while the other is still used; add .copy() after the reshape"
)
_STALE_VIEW = (
    "this is a view in NumPy but a copy when traced, and the array is then changed in place while it is still used; "
    "add .copy(), or take it again after the change"
)


class Access(NamedTuple):
    """A task's read or write of a frame."""

    frame: Frame
    # For each axis of the frame, the loop that runs along it.
    loops: tuple[int, ...]


class Argument(NamedTuple):
    """A number that the launch passes: the host program's slot that holds it, and its dtype."""

    slot: int
    dtype: DType


class Position(NamedTuple):
    """The index of one of a task's loops, as a value. None stands for an axis of size 1, where it is 0."""

    loop: int | None
    dtype: DType = INT64


Read = Access | Argument | Position
_ACCESS_ONLY = frozenset({Access})


class Task:
    """One op over one loop nest, which leaves out axes of size 1."""

    __slots__ = ("by_rows", "node", "op", "read_accesses", "reads", "reduced", "sizes", "views", "write")

    def __init__(self, op: str, sizes: Shape, reads: tuple[Read, ...], write: Access, node: int) -> None:
        self.op = op
        # The index of the node that it comes from.
        self.node = node
        self.sizes = sizes
        self.reads = reads
        self.read_accesses = cast("tuple[Access, ...]", reads)
        if not _ACCESS_ONLY.issuperset(map(type, reads)):
            self.read_accesses = tuple([read for read in reads if isinstance(read, Access)])
        self.write = write
        self.reduced: tuple[int, ...] = ()
        # It reduces the last axes, so each result can be used at once on the row that gave it.
        self.by_rows = False
        # The operands of a matmul or a check, which no kernel does. Those of a matmul are followed by their originals.
        self.views: tuple[View, ...] = ()


class Lowered(NamedTuple):
    """A graph as buffers and tasks, before fusion."""

    # The graph's inputs first, then its constants.
    buffers: list[Buffer]
    tasks: list[Task]
    outputs: list[View]
    # The inputs that the function changes.
    written: tuple[int, ...]


def lower(graph: Graph, strides: Sequence[Shape | None], overlapping: Collection[int]) -> Lowered:
    """Turns a graph into tasks, and drops those whose results nothing needs.

    `strides` has None for a contiguous input. The `overlapping` inputs may share memory with each other.
    """
    return _Lowering(graph, strides, overlapping).run()


class _Lowering:
    """The state of `lower` as it goes through a graph's nodes."""

    def __init__(self, graph: Graph, strides: Sequence[Shape | None], overlapping: Collection[int]) -> None:
        self.graph = graph
        self.buffers: list[Buffer] = []
        self.tasks: list[Task] = []
        # The index of the node that is being lowered.
        self.position = 0
        # For each frame, the access that runs along its axes in order. Most are such, and the tasks share them.
        self.plain_accesses: dict[Frame, Access] = {}
        self.inputs = [whole(self._buffer(node.shape, node.dtype), each) for node, each in zip(graph.inputs, strides)]
        self.constants = [whole(self._buffer(values.shape, values.dtype)) for values in graph.constants]
        for view, name in zip(self.inputs, graph.input_names):
            view.buffer.name, view.buffer.escapes = name, True
        for position in overlapping:
            self.buffers[position].storage = min(overlapping)
        self.written: set[int] = set()
        # The storages that are still as the call found them.
        self.untouched = {buffer.storage for buffer in self.buffers}
        # The checks of indices in those. They run first, so that a bad index leaves every argument as it was.
        self.first_checks: dict[tuple[Frame, int], Task] = {}
        writes = (node.index for node in graph.nodes if node.op == "assign" or node.op in SCATTERS)
        self.last_write = max(writes, default=-1)
        self.returned = set(graph.outputs)
        for node in reversed(graph.nodes):
            if node in self.returned and node.op in ("transpose", "index", "reshape"):
                self.returned.add(node.inputs[0])
        # NumPy lays a result out like its operands, and ours are always in C order. For the results where
        # the two may differ, nothing says whether NumPy's reshape is a view, so no use may depend on it.
        self.reordered: set[int] = set()
        # The buffers that are put together from parts, as by `concatenate`, which NumPy lays out like those.
        self.empties: set[int] = set()
        # For each storage, those that NumPy might share with it, and the node that links them.
        self.possible_aliases: dict[int, list[tuple[int, Node]]] = {}
        # The storages with a possible alias that has been written since, and that node.
        self.uncertain: dict[int, Node] = {}

    def run(self) -> Lowered:
        """Lowers each node in order, and keeps the tasks that a result or a changed input needs."""
        values: list[View | Argument] = []
        for node in self.graph.nodes:
            self.position = node.index
            values.append(self._lower(node, [values[source.index] for source in node.inputs]))
        outputs = [self._output(values[node.index]) for node in self.graph.outputs]
        tasks = [*self.first_checks.values(), *self._live_tasks()]
        return Lowered(self.buffers, tasks, outputs, tuple(sorted(self.written)))

    def _lower(self, node: Node, sources: list[View | Argument]) -> View | Argument:
        match node.op:
            case op if op in OPS:
                return self._compute(op, sources, node.shape, node.dtype)
            case "input":
                return self.inputs[int(node.attr)]
            case "constant":
                return self.constants[int(node.attr)]
            case "number":
                return Argument(node.attr, node.dtype)
            case "transpose":
                return self._view(sources[0]).transposed(node.attr)
            case "index":
                return self._view(sources[0]).indexed(node.attr, node.shape)
            case "broadcast":
                return self._view(sources[0]).broadcast(node.shape)
            case "reshape":
                return self._reshape(node, self._view(sources[0]))
            case "assign":
                return self._assign(self._view(sources[0]), sources[1])
            case "matmul":
                return self._matmul(node, [self._view(source) for source in sources])
            case "cast" if node.attr == "C":
                result = self._compute("cast", sources, node.shape, node.dtype)
                self.reordered.discard(result.buffer.index)
                return result
            case "unordered":
                result = self._view(sources[0])
                self.reordered.add(result.buffer.index)
                return result
            case "empty":
                self.empties.add(len(self.buffers))
                return whole(self._buffer(node.shape, node.dtype))
            case "position":
                return self._compute("cast", [Position(numbered(node.shape)[0])], node.shape, node.dtype)
            case "gather":
                return self._gather(node, self._view(sources[0]), sources[1:])
            case "check":
                return self._check_indices(node, self._view(sources[0]))
            case op if op in SCATTERS:
                return self._scatter(node, self._view(sources[0]), sources[1:])
            case op if op in SCANS:
                return self._scan(node, self._view(sources[0]))
            case op if op in REDUCTIONS:
                return self._reduce(node, self._view(sources[0]))
            case _:
                return self._compute("cast", sources, node.shape, node.dtype)

    def _buffer(self, shape: Shape, dtype: DType) -> Buffer:
        self.buffers.append(Buffer(len(self.buffers), shape, dtype))
        return self.buffers[-1]

    def _view(self, value: View | Argument) -> View:
        return value if isinstance(value, View) else self._compute("cast", [value], (), value.dtype)

    def _copy(self, view: View) -> View:
        copy = self._compute("cast", [view], view.shape, view.buffer.dtype)
        self.reordered.discard(copy.buffer.index)
        return copy

    def _compute(self, op: str, sources: Sequence[View | Argument | Position], shape: Shape, dtype: DType) -> View:
        result = whole(self._buffer(shape, dtype))
        self._add_task(op, shape, sources, result)
        return result

    def _add_task(self, op: str, shape: Shape, sources: Sequence[View | Argument | Position], result: View) -> Task:
        loops = numbered(shape)
        read = self._read if self.uncertain else self._access
        reads = tuple([read(each, loops) if isinstance(each, View) else each for each in sources])
        self.tasks.append(Task(op, not_ones(shape), reads, self._access(result, loops), self.position))
        if self.last_write >= 0 and self.graph.lines:
            is_new = op not in SCATTERS and (op != "assign" or result.buffer.index in self.empties)
            if is_new and any(map(self._is_reordered, sources)):
                self.reordered.add(result.buffer.index)
        return self.tasks[-1]

    def _reduce(self, node: Node, source: View) -> View:
        result = whole(self._buffer(node.shape, node.dtype))
        task = self._add_task(node.op, source.shape, [source], result)
        loops = numbered(source.shape)
        task.reduced = tuple(loop for axis in node.attr.axes if (loop := loops[axis]) is not None)
        if task.reduced:
            task.by_rows = not node.attr.whole and task.reduced[0] == len(task.sizes) - len(task.reduced)
        elif node.op == "sum":
            # A sum starts from +0.0, which shows when its one term is -0.0.
            task.op = "sum_of_one"
        else:
            task.op = "cast"
        return result

    def _scan(self, node: Node, source: View) -> View:
        loop = numbered(source.shape)[node.attr]
        result = self._compute("cast" if loop is None else node.op, [source], node.shape, node.dtype)
        self.tasks[-1].reduced = () if loop is None else (loop,)
        return result

    def _gather(self, node: Node, array: View, indices: list[View | Argument]) -> View:
        result = self._compute("gather", [array.as_table(len(indices), node.attr), *indices], node.shape, node.dtype)
        if node.attr.start:
            # NumPy lays the axes of the indices out first, wherever they are in the shape.
            self.reordered.add(result.buffer.index)
        if node.index in self.graph.lines:
            self.possible_aliases.setdefault(array.buffer.storage, []).append((result.buffer.storage, node))
        return result

    def _check_indices(self, node: Node, indices: View) -> View:
        nothing = Access(whole(self._buffer((), node.dtype)).frame, ())
        task = Task("check", (), (self._read(indices, numbered(indices.shape)),), nothing, node.index)
        task.views = (indices,)
        if indices.buffer.storage in self.untouched:
            self.first_checks.setdefault((indices.frame, node.attr[1]), task)
        else:
            self.tasks.append(task)
        return indices

    def _scatter(self, node: Node, destination: View, sources: list[View | Argument]) -> View:
        sources = [self._apart_from(destination, source) for source in sources]
        self._add_task(node.op, node.shape, sources, destination.as_table(len(sources) - 1, node.attr))
        return self._mark_written(destination)

    def _assign(self, destination: View, source: View | Argument) -> View:
        # Fusion drops a copy again if each element goes back to where it came from.
        self._add_task("assign", destination.shape, [self._apart_from(destination, source)], destination)
        return self._mark_written(destination)

    def _apart_from(self, destination: View, source: View | Argument) -> View | Argument:
        """Returns the source of a write, or a copy of it if the write could change it."""
        if isinstance(source, View) and source.buffer.storage == destination.buffer.storage:
            return self._copy(source)
        return source

    def _mark_written(self, destination: View) -> View:
        if destination.buffer.index < len(self.inputs):
            self.written.add(destination.buffer.index)
        self.untouched.discard(destination.buffer.storage)
        self._mark_aliases_uncertain(destination.buffer.storage)
        return destination

    def _reshape(self, node: Node, source: View) -> View:
        view, merges = source.reshaped(node.shape)
        if node.index not in self.graph.lines or (node.index > self.last_write and node not in self.returned):
            # No write follows, here or in the caller, so a view and a copy give the same values.
            shares = not (merges and source.frame.is_cut)
        elif source.buffer.index in self.reordered and (merges or node.attr):
            copy = self._copy(source)
            self.reordered.add(copy.buffer.index)
            self.possible_aliases.setdefault(source.buffer.storage, []).append((copy.buffer.storage, node))
            self.possible_aliases[copy.buffer.storage] = [(source.buffer.storage, node)]
            return _reshaped(copy, node.shape)
        else:
            shares = not node.attr or source.is_contiguous()
        return view if view and shares else _reshaped(self._copy(source), node.shape)

    def _matrix(self, view: View) -> View:
        usable = view.is_contiguous() or (len(view.shape) == 2 and view.transposed((1, 0)).is_contiguous())
        return view if usable and not view.frame.is_cut else self._copy(view)

    def _matmul(self, node: Node, originals: list[View]) -> View:
        matrices = list(map(self._matrix, originals))
        result = whole(self._buffer(node.shape, node.dtype))
        reads = tuple([self._read(view, numbered(view.shape)) for view in matrices])
        self.tasks.append(Task("matmul", (), reads, Access(result.frame, ()), node.index))
        self.tasks[-1].views = (*matrices, *originals)
        if len(node.shape) > 3:
            self.reordered.add(result.buffer.index)
        return result

    def _output(self, value: View | Argument) -> View:
        view = self._view(value)
        self._check_certain(view)
        if len(self.inputs) <= view.buffer.index < len(self.inputs) + len(self.constants):
            view = self._copy(view)
        view.buffer.escapes = True
        return view

    def _read(self, view: View, loops: tuple[int | None, ...]) -> Access:
        self._check_certain(view)
        return self._access(view, loops)

    def _access(self, view: View, loops: tuple[int | None, ...]) -> Access:
        """Lines the view's axes up with the last loops, as broadcasting does."""
        frame = view.frame
        if view.axes == loops:
            if frame not in self.plain_accesses:
                self.plain_accesses[frame] = Access(frame, first_loops(len(frame.strides)))
            return self.plain_accesses[frame]
        along = [0] * len(frame.strides)
        for axis, loop in zip(view.axes, loops[len(loops) - len(view.axes) :]):
            if axis is not None and loop is not None:
                along[axis] = loop
        return Access(frame, tuple(along))

    def _is_reordered(self, source: View | Argument | Position) -> bool:
        if not isinstance(source, View):
            return False
        steps = [abs(stride) for stride, size in zip(source.strides, source.shape) if size != 1 and stride]
        return len(steps) > 1 and (source.buffer.index in self.reordered or steps != sorted(steps, reverse=True))

    def _mark_aliases_uncertain(self, written: int) -> None:
        pending, seen = [written], {written}
        while pending:
            for alias, link in self.possible_aliases.get(pending.pop(), ()):
                if alias not in seen:
                    self.uncertain[alias] = link
                    seen.add(alias)
                    pending.append(alias)

    def _check_certain(self, view: View) -> None:
        if link := self.uncertain.get(view.buffer.storage):
            raise blame.located(_STALE_VIEW if link.op == "gather" else _UNSURE_RESHAPE, self.graph.lines[link.index])

    def _live_tasks(self) -> list[Task]:
        needed = {buffer.storage for buffer in self.buffers if buffer.escapes}
        live = []
        for task in reversed(self.tasks):
            if task.write.frame.buffer.storage in needed or task.op == "check":
                live.append(task)
                needed.update([read.frame.buffer.storage for read in task.read_accesses])
        return live[::-1]


def _reshaped(contiguous: View, shape: Shape) -> View:
    view, _ = contiguous.reshaped(shape)
    assert view is not None
    return view
