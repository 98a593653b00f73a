"""Puts the cache behind FxGraphCache and AOTAutogradCache. Each function here wraps one of theirs.

A hit is written to torch's own folder, and torch loads it from there. The cache itself unpickles nothing.
"""

import threading
from collections.abc import Callable, Iterator
from typing import Any

from kernelcache.cache.client import client_of
from kernelcache.events import recording
from kernelcache.integrations.common import faults_reported
from kernelcache.integrations.inductor import conditions, describing, torch_state, unshareable
from kernelcache.integrations.inductor.graph_lookup import AUTOGRAD, BACKWARD, FORWARD, GraphLookup
from kernelcache.integrations.inductor.torch_state import ORIGIN

Original = Callable[..., Any]


class _ThreadState(threading.local):
    """What one wrapper tells another that torch calls further down."""

    # The lookup that torch is about to make.
    announced: GraphLookup | None = None
    # Gives the lines of the AOTAutograd key that is being made.
    autograd_lines: Callable[[], list[str]] | None = None
    # The AOTAutograd miss that is being traced.
    tracing: GraphLookup | None = None
    # Which pickles in torch's folder it may load.
    may_load: Callable[[bytes], bool] | None = None
    # What torch has written during a save.
    written: list[bytes] | None = None


_thread = _ThreadState()
# The misses that torch has yet to save, by its key. A backward pass may save one on another thread.
_unsaved: dict[str, GraphLookup] = {}


def prepare_graph_key(original: Original, gm: Any, example_inputs: Any, fx_kwargs: Any, *rest: Any, **more: Any) -> Any:
    """Counts a graph that torch refuses to cache."""
    result = original(gm, example_inputs, fx_kwargs, *rest, **more)
    with faults_reported(ORIGIN):
        lookup = _start_graph("", fx_kwargs.get("is_backward", False), list)
        if result[0] is None:
            lookup.bypass(f"torch does not cache it: {result[1].get('cache_bypass_reason')}")
    return result


def load_graph(
    original: Original,
    key: str,
    debug_lines: list[str],
    example_inputs: Any,
    local: bool,
    remote_cache: Any,
    is_backward: bool,
    constants: Any,
    evaluate_guards: Any = None,
    *rest: Any,
    **more: Any,
) -> Any:
    """Announces the lookup of an FX graph."""
    with faults_reported(ORIGIN):
        _thread.announced = _start_graph(key, is_backward, lambda: debug_lines, is_by_key=evaluate_guards is not None)
    return original(
        key, debug_lines, example_inputs, local, remote_cache, is_backward, constants, evaluate_guards, *rest, **more
    )


def prepare_autograd_key(original: Original, module: Any, inputs: Any, /, *rest: Any, **more: Any) -> Any:
    """Announces the lookup of an AOTAutograd entry, or counts one that torch refuses to cache."""
    _thread.autograd_lines = None
    try:
        result = original(module, inputs, *rest, **more)
    except Exception as refusal:
        with faults_reported(ORIGIN):
            GraphLookup("", AUTOGRAD, list).bypass(f"torch does not cache it: {refusal}")
        raise
    with faults_reported(ORIGIN):
        key, lines = result
        lookup = GraphLookup(key, AUTOGRAD, _thread.autograd_lines or lines.copy)
        lookup.bypass_reason = unshareable.of_traced_module(module, inputs)
        _thread.announced, _thread.autograd_lines = lookup, None
    return result


def note_autograd_lines(original: Original, pickler: Any, details: Any, *rest: Any, **more: Any) -> Any:
    """Keeps a way to get the lines that torch makes only when it logs them."""
    _thread.autograd_lines = lambda: pickler.debug_lines(details)
    return original(pickler, details, *rest, **more)


