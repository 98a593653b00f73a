"""One question to FxGraphCache or AOTAutogradCache, from the lookup until torch saves its answer."""

import json
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from kernelcache.cache.claim import Claim
from kernelcache.cache.query import Query
from kernelcache.entries.entry import CONTAINS, MEMO, Entry
from kernelcache.entries.key import Key
from kernelcache.errors import Cause, Uncacheable
from kernelcache.integrations.inductor import (
    comparing,
    conditions,
    contents,
    describing,
    rehearsal,
    unshareable,
    workers,
)
from kernelcache.integrations.inductor.proof.facts import Proof
from kernelcache.integrations.inductor.torch_state import ADAPTER, TOOLCHAIN
from kernelcache.support.rehearsal import refuses_graphs

_NOT_SAVED = "torch could not save it"


class GraphLookup:
    """Looks up one of torch's keys together with its proof, and publishes what is compiled for them.

    It takes no lock: ranks may meet in a collective while they compile, and one that waited would hang the others.
    """

    # Whether AOTAutograd has traced the graph.
    is_traced: bool
    is_backward = False

    def __init__(self, key: str, kind: str, lines: Callable[[], list[str]], proof_id: str = "") -> None:
        self.key = key
        self.name = f"{describing.traced_function()} ({kind})"
        # An AOTAutograd entry asks for its graphs by key. If one is missing, torch traces and asks again.
        self.is_by_key = bool(proof_id)
        self.proof: Proof | None = None
        self.proof_id = proof_id
        # Why it is left to the level below.
        self.doubt: Uncacheable | None = None
        self.is_compiling = False
        self.is_in_torchs_folder = False
        # Whether the cache has it, by a hit or by now.
        self.is_shared = False
        self._claim: Claim | None = None
        self._lines = lines
        # Only a miss needs more of them than the conditions that were not met.
        self._details: dict[str, str] = {}
        self._started = time.perf_counter(), time.thread_time()
        self._seconds: float | None = None
        self._timings_before = len(contents.timings)

    def prove(self, module: Any, inputs: Any) -> None:
        """Gathers the facts that decide its compile, or notes which of them cannot be known."""
        try:
            self.proof = Proof(module, inputs, is_traced=self.is_traced, is_backward=self.is_backward)
            self.proof_id = self.proof.id
        except Uncacheable as reason:
            self.doubt = reason.with_traceback(None)
        self._started = time.perf_counter(), time.thread_time()

    def look(
        self, evaluate_guards: Callable[[str, Any], object], sizes: Any, load: Callable[[Entry], Any]
    ) -> Claim | None:
        """Makes the first look, among the siblings, for a graph that is right for these sizes. None if unproven."""
        if self.doubt:
            return None

        def accept(entry: Entry) -> bool:
            # A hit would hide the graph's kernels from the bundle, and a node that retraces it needs them.
            if refuses_graphs():
                return False
            if differences := conditions.unmet_by_this_process(entry):
                self._details.update(differences)
                return False
            guards = conditions.guards_of(entry)
            return not guards or bool(evaluate_guards(guards, sizes))

        self._sizes = [str(each) for each in sizes]
        self._key = Key({"torch key": self.key, "proof key": self.proof_id}, toolchain=TOOLCHAIN)
        query = Query(
            self._key,
            self.name,
            details=self._details,
            accept=accept,
            load=load,
            sibling=conditions.sibling_of,
            comparable=lambda entry: comparing.parts_of(entry, self._sizes),
            includes=("inductor", "triton"),
        )
        self._claim = ADAPTER.find(query)
        return self._claim

    def hit(self, entry: Entry) -> None:
        """Notes that torch has loaded an entry."""
        self.is_shared = True
        contents.note_hit(entry)

    def miss(self) -> None:
        """Notes that torch is about to compile it."""
        self.is_compiling = True
        workers.start()
        if self.doubt:
            self.step_down(self.doubt)
        else:
            self._describe()

    def stop_clock(self, *, with_waits: bool = False) -> None:
        """Ends the compile's time. Waits for C++ are left out, since each such kernel is an entry with its own time."""
        if self._seconds is None:
            wall, own = self._started
            self._seconds = time.perf_counter() - wall if with_waits else time.thread_time() - own

    def step_down(self, reason: Uncacheable) -> None:
        """Counts it as retraced: it is compiled on every node, from parts that are cached."""
        self.doubt = reason.with_traceback(None)
        workers.start()
        ADAPTER.retrace(self.name, reason)

    def _describe(self) -> None:
        """Fills in the query's details. That cannot wait, since tracing changes the module that they describe."""
        symbolic = {"sizes": ", ".join(self._sizes)} if self._sizes else {}
        facts = self.proof.facts if self.proof else {}
        details = describing.details_of(self._lines(), facts) | symbolic | conditions.for_details() | self._details
        self._details.clear()
        self._details.update(details)

    def _publish(
        self,
        claim: Claim,
        pickled: bytes,
        needs: Mapping[str, object],
        compared: Mapping[str, bytes],
        held: Iterable[str],
    ) -> None:
        files = {conditions.FILE: json.dumps(needs, indent=1).encode(), **compared}
        # Its own time came first, and then that of its kernels or its graphs. A hit's saving is reckoned from this.
        seconds = self._seconds or 0.0
        ended = time.time() - (time.perf_counter() - self._started[0]) + seconds
        labels = {CONTAINS: stamps} if (stamps := " ".join(sorted(set(held)))) else {}
        claim.publish(Entry(self._key, pickled, files=files, labels=labels, created=ended), seconds=seconds)
        self.is_shared = True


