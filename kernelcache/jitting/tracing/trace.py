"""Runs a function on traced values and keeps the graph that it makes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelcache.errors import TraceError
from kernelcache.jitting.tracing import blame, conversions, objects, trees
from kernelcache.jitting.tracing import functions as functions  # Importing it fills the tracer's tables.
from kernelcache.jitting.tracing import operators as operators
from kernelcache.jitting.tracing.constants import add_constant
from kernelcache.jitting.tracing.dtypes import supported
from kernelcache.jitting.tracing.libraries import SPECS, library_of, subclass_advice
from kernelcache.jitting.tracing.nodes import Graph, tracing
from kernelcache.jitting.tracing.operands import Number
from kernelcache.jitting.tracing.tracer import Traced, TracedArray, TracedNumber, operand

# For each array argument, the position of the first that is the same object. Empty if all are distinct.
Aliases = tuple[int, ...]

CHANGED_ARGUMENT = "the function replaced, added or removed"


class ArrayResult:
    """Stands for a returned array, by its position among the graph's outputs."""

    __slots__ = ("is_scalar", "position")

    def __init__(self, position: int, is_scalar: bool) -> None:
        self.position = position
        self.is_scalar = is_scalar


class NumberResult:
    """Stands for a returned number, by its slot in the host program."""

    __slots__ = ("slot",)

    def __init__(self, slot: int) -> None:
        self.slot = slot


class Trace(NamedTuple):
    """A traced function's graph, and the structure of what it returned."""

    graph: Graph
    # What the function returned, with an ArrayResult or a NumberResult for each traced value.
    results: Any


def aliases_among(arrays: Sequence[Any]) -> Aliases:
    """Returns which of a call's arrays are one object. A Spec that is given twice stands for two arrays."""
    if len(set(map(id, arrays))) == len(arrays):
        return ()
    first: dict[int, int] = {}
    found = [first.setdefault(id(each), at) if library_of(each) is not SPECS else at for at, each in enumerate(arrays)]
    return () if found == list(range(len(found))) else tuple(found)


def trace(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    names: Sequence[str],
    aliases: Aliases = (),
    snapshots: trees.Snapshots | None = None,
) -> Trace:
    """Calls `function` on traced stand-ins for its arguments, and returns what it recorded.

    `names` labels the positional arguments. Raises TraceError if the function does what cannot be traced.
    """
    try:
        return conversions.with_traced_conversions(
            lambda: _trace(function, args, kwargs, names, snapshots or {}, aliases)
        )
    except Exception as error:
        if trace_error := blame.as_trace_error(error):
            raise trace_error.with_traceback(error.__traceback__) from None
        raise


def _trace(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    names: Sequence[str],
    snapshots: trees.Snapshots,
    aliases: Aliases,
) -> Trace:
    graph = tracing.graph = Graph()
    arrays: list[TracedArray] = []

    def stand_in(leaf: Any, path: str) -> Any:
        made = _argument(graph, leaf, path)
        if type(made) is not TracedArray or not aliases:
            return made
        arrays.append(made)
        return arrays[aliases[len(arrays) - 1]]

    try:
        labels = [*names[: len(args)], *(f"args[{at}]" for at in range(len(names), len(args))), *kwargs]
        leaves, copies = trees.map_arguments(list(zip(labels, (*args, *kwargs.values()))), snapshots, stand_in)
        kept: list[Any] = []
        contents = [_contents(value, kept) for value in leaves]
        attributes = [_attributes(copy, kept) for copy in copies.values()]
        given = list(map(trees.unmarked, leaves))
        returned = function(*given[: len(args)], **dict(zip(kwargs, given[len(args) :])))
        for label, value, before in zip(labels, leaves, contents):
            if _contents(value, kept) != before:
                raise TraceError(
                    f"{CHANGED_ARGUMENT} an item of `{label}`, which later calls would not do; "
                    "update arrays in place (x[...] = y), or return the new value"
                )
        for (path, copy), found in zip(copies.items(), attributes):
            _check_unchanged(copy, path, found, _attributes(copy, kept))
        return Trace(graph, trees.map_leaves(returned, lambda leaf, _: _result(graph, leaf)))
    finally:
        tracing.graph = None


