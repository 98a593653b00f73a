"""Straight-line Python for a call that keeps coming: it checks that the arguments are as before, and runs the plan.

A shortcut only repeats what the general path has done, and leaves any other call to it. Nothing of the user's goes
into its source: every value is a constant in its namespace.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from types import CodeType
from typing import Any

import numpy as np

from kernelcache.events.counters import Counters
from kernelcache.jitting import layouts
from kernelcache.jitting.calls import Call
from kernelcache.jitting.devices.cpu import CPU
from kernelcache.jitting.runner import Runner
from kernelcache.jitting.tracing import trees
from kernelcache.jitting.tracing.libraries import library_of
from kernelcache.jitting.tracing.trace import ArrayResult, NumberResult, Trace

Shortcut = Callable[[tuple[Any, ...], dict[str, Any]], Any]

MISS = object()
_SHAPES = 1024
# Each that does not fit costs a hot call a little.
_FOR_ONE_SHAPE = 8
# Up to this many pairs of arrays, comparing each is quicker than sorting them.
_PAIRS = 32
_array_types: set[type] = {np.ndarray}


class Shortcuts:
    """A table of shortcuts, indexed by the shape of the first argument if that is an array."""

    def __init__(self) -> None:
        # A plain dict, since a method of Table would cost a hot call a few per cent.
        self._table: dict[Hashable, tuple[Shortcut, ...]] = {}

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs the first shortcut that fits these arranged arguments.

        Returns MISS, having run nothing, if none fits.
        """
        try:
            shortcuts = self._table.get(args[0].shape if args and type(args[0]) in _array_types else None, ())
        except RuntimeError:
            # A nested tensor has no shape.
            return MISS
        for shortcut in shortcuts:
            if (result := shortcut(args, kwargs)) is not MISS:
                return result
        return MISS

    def add(self, call: Call, trace: Trace, layout: layouts.Layout, runner: Runner, counters: Counters) -> None:
        """Generates and keeps a shortcut for a call that has passed the general path's checks."""
        _array_types.update(map(type, call.arrays))
        shape = call.args[0].shape if call.args and type(call.args[0]) in _array_types else None
        shortcuts = (_Writer(call, trace, layout, runner).shortcut(counters), *(self._table.get(shape) or ()))
        if len(self._table) >= _SHAPES and shape not in self._table:
            self._table = {}
        self._table[shape] = shortcuts[:_FOR_ONE_SHAPE]


