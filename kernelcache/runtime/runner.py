"""Runs one plan on one device. A run takes no lock and touches no file."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kernelcache.backends.base import Device, Launcher
from kernelcache.backends.geometry import geometry_of
from kernelcache.graph.memory import Buffer, View
from kernelcache.graph.plan import Launch, Matmul, Plan
from kernelcache.runtime.kernels import Kernels

# Takes each buffer's array and address, and the host program's values.
_Action = Callable[[list[Any], list[int], list[Any]], None]
_VIEW_OPS: dict[str, Callable[[Any, Any], Any]] = {
    "transpose": lambda array, order: array.transpose(order),
    "index": lambda array, items: array[items],
    "reshape": lambda array, shape: array.reshape(shape),
    "broadcast": np.broadcast_to,
}


class _Step(NamedTuple):
    allocate: list[Buffer]
    action: _Action | None
    # The buffers that nothing needs afterwards, so that their memory can serve the next step.
    release: list[int]


class Runner:
    def __init__(self, plan: Plan, kernels: Kernels, device: Device, inputs: int, constants: list[Any]) -> None:
        self._device = device
        given = inputs + len(constants)
        self._other_arrays = [*constants, *[None] * (len(plan.buffers) - given)]
        self._other_addresses = [0 if array is None else device.address(array) for array in self._other_arrays]
        self._outputs = [_view_of(view) for view in plan.outputs]
        self._steps = [
            _Step([], _matmul(step, device) if isinstance(step, Matmul) else _launch(step, kernels, device), [])
            for step in plan.steps
        ]
        last_use: dict[Buffer, _Step] = {}
        for step, planned in zip(self._steps, plan.steps):
            for buffer in planned.buffers:
                if buffer.index >= given:
                    if buffer not in last_use:
                        step.allocate.append(buffer)
                    last_use[buffer] = step
        for buffer, step in last_use.items():
            if not buffer.escapes:
                step.release.append(buffer.index)
        self.kernel_count = len({launch.kernel for launch in plan.launches})

    def run(self, inputs: list[Any], input_addresses: list[int], values: list[Any]) -> list[Any]:
        device = self._device
        arrays, addresses = inputs + self._other_arrays, input_addresses + self._other_addresses
        with device.current():
            for allocate, action, release in self._steps:
                for buffer in allocate:
                    array = arrays[buffer.index] = device.empty(buffer.shape, buffer.dtype)
                    addresses[buffer.index] = device.address(array)
                if action is not None:
                    action(arrays, addresses, values)
                for index in release:
                    arrays[index] = None
            return [output(arrays) for output in self._outputs]


def _launch(launch: Launch, kernels: Kernels, device: Device) -> _Action | None:
    geometry = geometry_of(launch)
    if geometry.is_empty:
        return None
    start: Launcher = kernels.launcher(launch, geometry, device)
    places = [(place.buffer.index, place.offset * place.buffer.dtype.itemsize) for place in launch.arrays]
    slots = launch.numbers
    return lambda _, addresses, values: start(
        [addresses[index] + offset for index, offset in places], [values[slot] for slot in slots]
    )


def _matmul(step: Matmul, device: Device) -> _Action | None:
    if 0 in step.result.shape:
        return None
    left, right, result = _view_of(step.left), _view_of(step.right), step.result.index
    return lambda arrays, _, __: device.matmul(left(arrays), right(arrays), arrays[result])


def _view_of(view: View) -> Callable[[list[Any]], Any]:
    """Makes the view with the array's own methods. The plan has made sure that none of them copies."""
    index, step, calls = view.buffer.index, view.steps, []
    while step is not None:
        calls.append((_VIEW_OPS[step.op], step.argument))
        step = step.before
    calls.reverse()

    def make(arrays: list[Any]) -> Any:
        array = arrays[index]
        for call, argument in calls:
            array = call(array, argument)
        return array

    return make
