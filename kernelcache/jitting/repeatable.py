"""Refuses a function whose later calls would not do what its trace did, as when it counts them or draws at random.

Most functions change nothing outside themselves, and are traced once. Any other is traced again. That tells state which
is carried from call to call from a value that is only saved, or is read later in the same call.
"""

import sys
from collections.abc import Callable
from typing import Any

from kernelcache.errors import TraceError
from kernelcache.jitting.planning.packing import planning_inputs
from kernelcache.jitting.state import Change, Items, State
from kernelcache.jitting.tracing import blame
from kernelcache.jitting.tracing.constants import content_key
from kernelcache.jitting.tracing.nodes import Graph
from kernelcache.jitting.tracing.trace import ArrayResult, NumberResult, Trace, traced_values_in
from kernelcache.jitting.tracing.tracer import TracedArray
from kernelcache.jitting.tracing.trees import map_leaves

# A draw may decide only a branch, which a second trace can take again by chance.
_TRACES_AFTER_A_DRAW = 32
_DRAWS = (
    "the function draws random numbers, which would be the same at every call; "
    "make the random draws outside it, and pass them in as arguments"
)


def trace_repeatably(trace: Callable[[], Trace], roots: dict[str, Any]) -> Trace:
    """Returns `trace()`, or raises TraceError if the function that it traces would act otherwise at a later call.

    `roots` names the function and its static arguments, from which its state is reached.
    """
    state = State(roots)
    at_start, generators = state.snapshot(), state.generator_states()
    try:
        first = trace()
    except TraceError as error:
        draws = state.may_draw_unseen or state.generator_states() != generators
        if draws and "neither an argument nor" in str(error):
            raise TraceError(_DRAWS + blame.location_in(error)).with_traceback(error.__traceback__) from None
        raise
    changes, drew = state.changes(at_start, state.snapshot()), state.generator_states() != generators
    if not (changes or drew or state.may_draw_unseen or state.may_advance_iterator or _has_escaped(first)):
        return first
    # A constant that is kept for later calls is as good as a new one, but only its own trace could use it.
    _undo([change for change in changes if _keeps_constants(change)])
    after_first = state.snapshot()
    cause = _find_difference(trace, first, _TRACES_AFTER_A_DRAW if drew else 1)
    if cause is None:
        # What the function does on the side, such as counting its traces, is to happen once.
        repeated = {(id(change.holder), change.key) for change in changes}
        _undo(
            [each for each in state.changes(after_first, state.snapshot()) if (id(each.holder), each.key) in repeated]
        )
        return first
    _undo(changes)
    if drew or (state.may_draw_unseen and not changes):
        raise blame.located(_DRAWS, blame.current_line())
    names = ", ".join(dict.fromkeys(f"`{change.holder.label(change.key)}`" for change in changes[:3]))
    carried = (
        f"state is carried from call to call{names and f' in {names}'}, but a jitted function runs only when it is "
        "traced; pass the state as an argument, and update it in place (x += y) or return its new value"
    )
    if location := blame.location_in(cause):
        raise TraceError(carried + location)
    raise blame.located(carried, blame.current_line())


def _find_difference(trace: Callable[[], Trace], first: Trace, times: int) -> Exception | None:
    """Traces again, and returns an error if that fails or records something else."""
    wanted = _fingerprint(first)
    for _ in range(times):
        try:
            if _fingerprint(trace()) != wanted:
                return TraceError("the traces differ")
        except Exception as error:
            return error
    return None


def _fingerprint(trace: Trace) -> tuple[object, ...]:
    def plain(leaf: Any, _: str) -> object:
        if type(leaf) is ArrayResult:
            return "array", leaf.position
        return ("number", leaf.slot) if type(leaf) is NumberResult else leaf

    graph = trace.graph
    steps = [(slot, getattr(function, "__name__", ""), slots) for slot, function, slots in graph.host.steps]
    # As text, in which a NaN equals itself.
    text = repr((planning_inputs(graph, ()), graph.host.examples, steps, map_leaves(trace.results, plain)))
    return text, *map(content_key, graph.constants)


def _has_escaped(trace: Trace) -> bool:
    """Whether a traced value is still held, wherever that may be. Each one refers to its graph."""
    alone = Trace(Graph(), None)
    return sys.getrefcount(trace.graph) > sys.getrefcount(alone.graph)


def _keeps_constants(change: Change) -> bool:
    kept = _traced_values(change)
    return bool(kept) and all(type(each) is TracedArray and each.node.op == "constant" for each in kept)


def _traced_values(change: Change) -> list[Any]:
    return traced_values_in(list(change.after) if type(change.after) is Items else change.after)


def _undo(changes: list[Change]) -> None:
    for change in changes:
        if not change.holder.is_remote or _traced_values(change):
            change.undo()
