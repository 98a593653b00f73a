"""Makes a plan's views of real NumPy and CuPy arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kernelcache.jitting.planning.memory import View

_VIEW_OPS: dict[str, Callable[[Any, Any], Any]] = {
    "transpose": lambda array, order: array.transpose(order),
    "index": lambda array, items: array[items],
    "reshape": lambda array, shape: array.reshape(shape),
    "broadcast": np.broadcast_to,
}


def replayed(view: View) -> Callable[[Any], Any]:
    """Returns a function that makes the view from its buffer's array. The plan ensures that no step copies."""
    step, calls = view.steps, []
    while step is not None:
        calls.append((_VIEW_OPS[step.op], step.argument))
        step = step.before
    calls.reverse()

    def make(array: Any) -> Any:
        for call, argument in calls:
            array = call(array, argument)
        return array

    return make
