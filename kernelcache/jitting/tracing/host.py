"""The part of a function that involves numbers alone, which Python computes again at each call."""

from collections.abc import Callable, Sequence
from typing import Any


class HostProgram:
    """The arithmetic on a function's numbers, recorded so that each call can repeat it.

    Values live in numbered slots: the number arguments first, then literals and the results of steps.
    """

    def __init__(self) -> None:
        # The values seen while tracing. Those of the literals are also their values at every call.
        self.examples: list[Any] = []
        self.steps: list[tuple[int, Callable[..., Any], tuple[int, ...]]] = []
        self._variable: set[int] = set()

    def argument(self, example: Any) -> int:
        """Adds a slot for a number argument, whose value varies between calls, and returns it."""
        slot = self.literal(example)
        self._variable.add(slot)
        return slot

    def literal(self, value: Any) -> int:
        """Adds a slot that holds a fixed value, and returns it."""
        self.examples.append(value)
        return len(self.examples) - 1

    def apply(self, function: Callable[..., Any], *slots: int) -> int:
        """Adds a slot for `function` of these slots, and returns it.

        Calls recompute it only if it depends on an argument.
        """
        slot = self.literal(function(*[self.examples[each] for each in slots]))
        if not self._variable.isdisjoint(slots):
            self._variable.add(slot)
            self.steps.append((slot, function, slots))
        return slot

    def evaluate(self, arguments: Sequence[Any]) -> list[Any]:
        """Returns every slot's value for these arguments.

        Raises TypesChanged if a step's type differs from the traced one, since the graph then does not apply.
        """
        examples = self.examples
        values = [*arguments, *examples[len(arguments) :]]
        for slot, function, slots in self.steps:
            value = values[slot] = function(*[values[each] for each in slots])
            if type(value) is not type(examples[slot]):
                raise TypesChanged(slot, type(value))
        return values


class TypesChanged(Exception):
    """Raised when a step's type differs from the traced one. That of `2 ** -t`, for one, depends on t's value."""
