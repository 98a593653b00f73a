"""Plan: the launches that carry out a graph, for one layout of its arguments."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from kernelcache.jitting.planning.fusion import Group, Member, fuse
from kernelcache.jitting.planning.kernel import Array, Kernel, Value
from kernelcache.jitting.planning.lowering import Access, Argument, Position, Read, Task, lower
from kernelcache.jitting.planning.memory import Buffer, Frame, View
from kernelcache.jitting.tracing.dtypes import DTYPE_NAMES
from kernelcache.jitting.tracing.nodes import Graph, Shape
from kernelcache.jitting.tracing.ops import SCATTERS


class Placement(NamedTuple):
    """Where one of a kernel's arrays lies. It has a stride for each of its loops."""

    buffer: Buffer
    offset: int
    strides: Shape
    # As in its frame.
    indexed_axes: Shape


class Launch(NamedTuple):
    """A step that runs a kernel, with the loop sizes, arrays and numbers to run it on."""

    kernel: Kernel
    sizes: Shape
    arrays: tuple[Placement, ...]
    # The host program's slot for each of the kernel's numbers.
    numbers: tuple[int, ...]
    tasks: tuple[Task, ...]
    # The node of its last op, and the user's line for that, such as "train.py:42". Neither is part of a key.
    node: int
    line: str

    @property
    def buffers(self) -> list[Buffer]:
        """The buffer of each of the kernel's arrays."""
        return [placement.buffer for placement in self.arrays]


class Matmul(NamedTuple):
    """A step that calls the array library's matrix product."""

    left: View
    right: View
    result: Buffer
    # The operands as they were before any copy made them contiguous.
    originals: tuple[View, ...]
    tasks: tuple[Task, ...]
    numbers: tuple[int, ...] = ()

    @property
    def buffers(self) -> list[Buffer]:
        """The buffers of the left operand, the right operand and the result."""
        return [self.left.buffer, self.right.buffer, self.result]


class Check(NamedTuple):
    """A step that raises IndexError if an index is outside its axis. On a GPU the call waits for it."""

    indices: View
    axis: int
    size: int
    # As in a Launch.
    node: int
    line: str
    numbers: tuple[int, ...] = ()

    @property
    def buffers(self) -> list[Buffer]:
        """The buffer of the indices."""
        return [self.indices.buffer]


PlanStep = Launch | Matmul | Check

# The smallest kernel that indexes by an array. It is loaded, and never run.
_GATHER = Kernel(
    rank=1,
    reduced=0,
    by_columns=False,
    arrays=(Array("int64", ()), Array("int64", (0,)), Array("int64", (0,))),
    numbers=(),
    values=(Value("load", "int64", (1,)), Value("gather", "int64", (0, 0))),
    stores=((2, 1),),
)


class Plan(NamedTuple):
    """The steps that carry out a graph, in order, and the views that are its results."""

    buffer_count: int
    steps: list[PlanStep]
    outputs: list[View]
    # The inputs that the function changes.
    written: tuple[int, ...]

    @property
    def launches(self) -> list[Launch]:
        """The steps that run a kernel."""
        return [step for step in self.steps if isinstance(step, Launch)]

    @property
    def carrier_of_check(self) -> Launch | None:
        """The launch whose CUDA module has the function that checks indices, or None if the plan checks none.

        NumPy also checks the indices of a gather whose result is not used, for which the plan has no launch.
        """
        if not any(isinstance(step, Check) for step in self.steps):
            return None
        indexing = (launch for launch in self.launches if launch.kernel.indexes_by_array)
        return next(indexing, Launch(_GATHER, (0,), (), (), (), 0, ""))

    @property
    def computing_steps(self) -> list[Launch | Matmul]:
        """The steps that run a kernel or a matrix product."""
        return [step for step in self.steps if not isinstance(step, Check)]


def make_plan(graph: Graph, strides: Sequence[Shape | None], overlapping: Collection[int] = ()) -> Plan:
    """Lowers a graph and fuses its tasks into a plan.

    `strides` counts elements, with None for a contiguous input. The `overlapping` inputs may share memory.
    """
    lowered = lower(graph, strides, overlapping)
    steps: list[PlanStep] = []
    for group in fuse(lowered.tasks):
        task = group.members[0].task
        if task.op == "matmul":
            steps.append(Matmul(task.views[0], task.views[1], task.write.frame.buffer, task.views[2:], (task,)))
        elif task.op == "check":
            axis, size = graph.nodes[task.node].attr
            steps.append(Check(task.views[0], axis, size, task.node, graph.line_of(task.node)))
        else:
            steps.append(_LaunchBuilder(group).build(graph))
    return Plan(len(lowered.buffers), steps, lowered.outputs, lowered.written)