class _Writer:
    """Generates one shortcut. In its source, bN is a buffer, hN a value of the host program and kN a constant."""

    def __init__(self, call: Call, trace: Trace, layout: layouts.Layout, runner: Runner) -> None:
        self.call, self.trace, self.layout, self.runner = call, trace, layout, runner
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {"MISS": MISS}
        # The name of each buffer and host value that has one so far.
        self.buffers: dict[int, str] = {}
        self.values: dict[int, str] = {}

    def shortcut(self, counters: Counters) -> Shortcut:
        """Writes and compiles the function, which checks the arguments, counts its hits and runs the plan."""
        self._items("args", self.call.args)
        self._items("kwargs", self.call.kwargs)
        self._check_overlap()
        for slot, function, slots in self.trace.graph.host.steps:
            self.lines.append(f"h{slot} = {self._constant(function)}({', '.join(map(self._value, slots))})")
            self._require(f"type(h{slot}) is {self._constant(type(self.trace.graph.host.examples[slot]))}")
            self.values[slot] = f"h{slot}"
        self.lines.append(f"{self._constant(counters)}.memory_hits += {self.runner.kernel_count}")
        if (mark_written := self.call.library.mark_written) and self.layout.written:
            written = ", ".join(self.buffers[index] for index in sorted(self.layout.written))
            self.lines.append(f"{self._constant(mark_written)}(({written},))")
        if self.runner.device is CPU:
            self.lines += self._run()
        else:
            self.lines.append(f"with {self._constant(self.runner.device.current())}:")
            self.lines += [f"    {line}" for line in self._run()]
        exec(_compiled("\n    ".join(["def shortcut(args, kwargs):", *self.lines])), self.namespace)
        made: Shortcut = self.namespace.pop("shortcut")
        return made

    def _constant(self, value: Any) -> str:
        self.namespace[name := f"k{len(self.namespace)}"] = value
        return name

    def _value(self, slot: int) -> str:
        return self.values.get(slot) or self._constant(self.trace.graph.host.examples[slot])

    def _require(self, *conditions: str) -> None:
        self.lines.append(f"if not ({' and '.join(conditions)}): return MISS")

    def _items(self, name: str, container: Any) -> None:
        """Writes the checks of a container and its items.

        It visits leaves as `Flat.add` does, so that arrays and numbers get the same positions.
        """
        items, source = container, name
        if not isinstance(container, dict) or not container:
            self._require(f"len({name}) == {len(container)}")
        else:
            items, source, keys = container.values(), f"{name}.values()", tuple(map(trees.static_key, container))
            listed = (
                name if all(type(key) is str for key in keys) else f"map({self._constant(trees.static_key)}, {name})"
            )
            self._require(f"tuple({listed}) in {self._constant({keys})}")
        names = [f"a{len(self.lines)}_{at}" for at in range(len(container))]
        if names:
            self.lines.append(f"{', '.join(names)}, = {source}")
        for item_name, item in zip(names, items):
            self._argument(item_name, item)

    def _argument(self, name: str, value: Any) -> None:
        same_type = f"type({name}) is {self._constant(type(value))}"
        if library := library_of(value):
            written = len(self.buffers) in self.layout.written
            self._require(same_type, *library.guards(name, value, written, self._constant))
            self.buffers[len(self.buffers)] = name
        elif trees.is_number(value):
            self._require(same_type)
            self.values[len(self.values)] = name
        elif isinstance(value, (trees.Static, *trees.STATIC_TYPES)):
            held, example = (f"{name}.value", value.value) if type(value) is trees.Static else (name, value)
            # A set compares as the table of signatures does: by the hash that it had then, and only then by ==.
            keys = self._constant({trees.static_key(example)})
            self._require(same_type, f"{self._constant(trees.static_key)}({held}) in {keys}")
        else:
            self._require(same_type)
            self._items(name, value)

    def _check_overlap(self) -> None:
        written, extents, device = self.layout.written, self.layout.extents, self.runner.device
        if not written:
            return
        shared = layouts.overlapping(list(map(device.address, self.call.arrays)), extents, written)
        address = self._constant(device.address)
        if shared or len(written) * len(extents) > _PAIRS:
            addresses = f"list(map({address}, ({', '.join(self.buffers.values())},)))"
            find = self._constant(partial(layouts.overlapping, extents=extents, written=written))
            self._require(f"{find}({addresses}) == {self._constant(shared)}")
            return
        self.lines += [f"at{index} = {address}({name})" for index, name in self.buffers.items()]
        for one, (low, high) in enumerate(extents):
            for other, (other_low, other_high) in enumerate(extents[:one]):
                if high and other_high and (one in written or other in written):
                    bounds = self._constant(other_low - high), self._constant(other_high - low)
                    self._require(f"not {bounds[0]} < at{one} - at{other} < {bounds[1]}")

    def _run(self) -> list[str]:
        runner, buffers, lines = self.runner, self.buffers, []
        buffers.update(enumerate(map(self._constant, runner.constants), len(buffers)))
        empty = self._constant(runner.device.empty)
        for allocate, action, indexes, slots, release in runner.steps:
            for buffer in allocate:
                buffers[buffer.index] = name = f"b{buffer.index}"
                lines.append(f"{name} = {empty}({self._constant(buffer.shape)}, {self._constant(buffer.dtype)})")
            if action is not None:
                objects = [*(buffers[index] for index in indexes), *map(self._value, slots)]
                lines.append(f"{self._constant(action)}(({', '.join(objects)},))")
            lines += [f"del b{index}" for index in release]
        return [*lines, f"return {self._result(self.trace.results)}"]

    def _result(self, value: Any) -> str:
        kind: Any = type(value)
        if kind is ArrayResult:
            index, view = self.runner.outputs[value.position]
            array = f"{self._constant(view)}({self.buffers[index]})" if view else self.buffers[index]
            return f"{array}[()]" if value.is_scalar and self.runner.device is CPU else array
        if kind is NumberResult:
            return self._value(value.slot)
        if isinstance(value, dict):
            pairs = "".join(f"{self._constant(key)}: {self._result(item)}, " for key, item in value.items())
            return f"{{{pairs}}}" if kind is dict else f"{self._constant(kind)}({{{pairs}}})"
        if isinstance(value, tuple | list):
            items = "".join(f"{self._result(item)}, " for item in value)
            if kind is list:
                return f"[{items}]"
            return f"({items})" if kind is tuple else f"{self._constant(kind._make)}(({items}))"
        return self._constant(value)


@lru_cache(256)
def _compiled(source: str) -> CodeType:
    """Compiles a shortcut's source. Shapes are not in the source, so all shapes of one function share the code."""
    return compile(source, "<kernelcache shortcut>", "exec")
