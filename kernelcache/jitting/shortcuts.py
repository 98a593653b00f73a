"""Straight-line Python for a call that keeps coming: it checks that the arguments are as before, and runs the plan.

A shortcut has no rules of its own. It takes a call only if that has the signature, and arrays just like those, of one
that has passed the general path, and leaves any other call to that path. Nothing of the user's goes into its source:
every value is a constant in its namespace.
"""

from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache, partial
from types import CodeType
from typing import Any, cast

import numpy as np

from kernelcache.events.counters import Counters
from kernelcache.jitting import layouts
from kernelcache.jitting.calls import Call
from kernelcache.jitting.devices.cpu import CPU
from kernelcache.jitting.runner import Runner
from kernelcache.jitting.state.rule import WatchedTrace
from kernelcache.jitting.tracing import objects, trees
from kernelcache.jitting.tracing.libraries import library_of_array
from kernelcache.jitting.tracing.trace import ArrayResult, NumberResult, aliases_among

Shortcut = Callable[[tuple[Any, ...], dict[str, Any]], Any]
Tokens = Iterator[tuple[Any, ...]]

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
        # Runs the first shortcut that fits these arranged arguments. Returns MISS, having run nothing, if none fits.
        self.run: Shortcut = _none_yet

    def add(
        self, call: Call, watched: WatchedTrace, layout: layouts.Layout, runner: Runner, counters: Counters
    ) -> None:
        """Generates and keeps a shortcut for a call that has passed the general path's checks."""
        _array_types.update(map(type, call.arrays))
        shape = call.args[0].shape if call.args and type(call.args[0]) in _array_types else None
        shortcuts = (_Writer(call, watched, layout, runner).shortcut(counters), *(self._table.get(shape) or ()))
        if len(self._table) >= _SHAPES and shape not in self._table:
            self._table = {}
        self._table[shape] = shortcuts[:_FOR_ONE_SHAPE]
        is_alone = len(self._table) == len(shortcuts) == 1
        self.run = shortcuts[0] if is_alone else _searching(self._table)


