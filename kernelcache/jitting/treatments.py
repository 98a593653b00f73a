"""Learns what can be traced in a function's object arguments, and what it must get as it is.

An object has no `static=` to tell a size from a learning rate. So floats are traced if the function lets them, and any
other number is static until it changes. A trace that fails with a traced number is made again with its value.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from kernelcache.errors import TraceError
from kernelcache.jitting.calls import Call, Parameters
from kernelcache.jitting.state.rule import ReachedTwice, WatchedTrace
from kernelcache.jitting.tracing import blame
from kernelcache.jitting.tracing.trees import Flat, Treatment, is_float

Tracer = Callable[[Call], WatchedTrace]


class Attempt(NamedTuple):
    """A way to read a call, the call as it is then, and its trace."""

    parameters: Parameters
    call: Call
    traced: WatchedTrace


class Treatments:
    """What one function's calls have shown about its objects' numbers, each named as in `Adam.rate`."""

    def __init__(self) -> None:
        self._last_seen: dict[str, list[Hashable]] = {}
        # The numbers that have changed, and cannot be traced.
        self._needed: set[str] = set()

    def attempt(self, parameters: Parameters, call: Call, trace: Tracer, on_retrace: Callable[[str], None]) -> Attempt:
        """Traces a call with as many of the changing numbers traced as can be. Raises any error that has another cause.

        `on_retrace` is told of a number that has changed again and must stay static.
        """
        best = self._best_attempt(parameters, call, trace, on_retrace)
        self._last_seen = best.call.static_numbers
        return best

    def _best_attempt(
        self, parameters: Parameters, call: Call, trace: Tracer, on_retrace: Callable[[str], None]
    ) -> Attempt:
        before = self._last_seen
        changed = {name for name, keys in call.static_numbers.items() if before.get(name, keys) != keys}
        if changed & self._needed:
            on_retrace(f"`{min(changed & self._needed)}`")
        wanted = parameters.treatment.traced.union(changed) - self._needed
        hoped = parameters.treatment._replace(traced=wanted)
        attempt = partial(_attempt, parameters, call, trace)
        if _traces_numbers(parameters.treating(hoped), call):
            with suppress(Exception):
                return attempt(hoped)
            hoped = hoped._replace(traces_floats=False, traced=frozenset())
        best = attempt(hoped)
        for name in sorted(wanted - hoped.traced):
            so_far = best.parameters.treatment
            try:
                best = attempt(so_far._replace(traced=so_far.traced | {name}))
            except Exception:
                self._needed.add(name)
        return best


def _attempt(parameters: Parameters, call: Call, trace: Tracer, treatment: Treatment) -> Attempt:
    """Traces a call under this treatment, to which it adds the objects that the function must get as they are."""
    while True:
        parameters = parameters.treating(treatment)
        call = parameters.read_again(call)
        try:
            traced = trace(call)
        except ReachedTwice as error:
            (flat := Flat(treatment, call.objects)).add(error.original)
            if flat.arrays:
                raise blame.located(str(error), blame.current_line()) from None
            treatment = treatment._replace(kept={**treatment.kept, id(error.original): error.original})
            continue
        graph = traced.trace.graph
        if graph.has_seen_stand_in and _traces_numbers(parameters, call):
            raise TraceError("the function may do something else with a traced number than with a real one")
        if gathers := _gathers_in(traced):
            static = _all_static(parameters, call)
            if _integers(call) > _integers(static) and gathers > _gathers_in(trace(static)):
                raise TraceError("a traced index would give a copy where NumPy gives a view")
        return Attempt(parameters, call, traced)


def _all_static(parameters: Parameters, call: Call) -> Call:
    return parameters.treating(Treatment(False, kept=parameters.treatment.kept)).read_again(call)


def _traces_numbers(parameters: Parameters, call: Call) -> bool:
    return len(parameters.read_again(call).numbers) > len(_all_static(parameters, call).numbers)


def _gathers_in(traced: WatchedTrace) -> int:
    graph = traced.trace.graph
    return sum(graph.nodes[index].op == "gather" for index in graph.lines)


def _integers(call: Call) -> int:
    return sum(not is_float(number) for number in call.numbers)
