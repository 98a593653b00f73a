"""Puts the cache behind FxGraphCache and AOTAutogradCache. Each function here wraps one of theirs.

A hit is written to torch's own folder, and torch loads it from there. The cache itself unpickles nothing.
"""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from kernelcache.entries.entry import Entry
from kernelcache.errors import Cause, LoadError, Uncacheable
from kernelcache.integrations.inductor import (
    describing,
    own_folder,
    rehearsal,
    retaining,
    slimming,
    torch_state,
    workers,
)
from kernelcache.integrations.inductor.graph_lookup import AutogradLookup, FxLookup, GraphLookup
from kernelcache.integrations.inductor.proof import compiles
from kernelcache.integrations.inductor.torch_state import ADAPTER
from kernelcache.support.job_signals import passed_on

Original = Callable[..., Any]
# An AOTAutograd entry is saved just after its last graph, and has two.
_RECENT_GRAPHS = 2


class _ThreadState(threading.local):
    """What one wrapper tells another that torch calls further down."""

    def __init__(self) -> None:
        # The lookup that torch is about to make.
        self.announced: GraphLookup | None = None
        # Gives the lines of the AOTAutograd key that is being made.
        self.autograd_lines: Callable[[], list[str]] | None = None
        # The AOTAutograd entry that was last looked up, which has hit or is being traced.
        self.autograd: AutogradLookup | None = None
        # The FX graphs that were last looked up. The last may be compiling.
        self.graphs: deque[FxLookup] = deque(maxlen=_RECENT_GRAPHS)
        # The module of the last of them, if it could not be proven.
        self.unproven: weakref.ref[Any] | None = None


_thread = _ThreadState()
# The AOTAutograd misses that torch has yet to save. It does so after the first backward pass, maybe on another thread.
_unsaved: list[AutogradLookup] = []


def has_stepped_down(gm: Any) -> bool:
    """Whether torch has just looked up a graph that could not be proven."""
    return _thread.unproven is not None and _thread.unproven() is gm


def is_tracing_proven() -> bool:
    """Whether AOTAutograd is at work on an entry whose inputs are all known."""
    return bool(_thread.autograd and not _thread.autograd.doubt)


def prepare_graph_key(original: Original, gm: Any, example_inputs: Any, fx_kwargs: Any, *rest: Any, **more: Any) -> Any:
    """Announces the lookup of an FX graph, or counts one that torch refuses to cache."""
    result = original(gm, example_inputs, fx_kwargs, *rest, **more)
    with ADAPTER.guard():
        key, lines = result[0] or ("", [])
        if _thread.autograd:
            _thread.autograd.stop_clock()
        lookup = _started(FxLookup(key, lines, is_backward=fx_kwargs.get("is_backward", False)))
        if not key:
            lookup.step_down(_refusal(result[1].get("cache_bypass_reason")))
        elif not ADAPTER.is_closed:
            lookup.prove(gm, example_inputs)
            _thread.unproven = weakref.ref(gm) if lookup.doubt else None
            _thread.announced = lookup
            _thread.graphs.append(lookup)
            # An entry names only the graphs that torch has looked up.
            if _thread.autograd and not compiles.is_after_its_passes():
                _thread.autograd.graphs.append(lookup)
    return result


@passed_on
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
    """Announces the lookup of a graph that an AOTAutograd entry names. No key is prepared for that."""
    with ADAPTER.guard():
        if evaluate_guards is not None:
            _thread.announced = None
            if _thread.autograd and (proof_id := _thread.autograd.proof_of_graph(key)):
                _thread.announced = _started(FxLookup(key, debug_lines, is_backward=is_backward, proof_id=proof_id))
    named = key, debug_lines, example_inputs, local, remote_cache, is_backward, constants, evaluate_guards
    with workers.loading_a_graph():
        return original(*named, *rest, **more)


@passed_on
def load_autograd(original: Original, *arguments: Any, **options: Any) -> Any:
    """Keeps the job's timeouts from torch, which would take one for a reason not to cache, and compile on."""
    return original(*arguments, **options)


def prepare_autograd_key(original: Original, module: Any, inputs: Any, /, *rest: Any, **more: Any) -> Any:
    """Announces the lookup of an AOTAutograd entry, or counts one that torch refuses to cache."""
    _thread.autograd_lines = _thread.autograd = None
    try:
        result = original(module, inputs, *rest, **more)
    except Exception as refusal:
        with ADAPTER.guard():
            AutogradLookup("", list).step_down(_refusal(refusal))
        raise
    with ADAPTER.guard():
        key, lines = result
        lookup, _thread.autograd_lines = AutogradLookup(key, _thread.autograd_lines or lines.copy), None
        if not ADAPTER.is_closed:
            lookup.prove(module, inputs)
            _thread.announced = lookup
    return result


def note_autograd_lines(original: Original, pickler: Any, details: Any, *rest: Any, **more: Any) -> Any:
    """Keeps a way to get the lines that torch makes only when it logs them."""
    _thread.autograd_lines = lambda: pickler.debug_lines(details)
    return original(pickler, details, *rest, **more)


