"""GraphLookup: one question to FxGraphCache or AOTAutogradCache, from the lookup until torch saves its answer."""

import json
import time
from collections.abc import Callable
from typing import Any

from kernelcache.cache.claim import Claim, settle
from kernelcache.cache.client import client_of
from kernelcache.cache.request import Request
from kernelcache.entries.entry import MEMO, Entry
from kernelcache.entries.key import Key
from kernelcache.integrations.inductor import conditions, describing
from kernelcache.integrations.inductor.torch_state import ORIGIN, TOOLCHAIN

FORWARD, BACKWARD, AUTOGRAD = "forward", "backward", "autograd"


class GraphLookup:
    """Looks one of torch's keys up, and publishes what is compiled for it.

    It takes no lock: ranks may meet in a collective while they compile, and one that waited would hang the others.
    """

    def __init__(self, key: str, kind: str, lines: Callable[[], list[str]], *, is_by_key: bool = False) -> None:
        self.key, self.kind = key, kind
        self.name = f"{describing.traced_function()} ({kind})"
        # An AOTAutograd entry asks for its graphs by key. If one is missing, torch traces and asks again.
        self.is_by_key = is_by_key
        # Why the cache stays out of it.
        self.bypass_reason = ""
        # The stored pickles that would be wrong in this process. Torch's own folder may have copies of them.
        self.unfit: set[bytes] = set()
        self.claim: Claim | None = None
        self._lines = lines
        self._client = client_of(None)
        self._started = time.perf_counter(), time.thread_time()
        self._seconds: float | None = None

    def look(self, evaluate_guards: Callable[[str, Any], object], sizes: Any) -> Claim:
        """Makes the first look, among the siblings, for a graph that is right for these sizes."""

        def accept(entry: Entry) -> bool:
            if not conditions.fits_this_process(entry):
                self.unfit.add(entry.binary)
                return False
            guards = conditions.guards_of(entry)
            return not guards or bool(evaluate_guards(guards, sizes))

        def details() -> dict[str, str]:
            symbolic = {"sizes": ", ".join(map(str, sizes))} if sizes else {}
            return describing.details_of(self._lines()) | symbolic | conditions.for_details()

        self._details = describing.LazyDetails(details)
        self._key = Key({"torch key": self.key}, toolchain=TOOLCHAIN)
        request = Request(
            self._key,
            self.name,
            ORIGIN,
            self._details,
            accept=accept,
            lock=False,
            in_version_1=False,
            sibling_of=conditions.sibling_of,
            timer=lambda: self._seconds or 0.0,
        )
        self.claim = self._client.begin(request)
        return self.claim

    def miss(self) -> None:
        """Notes that torch is about to compile it. In strict mode that raises CacheMissError for a graph.

        An AOTAutograd entry is saved only after a backward pass, which a job may never make. So it counts as a miss
        only when it is saved.
        """
        # Tracing changes the module that they describe.
        len(self._details)
        if self.claim and self.kind != AUTOGRAD:
            if self._client.settings.strict and (memo := self._client.begin(self._bypass_memo()).entry):
                self.claim = None
                self.bypass(memo.binary.decode())
            else:
                settle(self.claim)

    def stop_clock(self, *, with_waits: bool = False) -> None:
        """Ends the compile's time. Waits for C++ are left out, since each such kernel is an entry with its own time."""
        if self._seconds is None:
            wall, own = self._started
            self._seconds = time.perf_counter() - wall if with_waits else time.thread_time() - own

    def publish(self, pickled: bytes, needs: dict[str, str]) -> None:
        """Stores what torch has saved."""
        if self.claim:
            if self.kind == AUTOGRAD:
                settle(self.claim)
            files = {conditions.FILE: json.dumps(needs, indent=1).encode()}
            self.claim.publish(Entry(self._key, pickled, files=files))

    def bypass(self, reason: str) -> None:
        """Counts it as compiled outside the cache."""
        if self.claim and self.kind != AUTOGRAD:
            self.claim.bypass(reason)
        else:
            self._client.bypass(self.name, ORIGIN, reason)

    def bypass_for_good(self, reason: str) -> None:
        """Also notes that no node can share this graph, so that strict mode lets the others compile it."""
        self._client.begin(self._bypass_memo()).publish(reason.encode(errors="replace"))
        self.bypass(reason)

    def _bypass_memo(self) -> Request:
        return Request(
            Key({"torch key": self.key, "outcome": "bypassed"}, toolchain=TOOLCHAIN), self.name, ORIGIN, role=MEMO
        )
