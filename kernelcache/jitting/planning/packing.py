"""Converts graphs and plans to plain data, and plans back again. A plan loses its tasks, which only a drawing needs."""

from collections.abc import Sequence
from typing import Any

from kernelcache.jitting.planning.kernel import Array, Kernel, Value
from kernelcache.jitting.planning.memory import Buffer, Frame, Step, View
from kernelcache.jitting.planning.plan import Check, Launch, Matmul, Placement, Plan, PlanStep
from kernelcache.jitting.tracing.dtypes import DTYPE_NAMES, dtype_named
from kernelcache.jitting.tracing.nodes import Graph, Shape


def planning_inputs(graph: Graph, strides: Sequence[Shape | None]) -> tuple[Any, ...]:
    """Returns all that `make_plan` depends on, as plain data. It may contain slices."""
    nodes = [
        (node.op, [each.index for each in node.inputs], node.shape, node.dtype.char, node.attr) for node in graph.nodes
    ]
    return nodes, [node.index for node in graph.outputs], list(graph.lines), list(strides)


def pack_plan(plan: Plan) -> tuple[Any, ...]:
    """Converts a plan to plain data, without its tasks."""
    used = {buffer for step in plan.steps for buffer in step.buffers} | {view.buffer for view in plan.outputs}
    used.update(view.buffer for step in plan.steps if isinstance(step, Matmul) for view in step.originals)
    buffers = [(each.index, each.shape, DTYPE_NAMES[each.dtype], each.escapes) for each in used]
    steps = list(map(_pack_step, plan.steps))
    return plan.buffer_count, sorted(buffers), steps, list(map(_pack_view, plan.outputs)), plan.written


def unpack_plan(packed: tuple[Any, ...], graph: Graph) -> Plan:
    """Rebuilds a plan from the result of `pack_plan`, in which every list and named tuple is now a plain tuple."""
    count, packed_buffers, packed_steps, outputs, written = packed
    buffers, input_names = {}, graph.input_names
    for index, shape, dtype, escapes in packed_buffers:
        buffer = buffers[index] = Buffer(index, shape, dtype_named(dtype))
        buffer.name, buffer.escapes = input_names[index] if index < len(input_names) else "", escapes
    steps: list[PlanStep] = []
    for kind, *fields in packed_steps:
        if kind == "matmul":
            left, right, *originals = (_unpack_view(view, buffers) for view in fields[0])
            steps.append(Matmul(left, right, buffers[fields[1]], tuple(originals), ()))
            continue
        if kind == "check":
            indices, axis, size, node = fields
            steps.append(Check(_unpack_view(indices, buffers), axis, size, node, graph.line_of(node)))
            continue
        (*loops, arrays, numbers, values, stores), (sizes, places, slots, node) = kind, fields
        kernel = Kernel._make(
            (*loops, tuple(map(Array._make, arrays)), numbers, tuple(map(Value._make, values)), stores)
        )
        placements = tuple([Placement(buffers[index], *place) for index, *place in places])
        steps.append(Launch(kernel, sizes, placements, slots, (), node, graph.line_of(node)))
    return Plan(count, steps, [_unpack_view(view, buffers) for view in outputs], written)


def _pack_step(step: PlanStep) -> tuple[Any, ...]:
    if isinstance(step, Matmul):
        return "matmul", list(map(_pack_view, (step.left, step.right, *step.originals))), step.result.index
    if isinstance(step, Check):
        return "check", _pack_view(step.indices), step.axis, step.size, step.node
    return step.kernel, step.sizes, [(at.buffer.index, *at[1:]) for at in step.arrays], step.numbers, step.node


def _pack_view(view: View) -> tuple[Any, ...]:
    frame, step, steps = view.frame, view.steps, []
    while step is not None:
        items = [(item.start, item.stop, item.step) if isinstance(item, slice) else item for item in step.argument]
        # An index ends in an ellipsis.
        steps.append((step.op, items[:-1] if step.op == "index" else items))
        step = step.before
    return frame.buffer.index, frame.offset, frame.strides, frame.is_cut, view.shape, view.axes, steps[::-1]


def _unpack_view(packed: tuple[Any, ...], buffers: dict[int, Buffer]) -> View:
    index, offset, strides, is_cut, shape, axes, steps = packed
    step = None
    for op, items in steps:
        if op == "index":
            items = (*[slice(*item) if isinstance(item, tuple) else item for item in items], Ellipsis)
        step = Step(step, op, items)
    return View(Frame(buffers[index], offset, strides, is_cut), shape, axes, step)
