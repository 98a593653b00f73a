"""The binaries of a plan's kernels: looked up or compiled, then loaded, and replaced if they do not load."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from kernelcache.backends.base import Device, Launcher, LoadError
from kernelcache.backends.compile import Job, find_toolchain, make_job
from kernelcache.backends.geometry import Geometry
from kernelcache.cache.entry import Entry
from kernelcache.cache.table import Table
from kernelcache.cache.tiers import TABLE_CAPACITY, Request, Tiers
from kernelcache.errors import DeviceError
from kernelcache.graph.kernel import Kernel
from kernelcache.graph.plan import Launch

# A new batch size makes the same kernels again, and need not render them again.
_jobs: Table[tuple[object, ...], Job] = Table(TABLE_CAPACITY)


class Kernels:
    """All that one Executable has needed so far, with the seconds that each stage took."""

    def __init__(self, name: str, target: str, tiers: Tiers) -> None:
        self.name = name
        self.target = target
        self.tiers = tiers
        self.timings = dict.fromkeys(("trace", "lookup", "compile", "load"), 0.0)
        self.compiled_any = False
        self.entries: dict[Kernel, Entry] = {}
        with self.timed("lookup"):
            self._toolchain = find_toolchain(target, tiers.folder)

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.timings[stage] += time.perf_counter() - started

    def obtain(self, launch: Launch, rejected: tuple[Entry, ...] = ()) -> bool:
        """Returns whether it had to compile."""
        if launch.kernel in self.entries and not rejected:
            return False
        labels = {f"array {at}": place.buffer.name for at, place in enumerate(launch.arrays) if place.buffer.name}
        compiling = 0.0

        def build() -> Entry:
            nonlocal compiling
            started = time.perf_counter()
            entry = job.build(self.name, labels)
            compiling = time.perf_counter() - started
            return entry

        with self.timed("lookup"):
            job = self._job(launch.kernel)
            request = Request(job.key, self.name, labels, not job.can_build, rejected)
            self.entries[launch.kernel], compiled = self.tiers.obtain(request, build)
        self.timings["lookup"] -= compiling
        self.timings["compile"] += compiling
        self.compiled_any |= compiled
        return compiled

    def launcher(self, launch: Launch, geometry: Geometry, device: Device) -> Launcher:
        rejected: tuple[Entry, ...] = ()
        rebuilt = False
        while True:
            entry = self.entries[launch.kernel]
            try:
                with self.timed("load"):
                    return device.launcher(device.load(entry), self._job(launch.kernel).symbol, launch.kernel, geometry)
            except LoadError as error:
                problem = f"entry {entry.id[:8]} ({self.name}, {entry.toolchain}) does not load on {device}: {error}"
                if rebuilt:
                    raise DeviceError(problem) from error
                self.tiers.fault("load", f"{problem}. Building it again.")
                rejected += (entry,)
                rebuilt = self.obtain(launch, rejected)

    def _job(self, kernel: Kernel) -> Job:
        if isinstance(self._toolchain, Exception):
            token: tuple[object, ...] = (kernel, self.target, str(self._toolchain))
        else:
            token = (kernel, self.target, self._toolchain)
        return _jobs.get(token) or _jobs.insert(token, make_job(kernel, self.target, self._toolchain))
