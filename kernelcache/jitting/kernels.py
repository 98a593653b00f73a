"""The binaries of a plan's kernels: looked up or compiled, then loaded, and replaced if they do not load."""

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from kernelcache.cache import verifying
from kernelcache.cache.cache import Cache
from kernelcache.cache.claim import Claim, Obtained
from kernelcache.cache.query import Query
from kernelcache.compilers.job import Job
from kernelcache.compilers.targets import is_cuda, older_compatible
from kernelcache.compilers.toolchains import find_toolchain
from kernelcache.entries.entry import LINE, POSITION, Entry
from kernelcache.errors import DeviceError, LoadError
from kernelcache.events import spans
from kernelcache.events.event import note_span
from kernelcache.jitting import remembered_plans
from kernelcache.jitting.codegen.job import Naming, make_job
from kernelcache.jitting.devices.device import Device, IndexCheck, Launcher
from kernelcache.jitting.planning.geometry import Geometry
from kernelcache.jitting.planning.kernel import Kernel
from kernelcache.jitting.planning.plan import Check, Launch, Plan, make_plan
from kernelcache.jitting.tracing.nodes import Graph, Shape
from kernelcache.support.table import Table
from kernelcache.support.threads import side_by_side

T = TypeVar("T")

ORIGIN = "jit"

# A new batch size makes the same kernels again, and need not render them again.
_jobs: Table[tuple[object, ...], Job] = Table(4096)


# What a run's summary counts some stages as. A quicker one has found its work done, and may come with every call.
_WORK = {"trace": spans.TRACING, "load": spans.LOADING}
_MIN_NOTED_SECONDS = 0.001


class _Timed:
    """A block whose time is added to a stage, unless it raises."""

    def __init__(self, timings: dict[str, float], stage: str) -> None:
        self._timings, self._stage = timings, stage

    def __enter__(self) -> None:
        self._started = time.perf_counter()

    def __exit__(self, raised: object, *_: object) -> None:
        if not raised:
            self._timings[self._stage] += (seconds := time.perf_counter() - self._started)
            if seconds >= _MIN_NOTED_SECONDS and self._stage in _WORK:
                note_span(_WORK[self._stage], seconds)