class _LaunchBuilder:
    """Turns a group into a Launch.

    It numbers loops, arrays and values by first use, so that equal groups give equal kernels.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self.members = sorted(group.members, key=lambda member: member.order)
        widest = [member for member in self.members if len(member.loops) == len(group.sizes)]
        natural = next((member for member in widest if member.task.reduced), widest[-1]).loops
        self.order = sorted(natural, key=lambda loop: loop in group.reduced)
        self.by_columns = bool(group.reduced) and natural[-1] not in group.reduced
        self.arrays: dict[tuple[Frame, tuple[int, ...]], int] = {}
        self.numbers: list[Argument] = []
        self.values: dict[Value, int] = {}
        # What each storage holds so far, for those that the group writes.
        self.held: dict[int, tuple[int, Access, Member]] = {}

    def build(self, graph: Graph) -> Launch:
        """Returns the group's launch, which stores only the results that are needed outside the group."""
        group = self.group
        for member in self.members:
            task = member.task
            buffer = task.write.frame.buffer
            operands = self._operands(member)
            dtype = DTYPE_NAMES[buffer.dtype]
            if task.op in ("cast", "assign") and _dtype_of(task.reads[0]) == dtype:
                value = operands[0]
            else:
                value = self._value(task.op, dtype, operands)
            self.held[buffer.storage] = value, task.write, member
        stores = tuple(
            (self._array(access, member), value)
            for storage, (value, access, member) in self.held.items()
            if storage in group.uses
        )
        arrays, placements = [], []
        for frame, loops in self.arrays:
            # A kernel over no axes gets one loop of one step, which its arrays follow.
            pairs = sorted(zip(loops, frame.strides)) if group.sizes else [(0, 1)]
            arrays.append(Array(DTYPE_NAMES[frame.buffer.dtype], tuple([loop for loop, _ in pairs])))
            strides = tuple([stride for _, stride in pairs])
            placements.append(Placement(frame.buffer, frame.offset, strides, frame.indexed_axes))
        sizes = tuple([group.sizes[loop] for loop in self.order]) or (1,)
        numbers = tuple([DTYPE_NAMES[number.dtype] for number in self.numbers])
        tasks = tuple([member.task for member in self.members])
        node = next((task for task in reversed(tasks) if task.op != "cast"), tasks[-1]).node
        return Launch(
            Kernel(len(sizes), len(group.reduced), self.by_columns, tuple(arrays), numbers, tuple(self.values), stores),
            sizes,
            tuple(placements),
            tuple([number.slot for number in self.numbers]),
            tasks,
            node,
            graph.line_of(node),
        )

    def _operands(self, member: Member) -> tuple[int, ...]:
        task = member.task
        if task.op == "gather":
            return self._array(task.read_accesses[0], member), *[self._read(read, member) for read in task.reads[1:]]
        values = tuple([self._read(read, member) for read in task.reads])
        return (self._array(task.write, member), *values) if task.op in SCATTERS else values

    def _read(self, read: Read, member: Member) -> int:
        if isinstance(read, Position):
            loops = () if read.loop is None else (self.order.index(member.loops[read.loop]),)
            return self._value("position", DTYPE_NAMES[read.dtype], loops)
        if isinstance(read, Argument):
            self.numbers.append(read)
            return self._value("number", DTYPE_NAMES[read.dtype], (len(self.numbers) - 1,))
        if held := self.held.get(read.frame.buffer.storage):
            return held[0]
        return self._value("load", _dtype_of(read), (self._array(read, member),))

    def _array(self, access: Access, member: Member) -> int:
        loops = tuple([self.order.index(member.loops[loop]) for loop in access.loops])
        return self.arrays.setdefault((access.frame, loops), len(self.arrays))

    def _value(self, op: str, dtype: str, operands: tuple[int, ...]) -> int:
        return self.values.setdefault(Value(op, dtype, operands), len(self.values))


def _dtype_of(read: Read) -> str:
    return DTYPE_NAMES[read.frame.buffer.dtype if isinstance(read, Access) else read.dtype]