def find_entry(
    original: Original, cls: Any, key: str, local: bool, remote_cache: Any, evaluate_guards: Any, hints: Any
) -> Any:
    """Looks in the cache, and then among what the job has loaded."""

    def find_among(may_load: Callable[[bytes], bool] | None, *, in_folder: bool = local, remote: Any = None) -> Any:
        return own_folder.found_by(lambda: original(cls, key, in_folder, remote, evaluate_guards, hints), may_load)

    lookup, _thread.announced = _thread.announced, None
    if lookup is not None and lookup.key == key:
        with ADAPTER.guard():
            if local:
                return _find(lookup, cls, find_among, evaluate_guards, hints)
            ADAPTER.bypass(lookup.name, Uncacheable("torch's local cache of graphs is turned off", Cause.TURNED_OFF))
    # The job names the key itself, as CompiledArtifact.load does, or the adapter has stepped aside.
    return find_among(None if ADAPTER.is_closed else own_folder.loaded_by_job(key), remote=remote_cache)


@passed_on
def save_graph(original: Original, key: str, compiled_graph: Any, *rest: Any, **more: Any) -> None:
    """Publishes the FX graph that torch saves."""
    lookup = next((each for each in reversed(_thread.graphs) if each.key == key and each.is_compiling), None)
    with ADAPTER.guard():
        if lookup and not lookup.doubt:
            slimming.drop_stages(compiled_graph)
    pickled = _written_by(lambda: original(key, compiled_graph, *rest, **more), lookup)
    with ADAPTER.guard():
        if lookup:
            lookup.finish(compiled_graph, pickled)


@passed_on
def save_autograd(original: Original, key: str, entry: Any, *rest: Any, **more: Any) -> None:
    """Publishes the AOTAutograd entry that torch saves."""
    lookup = None
    with ADAPTER.guard():
        lookup = next((each for each in list(_unsaved) if each.key == key and each.has_traced(entry)), None)
    pickled = _written_by(lambda: original(key, entry, *rest, **more), lookup)
    with ADAPTER.guard():
        if lookup:
            _unsaved.remove(lookup)
            lookup.finish(entry, pickled, list(_thread.graphs))


def _find(lookup: GraphLookup, cls: Any, find_among: Original, evaluate_guards: Any, hints: Any) -> Any:
    lookup.is_in_torchs_folder = os.path.isdir(cls._get_tmp_dir_for_key(lookup.key))

    def load(entry: Entry) -> Any:
        own_folder.written_by(lambda: cls._write_to_local_cache(lookup.key, entry.binary))
        if (found := find_among(entry.binary.__eq__))[0] is None:
            raise LoadError("torch could not load it")
        return found

    claim = lookup.look(evaluate_guards, hints, load)
    if claim and claim.entry:
        lookup.hit(claim.entry)
        if isinstance(lookup, AutogradLookup):
            retaining.allow_in(claim.loaded[0])
        _follow(lookup)
        return claim.loaded
    may_load = None if lookup.is_by_key else own_folder.loaded_by_job(lookup.key)
    found = find_among(may_load, in_folder=may_load is not None)
    if found[0] is not None:
        ADAPTER.bypass(lookup.name, Uncacheable("the job has loaded it itself", Cause.LIBRARY_HAD_IT))
    elif not lookup.is_by_key:
        lookup.miss()
        _follow(lookup)
    elif _thread.autograd:
        _thread.autograd.lose_graph()
        _follow(_thread.autograd)
    return found


def _follow(lookup: GraphLookup) -> None:
    """Keeps an AOTAutograd lookup at hand while its graphs are loaded or compiled."""
    if not isinstance(lookup, AutogradLookup):
        return

    def at_end() -> None:
        _thread.autograd = None
        if lookup in _unsaved and not lookup.end_tracing():
            _unsaved.remove(lookup)

    if compile := compiles.current():
        _thread.autograd = lookup
        compile.at_end.append(at_end)
        if lookup.is_compiling:
            _unsaved.append(lookup)


def _started(lookup: FxLookup) -> FxLookup:
    describing.current_graph.set(lookup.name)
    # That leaves the name for the compile workers, before they are given this graph's kernels.
    torch_state.gpu_model()
    return lookup


def _refusal(torchs_reason: object) -> Uncacheable:
    return Uncacheable(f"torch does not cache it: {' '.join(str(torchs_reason).split())}", Cause.UNSUPPORTED)


def _written_by(save: Callable[[], None], lookup: GraphLookup | None) -> bytes | None:
    """Returns what torch writes. Of an unproven graph its folder keeps one copy, and not one for each run."""
    # Torch would also give it to Mega-Cache, whose file the job may save for real nodes.
    if rehearsal.doubt():
        return None
    return own_folder.written_by(save, is_to_keep=not (lookup and lookup.doubt and lookup.is_in_torchs_folder))