class FxLookup(GraphLookup):
    """The lookup of a forward or a backward graph."""

    is_traced = True

    def __init__(self, key: str, lines: list[str], *, is_backward: bool, proof_id: str = "") -> None:
        super().__init__(key, "backward" if is_backward else "forward", lines.copy, proof_id)
        self.is_backward = is_backward
        # Torch puts this very list into the AOTAutograd entry that has the graph.
        self.lines = lines

    def miss(self) -> None:
        """Notes that torch is about to compile it. In strict mode that raises CacheMissError."""
        if not self.doubt and ADAPTER.cache.settings.strict and (memo := ADAPTER.find(self._memo()).entry):
            self.doubt = Uncacheable(*json.loads(memo.binary))
        super().miss()
        if self._claim and not self.doubt:
            self._claim.acquire(lock=False)
            self._timings = comparing.timings_so_far()

    def finish(self, graph: Any, pickled: bytes | None) -> None:
        """Publishes the CompiledFxGraph that torch has saved, unless its compile has shown that it must stay here."""
        self.is_compiling = False
        if self.doubt or not (self._claim and self.proof):
            return
        # Its Triton kernels travel inside it, so a hit spares their time too.
        self.stop_clock(with_waits=bool(getattr(graph._triton_bundle, "kernel_artifacts", None)))
        is_so_on_any_node = True
        try:
            rehearsal.check_graph()
            self.proof.check_compile()
            unshareable.check_code(graph)
            if pickled is None:
                raise Uncacheable(_NOT_SAVED, Cause.NOT_STORABLE)
            is_so_on_any_node = False
            unshareable.check_kernels(graph)
            compared = comparing.files_of_graph(graph, self._sizes, self._timings)
            held = [*contents.kernels_in(graph), *contents.timings[self._timings_before :]]
            self._publish(self._claim, pickled, conditions.of_graph(graph, self.proof.modules), compared, held)
        except Uncacheable as reason:
            if is_so_on_any_node and reason.cause != Cause.REHEARSED:
                # With this, strict mode lets the other nodes compile it.
                ADAPTER.find(self._memo()).publish(json.dumps([str(reason), reason.cause]).encode())
            self.doubt = reason.with_traceback(None)
            self._claim.retrace(reason)

    def _memo(self) -> Query:
        key = Key({**self._key.parts, "outcome": "not shared"}, toolchain=TOOLCHAIN)
        return Query(key, self.name, role=MEMO)