def _none_yet(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    return MISS


def _searching(table: dict[Hashable, tuple[Shortcut, ...]]) -> Shortcut:
    def search(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            shortcuts = table.get(args[0].shape if args and type(args[0]) in _array_types else None, ())
        except RuntimeError:
            # A nested tensor has no shape.
            return MISS
        for shortcut in shortcuts:
            if (result := shortcut(args, kwargs)) is not MISS:
                return result
        return MISS

    return search


def _static_key_of(value: Any) -> Hashable:
    """Returns the key of a static value. No array and no container has the key of one."""
    if type(value) is trees.Static:
        return trees.static_key(value.value)
    return trees.attribute_key(value)


class _Writer:
    """Generates one shortcut. In its source, bN is a buffer, hN a value of the host program and kN a constant."""

    def __init__(self, call: Call, watched: WatchedTrace, layout: layouts.Layout, runner: Runner) -> None:
        self.call, self.layout, self.runner = call, layout, runner
        self.trace, self.reads, self.aliases = watched
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {"MISS": MISS}
        # The name of each buffer and host value that has one so far.
        self.buffers: dict[int, str] = {}
        self.values: dict[int, str] = {}
        # The name and the class of each plain object.
        self.objects: list[tuple[str, type]] = []

    def shortcut(self, counters: Counters) -> Shortcut:
        """Writes and compiles the function, which checks the arguments, counts its hits and runs the plan."""
        self._check_arguments()
        self._check_arrays()
        self._check_state()
        for slot, function, slots in self.trace.graph.host.steps:
            self.lines.append(f"h{slot} = {self._applied(function, slots)}")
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

    def _applied(self, function: Callable[..., Any], slots: tuple[int, ...]) -> str:
        operands = ", ".join(map(self._value, slots))
        if function in (np.float32, np.float64) and type(self.trace.graph.host.examples[slots[0]]) is float:
            # The same conversion in a quarter of the time, as it makes no array on the way.
            return f"{self._constant(function(1))} * {operands}"
        return f"{self._constant(function)}({operands})"

    def _require(self, *conditions: str) -> None:
        self.lines.append(f"if not ({' and '.join(conditions)}): return MISS")

    def _check_arguments(self) -> None:
        """Writes the checks that the call has the signature which the general path gave this one."""
        tokens = (token for token in cast(Tokens, self.call.signature) if token[0] != "keyword")
        self._items("args", len(self.call.args), tokens)
        self._items("kwargs", tuple(self.call.kwargs), tokens)
        if len({kind for _, kind in self.objects}) < len(self.objects):
            ids = ", ".join(f"id({name})" for name, _ in self.objects)
            self._require(f"len({{{ids}}}) == {len(self.objects)}")
        if self.reads.reached:
            self._require(*(f"id({name}) not in {self._constant(self.reads.reached)}" for name, _ in self.objects))

    def _items(self, name: str, contents: int | tuple[Hashable, ...], tokens: Tokens) -> None:
        """Writes the checks of a sequence of this length, or of a dict with these keys, and then of its items."""
        if not contents:
            self._require(f"not {name}")
            return
        if isinstance(contents, int):
            self._require(f"len({name}) == {contents}")
            count, source = contents, name
        else:
            all_text = all(type(key) is str for key in contents)
            keys = name if all_text else f"map({self._constant(trees.static_key)}, {name})"
            self._require(f"tuple({keys}) in {self._constant({contents})}")
            count, source = len(contents), f"{name}.values()"
        names = [f"a{len(self.lines)}_{at}" for at in range(count)]
        self.lines.append(f"{', '.join(names)}, = {source}")
        for item in names:
            self._argument(item, tokens)

    def _argument(self, name: str, tokens: Tokens) -> None:
        match next(tokens):
            case ("array", *_):
                self.buffers[len(self.buffers)] = name
            case ("number", kind):
                self._require(f"type({name}) is {self._constant(kind)}")
                self.values[len(self.values)] = name
            case ("static", (kind, value)) if kind in (int, bool, type(None)) and self.objects:
                quick = f"type({name}) is {self._constant(kind)} and {name} == {self._constant(value)}"
                self._require(f"{quick} or {self._constant(_static_key_of)}({name}) == {self._constant((kind, value))}")
            case ("static", key):
                # A set compares as the table of signatures does: by the hash that it had then, and only then by ==.
                self._require(f"{self._constant(_static_key_of)}({name}) in {self._constant({key})}")
            case ("container", kind, contents):
                self._require(f"type({name}) is {self._constant(kind)}")
                if not issubclass(kind, tuple | list | dict):
                    self.objects.append((name, kind))
                    self.lines.append(f"{name}_own = {self._constant(objects.attributes_of)}({name})")
                    name += "_own"
                self._items(name, contents, tokens)
            case ("again", position):
                self._require(f"{name} is {self.objects[position][0]}")
            case unknown:
                raise AssertionError(f"a shortcut cannot check {unknown}")

    def _check_arrays(self) -> None:
        """Writes the checks that each array is like this call's, and that the same ones overlap."""
        arrays, names, device = self.call.arrays, list(self.buffers.values()), self.runner.device
        written, extents = self.layout.written, self.layout.extents
        shared = layouts.overlapping(list(map(device.address, arrays)), extents, written) if written else ()
        by_sorting = bool(shared) or len(written) * len(extents) > _PAIRS
        overlaps = layouts.overlap_ranges(extents, written) if written and not by_sorting else []
        address = self._constant(device.address)
        if device is CPU and CPU.builtins:
            # The C holds only their addresses.
            self._constant([(type(array), array.dtype) for array in arrays])
            self._require(f"{self._constant(CPU.builtins.matcher(arrays, overlaps))}({', '.join(names)})")
        else:
            for index, (name, array) in enumerate(zip(names, arrays)):
                guards = library_of_array(array).guards(name, array, index in written, self._constant)
                self._require(f"type({name}) is {self._constant(type(array))}", *guards)
            if overlaps:
                self.lines += [f"at{index} = {address}({name})" for index, name in enumerate(names)]
            for one, other, low, high in overlaps:
                self._require(f"not {self._constant(low)} < at{one} - at{other} < {self._constant(high)}")
        if by_sorting:
            find = self._constant(partial(layouts.overlapping, extents=extents, written=written))
            self._require(f"{find}(list(map({address}, ({', '.join(names)},)))) == {self._constant(shared)}")

    def _check_state(self) -> None:
        """Writes the check that all is as the trace found it. A value that is equal but new takes the slower way."""
        if self.aliases is not None and len(self.call.arrays) > 1:
            arrays = ", ".join(self.buffers.values())
            self._require(f"{self._constant(aliases_among)}(({arrays})) == {self._constant(self.aliases)}")
        if conditions := self.reads.conditions(self._constant):
            changed = f"{self._constant(self.reads.needs_work)}()"
            self.lines += [
                "try:",
                f"    if not ({' and '.join(conditions)}) and {changed}: return MISS",
                "except (LookupError, AttributeError, ValueError): return MISS",
            ]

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