def constant(array: Any) -> Any:
    """Freezes an array that is not an argument: the function keeps the values it had when it was traced.

    Outside a trace it returns the array as it is, so the function also runs without `jit`.
    """
    graph = tracing.graph
    if graph is None or isinstance(array, Traced):
        return array
    if library := library_of(array):
        values = library.to_host(array)
    elif advice := subclass_advice(array):
        raise TraceError(f"a {type(array).__name__} cannot be a constant; {advice}")
    else:
        values = np.asarray(array)
    frozen = TracedArray(graph, add_constant(graph, values), read_only="a kc.constant")
    frozen.is_tuple = isinstance(array, tuple)
    return frozen


def keep_constant(frozen: TracedArray) -> None:
    """Moves a `constant` that a function has kept from an earlier trace into the one that is being made."""
    graph = tracing.graph
    if graph is not None and frozen.graph is not graph:
        frozen.graph, frozen.node = graph, add_constant(graph, frozen.graph.constants[frozen.node.attr])


def _argument(graph: Graph, value: Any, path: str) -> Any:
    if trees.is_number(value):
        return TracedNumber(graph, Number(graph.host.argument(value), value, False))
    if (library := library_of(value)) is None:
        return value
    shape, dtype = library.describe(value)
    try:
        node = graph.add("input", (), shape, supported(dtype), len(graph.inputs))
    except TraceError as error:
        raise TraceError(f"argument `{path}`: {error}") from None
    graph.inputs.append(node)
    graph.input_names.append(path)
    return TracedArray(graph, node)


def _contents(value: Any, kept: list[Any]) -> object:
    """Returns an argument's contents in a form that shows whether the function changed them.

    `kept` holds on to the objects, so that no id is reused.
    """

    def identity(leaf: Any, _: str) -> int:
        kept.append(leaf)
        return id(leaf)

    return trees.static_key(value.value) if isinstance(value, trees.Static) else trees.map_leaves(value, identity)


def _attributes(copy: Any, kept: list[Any]) -> dict[str, object]:
    """Returns the `_contents` of each attribute of an object, in a form that also shows the order of a dict."""
    found = {**objects.attributes_of(copy), "__class__": type(copy)}
    return {name: trees.static_key(_contents(value, kept)) for name, value in found.items()}


def _check_unchanged(copy: Any, path: str, before: dict[str, object], after: dict[str, object]) -> None:
    """Raises TraceError if the function has set an attribute of its copy of an object, or an item in one."""
    for name in before | after:
        if before.get(name) == after.get(name):
            continue
        if name not in before and isinstance(getattr(type(copy), name, None), functools.cached_property):
            instead = "read that cached_property once before the call"
        else:
            instead = (
                "make each array beforehand and update it in place (x[...] = y, x += y), "
                "or return the new value and set it outside"
            )
        raise TraceError(
            f"{CHANGED_ARGUMENT} `{path}.{name}`, or an item of it, which later calls would not do; {instead}"
        )


def _result(graph: Graph, value: Any) -> Any:
    if isinstance(value, TracedArray | TracedNumber):
        value.graph.check_active()
        if isinstance(value, TracedNumber):
            return NumberResult(value.number.slot)
        graph.outputs.append(value.node)
        return ArrayResult(len(graph.outputs) - 1, value.is_scalar)
    if trees.is_number(value) or isinstance(value, trees.STATIC_TYPES):
        return value
    if trees.is_array(value):
        operand(graph, value)
    raise TraceError(
        f"a {type(value).__name__} cannot be returned; return arrays and numbers, alone or in tuples, lists and dicts"
    )
