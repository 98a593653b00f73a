"""Drops the copies that only make a matrix product's operands contiguous, for a library that does not need them.

A plan has them whatever the device, since CuPy would otherwise compile kernels of its own, and a step on the CPU must
name every kernel that a GPU needs.
"""

from kernelcache.jitting.planning.memory import Buffer, View
from kernelcache.jitting.planning.plan import Launch, Matmul, PlanStep


def without_matrix_copies(steps: list[PlanStep]) -> list[PlanStep]:
    """Returns the steps with each matrix product reading its operands where they lie, wherever BLAS can."""
    result = list(steps)
    dropped = set()
    # The latest step that stored to each storage, and the step that is nothing but the copy into each buffer.
    last_stores: dict[int, int] = {}
    copies: dict[Buffer, int] = {}
    for at, step in enumerate(steps):
        if isinstance(step, Launch):
            stored = [step.arrays[array].buffer for array, _ in step.kernel.stores]
            last_stores |= {buffer.storage: at for buffer in stored}
            if len(step.arrays) == 2 and [value.op for value in step.kernel.values] == ["load"]:
                copies[stored[0]] = at
        elif isinstance(step, Matmul):
            operands = [step.left, step.right]
            for side, original in enumerate(step.originals):
                if (copy := copies.get(operands[side].buffer)) is None or original.buffer is operands[side].buffer:
                    continue
                is_unchanged = last_stores.get(original.buffer.storage, -1) < copy
                if steps[copy].buffers[0] is original.buffer and is_unchanged and _suits_blas(original):
                    operands[side] = original
                    dropped.add(copy)
            result[at] = step._replace(left=operands[0], right=operands[1])
    return [step for at, step in enumerate(result) if at not in dropped]


def _suits_blas(view: View) -> bool:
    """Whether each matrix has contiguous rows or contiguous columns, which do not overlap."""
    (rows, columns), (down, across) = view.shape[-2:], view.strides[-2:]
    return min(view.strides) >= 0 and ((across == 1 and down >= columns) or (down == 1 and across >= rows))
