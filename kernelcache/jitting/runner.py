"""Runs one plan on one device. A run takes no lock and touches no file."""

from typing import Any, NamedTuple

from kernelcache.jitting.devices.device import Device, Launcher
from kernelcache.jitting.kernels import Kernels
from kernelcache.jitting.planning.geometry import geometry_of
from kernelcache.jitting.planning.memory import Buffer
from kernelcache.jitting.planning.plan import Check, Launch, Matmul, Plan, PlanStep
from kernelcache.jitting.planning.strided_matmul import without_matrix_copies


class Step(NamedTuple):
    """A plan's step, ready to run: the buffers to allocate, the call to make and the buffers to release."""

    allocate: list[Buffer]
    # None if there is nothing to compute. It takes these buffers, and then these values of the host program.
    action: Launcher | None
    buffers: list[int]
    slots: tuple[int, ...]
    # The buffers that nothing needs afterwards, so that their memory can serve the next step.
    release: list[int]


class Runner:
    """A plan with its kernels loaded on one device."""

    def __init__(self, plan: Plan, kernels: Kernels, device: Device, inputs: int, constants: list[Any]) -> None:
        self.device = device
        self.constants = constants
        given = inputs + len(constants)
        self._other_arrays = [*constants, *[None] * (plan.buffer_count - given)]
        # Each result's buffer, and how to make it from that unless it is the buffer itself.
        self.outputs = [(view.buffer.index, view.steps and device.view_of(view)) for view in plan.outputs]
        self.steps: list[Step] = []
        last_use: dict[Buffer, Step] = {}
        for planned in without_matrix_copies(plan.steps) if device.multiplies_strided else plan.steps:
            action = _action(planned, plan, kernels, device)
            step = Step([], action, [buffer.index for buffer in planned.buffers], planned.numbers, [])
            self.steps.append(step)
            for buffer in planned.buffers:
                if buffer.index >= given:
                    if buffer not in last_use:
                        step.allocate.append(buffer)
                    last_use[buffer] = step
        for buffer, step in last_use.items():
            if not buffer.escapes:
                step.release.append(buffer.index)
        self.kernel_count = len({launch.kernel for launch in plan.launches})
        self.runs = 0

    def run(self, inputs: list[Any], values: list[Any]) -> list[Any]:
        """Runs the steps on these input arrays and values of the host program, and returns the output arrays."""
        device, arrays = self.device, inputs + self._other_arrays
        self.runs += 1
        with device.current():
            for allocate, action, buffers, slots, release in self.steps:
                for buffer in allocate:
                    arrays[buffer.index] = device.empty(buffer.shape, buffer.dtype)
                if action is not None:
                    action((*[arrays[index] for index in buffers], *[values[slot] for slot in slots]))
                for index in release:
                    arrays[index] = None
            return [view(arrays[index]) if view else arrays[index] for index, view in self.outputs]


def _action(step: PlanStep, plan: Plan, kernels: Kernels, device: Device) -> Launcher | None:
    if isinstance(step, Launch):
        return _launch(step, kernels, device)
    return _matmul(step, device) if isinstance(step, Matmul) else _check(step, plan, kernels, device)


def _launch(launch: Launch, kernels: Kernels, device: Device) -> Launcher | None:
    geometry = geometry_of(launch)
    return None if geometry.is_empty else kernels.launcher(launch, geometry, device)


def _matmul(step: Matmul, device: Device) -> Launcher | None:
    if 0 in step.result.shape:
        return None
    left, right = device.view_of(step.left), device.view_of(step.right)
    return lambda buffers: device.matmul(left(buffers[0]), right(buffers[1]), buffers[2])


def _check(step: Check, plan: Plan, kernels: Kernels, device: Device) -> Launcher | None:
    if 0 in step.indices.shape:
        return None
    find = kernels.index_check(step, plan, device)

    def check(buffers: tuple[Any, ...]) -> None:
        if (index := find(buffers[0])) is not None:
            raise IndexError(
                f"index {index} is out of bounds for axis {step.axis} with size {step.size}, at {step.line}"
            )

    return check