class AutogradLookup(GraphLookup):
    """The lookup of an AOTAutograd entry, which holds no code but names its graphs.

    Torch saves one only after a backward pass, which a job may never make. So it counts as a miss only then.
    """

    is_traced = False

    def __init__(self, key: str, lines: Callable[[], list[str]]) -> None:
        super().__init__(key, "autograd", lines)
        # The lookups that were made while it was traced.
        self.graphs: list[FxLookup] = []
        # After a hit, the proofs of the graphs that it names, by their keys.
        self._proofs: Mapping[str, str] = {}
        self._is_checked = False
        # Its passes may have timed something, as whether to pad a product. That decides which graphs it names.
        self._timings_used: list[str] = []

    def hit(self, entry: Entry) -> None:
        """Notes that torch has loaded an entry, and is about to ask for its graphs."""
        super().hit(entry)
        self._proofs = conditions.graphs_of(entry)

    def proof_of_graph(self, key: str) -> str:
        """Returns the proof of a graph that the entry names, or "" if the entry did not come from the cache."""
        return self._proofs.get(key, "")

    def lose_graph(self) -> None:
        """Notes that a graph of the entry is missing, so that torch traces it after all and saves another."""
        self._proofs, self.is_compiling = {}, True
        workers.start()
        self._describe()

    def has_traced(self, entry: Any) -> bool:
        """Whether an entry that torch saves is this lookup's. Another of the same key may have other facts."""
        return any(each.lines is _lines_in(entry.compiled_fw) for each in self.graphs)

    def end_tracing(self) -> bool:
        """Checks what the compile has done, before the job goes on. Returns whether torch may still save it."""
        if self.proof and not (self.doubt or self._is_checked):
            self._is_checked = True
            self._timings_used = contents.timings[self._timings_before :]
            try:
                rehearsal.check_graph()
                self.proof.check_compile()
                _check_are_shared(self.graphs)
            except Uncacheable as reason:
                self.step_down(reason)
        return bool(self.graphs)

    def finish(self, entry: Any, pickled: bytes | None, recent: list[FxLookup]) -> None:
        """Publishes the entry that torch has saved. `recent` has the lookup of a backward graph that was put off."""
        self.end_tracing()
        if self.doubt or not (self._claim and self.proof):
            return
        passes = [_lines_in(each) for each in (entry.compiled_fw, entry.compiled_bw) if each]
        graphs = [next((each for each in (*self.graphs, *recent) if each.lines is lines), None) for lines in passes]
        try:
            rehearsal.check_graph()
            if pickled is None:
                raise Uncacheable(_NOT_SAVED, Cause.NOT_STORABLE)
            proven = _check_are_shared(graphs)
            _check_nothing_changed(proven[0], proven[-1])
        except Uncacheable as reason:
            return self.step_down(reason)
        proofs = {each.key: each.proof_id for each in proven}
        needs = conditions.of_autograd(entry, proofs, self.proof.modules)
        compared = comparing.files_of_autograd(entry, proofs, self._sizes)
        self._publish(self._claim.acquire(lock=False), pickled, needs, compared, self._timings_used)


def _lines_in(compiled_pass: Any) -> object:
    return getattr(compiled_pass, "fx_graph_cache_info", (None, None))[1]


def _check_are_shared(graphs: Sequence[FxLookup | None]) -> list[FxLookup]:
    """Returns an AOTAutograd entry's graphs. Raises Uncacheable unless the cache has them all."""
    for graph in graphs:
        if graph is None:
            raise Uncacheable("one of its graphs is not shared")
        if not graph.is_shared:
            cause = graph.doubt.cause if graph.doubt else Cause.UNKNOWN_INPUT
            raise Uncacheable(f"its graph {graph.name} is not shared", cause)
    return list(filter(None, graphs))


def _check_nothing_changed(forward: FxLookup, backward: FxLookup) -> None:
    """Raises Uncacheable if a setting differs. A hit loads both graphs, and must not bring the first job's along."""
    first, second = (describing.settings_in(each.lines) for each in (forward, backward))
    changed = sorted(name for name in first.keys() & second.keys() if first[name] != second[name])
    changed += backward.proof.changes_since(forward.proof) if forward.proof and backward.proof else []
    if changed:
        raise Uncacheable(f"{changed[0]} changed between its forward and its backward pass", Cause.CHANGED_INPUT)