class Kernels:
    """All that one Executable has needed so far, with the seconds that each stage took."""

    def __init__(self, name: str, target: str, other_targets: tuple[str, ...], cache: Cache) -> None:
        self.name = name
        self.target = target
        self.cache = cache
        self.timings = dict.fromkeys(("trace", "lookup", "compile", "load"), 0.0)
        self.compiled_any = False
        self.entries: dict[Kernel, Entry] = {}
        # Their lookups. A kernel is loaded only at its first launch, and may be rejected then.
        self._claims: dict[Kernel, Claim] = {}
        # There are none where a target was asked for by name. A traced kernel's source is the same for every GPU.
        self._other_targets = (*other_targets, *older_compatible(target)) if other_targets else ()
        self._namings: dict[Kernel, Naming] = {}
        with self.timed("lookup"):
            self._toolchain = find_toolchain(target, cache.folder)

    def timed(self, stage: str) -> _Timed:
        """Adds the time of a block to a stage."""
        return _Timed(self.timings, stage)

    def plan(self, graph: Graph, strides: Sequence[Shape | None]) -> Plan:
        """Returns the plan for arguments that do not overlap: remembered, or else made and remembered."""
        folder, limit = self.cache.folder, self.cache.settings.max_size
        if folder is None or remembered_plans.CODE_DIGEST is None:
            return make_plan(graph, strides)
        memo = remembered_plans.PlanMemo(folder, limit, graph, strides, "cuda" if is_cuda(self.target) else "c")
        # `run --verify` trusts no earlier work, and a remembered plan names the keys that are looked up.
        if not verifying.is_under_way() and (recalled := memo.recall()):
            self._namings |= recalled.namings
            return recalled.plan
        plan = make_plan(graph, strides)
        memo.remember(plan, lambda kernel: Naming(dict((job := self._job(kernel)).key.parts), job.symbol))
        return plan

    def obtain(self, plan: Plan) -> None:
        """Looks up or compiles each kernel that a plan needs on this target."""
        carrier = plan.carrier_of_check if is_cuda(self.target) else None
        launches = [*plan.launches, carrier] if carrier else plan.launches
        if all(launch.kernel in self.entries for launch in launches):
            return
        claims: dict[Kernel, Claim] = {}
        with self.timed("lookup"):
            positions = {kernel: at for at, kernel in enumerate(dict.fromkeys(each.kernel for each in launches), 1)}
            for launch in launches:
                if launch.kernel not in claims and launch.kernel not in self.entries:
                    position = f"{positions[launch.kernel]} of {len(positions)}"
                    claims[launch.kernel] = self.cache.find(self._query(launch, position))
        self._finish(claims)
        self._claims |= claims

    def _finish(self, claims: dict[Kernel, Claim]) -> bool:
        """Takes the kernels that have hit, and compiles the others side by side. Returns whether it compiled any."""
        found = {kernel: claim.entry for kernel, claim in claims.items()}
        if not (missing := [kernel for kernel, entry in found.items() if entry is None]):
            self.entries.update({kernel: entry for kernel, entry in found.items() if entry})
            return False

        def compile_once(kernel: Kernel) -> Obtained:
            return claims[kernel].obtain(lambda: self._job(kernel).build(self.name, claims[kernel].query.labels))

        started = time.perf_counter()
        built = dict(zip(missing, side_by_side(compile_once, missing)))
        compiled = any(each.is_new for each in built.values())
        # Waiting for another process's compile is part of the lookup.
        self.timings["compile" if compiled else "lookup"] += time.perf_counter() - started
        self.entries.update({kernel: entry or built[kernel].entry for kernel, entry in found.items()})
        self.compiled_any |= compiled
        return compiled

    def launcher(self, launch: Launch, geometry: Geometry, device: Device) -> Launcher:
        """Returns a function that runs a launch's kernel on a device."""
        return self._load(launch, device, lambda module, name: device.launcher(module, name, launch.kernel, geometry))

    def index_check(self, step: Check, plan: Plan, device: Device) -> IndexCheck:
        """Returns a function that does one of a plan's checks on a device."""

        def made(module: Any, symbol: str) -> IndexCheck:
            return device.index_check(module, symbol, step.indices, step.size)

        carrier = plan.carrier_of_check if is_cuda(self.target) else None
        return self._load(carrier, device, made) if carrier else made(None, "")

    def _load(self, launch: Launch, device: Device, use: Callable[[Any, str], T]) -> T:
        """Loads a launch's kernel, and returns `use(module, symbol)`. One that the device refuses is built again."""
        kernel, is_new = launch.kernel, False
        while True:
            entry = self.entries[kernel]
            try:
                with self.timed("load"):
                    return use(device.load(entry), self._job(kernel).symbol)
            except LoadError as error:
                problem = f"it does not load on {device} ({error})"
                if is_new:
                    raise DeviceError(f"{entry.name} was built by {entry.toolchain}, and {problem}") from error
            # Another thread may be using the first claim.
            claim = self._claims.pop(kernel, None) or self.cache.find(self._query(launch, ""))
            with claim:
                if claim.entry == entry:
                    claim.reject(problem)
                is_new = self._finish({kernel: claim})
            self._claims[kernel] = claim

    def _query(self, launch: Launch, position: str) -> Query:
        labels = {f"array {at}": place.buffer.name for at, place in enumerate(launch.arrays) if place.buffer.name}
        labels |= {label: text for label, text in ((LINE, launch.line), (POSITION, position)) if text}
        job = self._job(launch.kernel)
        return Query(
            job.key,
            self.name,
            ORIGIN,
            labels=labels,
            any_toolchain=not job.can_build,
            other_targets=self._other_targets,
        )

    def _job(self, kernel: Kernel) -> Job:
        toolchain = self._toolchain
        token = kernel, self.target, str(toolchain) if isinstance(toolchain, Exception) else toolchain
        if job := _jobs.get(token):
            return job
        return _jobs.insert(token, make_job(kernel, self.target, toolchain, self._namings.get(kernel)))