def find_entry(
    original: Original, cls: Any, key: str, local: bool, remote_cache: Any, evaluate_guards: Any, hints: Any
) -> Any:
    """Looks in the cache, and then lets torch look in its own."""

    def find_among(may_load: Callable[[bytes], bool] | None, remote: Any) -> Any:
        _thread.may_load = may_load
        try:
            return original(cls, key, local, remote, evaluate_guards, hints)
        finally:
            _thread.may_load = None

    lookup, _thread.announced = _thread.announced, None
    if lookup is None or lookup.key != key:
        return find_among(None, remote_cache)
    _unsaved.pop(key, None)
    with faults_reported(ORIGIN):
        if reason := lookup.bypass_reason or torch_state.collective_reason() or _switched_off(local):
            lookup.bypass(reason)
        else:
            claim = lookup.look(evaluate_guards, hints)
            while claim.entry is not None:
                cls._write_to_local_cache(key, claim.entry.binary)
                if (found := find_among(claim.entry.binary.__eq__, None))[0] is not None:
                    return found
                claim.reject("torch could not load it")
            # A recording must hold every graph, so there torch's own copy does not do.
            is_recording, unfit = recording.is_under_way(), lookup.unfit
            found = find_among(lambda pickled: not is_recording and pickled not in unfit, remote_cache)
            _after_own_lookup(lookup, is_found=found[0] is not None)
            return found
    return find_among(None, remote_cache)


def candidates(original: Original, *arguments: Any, **options: Any) -> Iterator[Any]:
    """Leaves out those of torch's stored graphs that it is not to load."""
    may_load = _thread.may_load
    return (each for each in original(*arguments, **options) if may_load is None or may_load(each[1]))


def write_entry(original: Original, key: str, content: bytes) -> None:
    """Notes what torch writes during a save. What Mega-Cache writes is of unknown origin, and is not noted."""
    original(key, content)
    if _thread.written is not None:
        _thread.written.append(content)


def save_graph(original: Original, key: str, compiled_graph: Any, *rest: Any, **more: Any) -> None:
    """Publishes the FX graph that torch saves."""
    pickled = _written_by(lambda: original(key, compiled_graph, *rest, **more))
    with faults_reported(ORIGIN):
        if lookup := _unsaved.pop(key, None):
            # Its Triton kernels travel inside it, so a hit spares their time too.
            lookup.stop_clock(with_waits=bool(getattr(compiled_graph._triton_bundle, "kernel_artifacts", None)))
            if pickled is None:
                lookup.bypass_for_good("torch could not save it")
            elif reason := unshareable.of_code(compiled_graph):
                lookup.bypass_for_good(reason)
            elif reason := unshareable.of_kernels(compiled_graph):
                lookup.bypass(reason)
            else:
                lookup.publish(pickled, conditions.of_graph(compiled_graph))


def save_autograd(original: Original, key: str, entry: Any, *rest: Any, **more: Any) -> None:
    """Publishes the AOTAutograd entry that torch saves."""
    pickled = _written_by(lambda: original(key, entry, *rest, **more))
    with faults_reported(ORIGIN):
        if lookup := _unsaved.pop(key, None):
            if pickled is None:
                lookup.bypass("torch could not save it")
            else:
                lookup.publish(pickled, conditions.of_autograd(entry))


def _start_graph(key: str, is_backward: bool, lines: Callable[[], list[str]], is_by_key: bool = False) -> GraphLookup:
    if _thread.tracing and not is_by_key:
        _thread.tracing.stop_clock()
        _thread.tracing = None
    lookup = GraphLookup(key, BACKWARD if is_backward else FORWARD, lines, is_by_key=is_by_key)
    describing.current_graph.set(lookup.name)
    # That leaves the name for the compile workers, before they are given this graph's kernels.
    torch_state.gpu_model()
    return lookup


def _switched_off(local: bool) -> str:
    return "" if local else "torch's local cache of graphs is turned off"


def _after_own_lookup(lookup: GraphLookup, *, is_found: bool) -> None:
    if is_found:
        # Nothing says how it was built, so it is used as torch would, and not shared.
        client_of(None).bypass(lookup.name, ORIGIN, "torch's own cache had it already")
    elif not lookup.is_by_key:
        lookup.miss()
        if lookup.claim:
            _unsaved[lookup.key] = lookup
        if lookup.kind == AUTOGRAD:
            _thread.tracing = lookup


def _written_by(save: Callable[[], None]) -> bytes | None:
    _thread.written = written = list[bytes]()
    try:
        save()
    finally:
        _thread.written = None
    return written[-1] if written else None
