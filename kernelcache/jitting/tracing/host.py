"""The part of a function that involves numbers alone, which Python computes again at each call."""

from collections.abc import Callable, Sequence
from typing import Any


class HostProgram:
    """A list of slots: the number arguments first, then literals and the results of steps."""

    def __init__(self) -> None:
        # The values seen while tracing. Those of the literals are also their values at every call.
        self.examples: list[Any] = []
        self.steps: list[tuple[int, Callable[..., Any], tuple[int, ...]]] = []
        self._variable: set[int] = set()

    def argument(self, example: Any) -> int:
        slot = self.literal(example)
        self._variable.add(slot)
        return slot

    def literal(self, value: Any) -> int:
        self.examples.append(value)
        return len(self.examples) - 1

    def apply(self, function: Callable[..., Any], *slots: int) -> int:
        slot = self.literal(function(*[self.examples[each] for each in slots]))
        if not self._variable.isdisjoint(slots):
            self._variable.add(slot)
            self.steps.append((slot, function, slots))
        return slot

    def evaluate(self, arguments: Sequence[Any]) -> list[Any]:
        """Raises TypesChanged where the graph does not hold for these arguments."""
        examples = self.examples
        values = [*arguments, *examples[len(arguments) :]]
        for slot, function, slots in self.steps:
            value = values[slot] = function(*[values[each] for each in slots])
            if type(value) is not type(examples[slot]):
                raise TypesChanged(slot, type(value))
        return values


class TypesChanged(Exception):
    """A step's type depends on its value, as that of `2 ** -t` does, and differs from the traced one."""
