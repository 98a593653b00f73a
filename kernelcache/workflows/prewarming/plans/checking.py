"""Checks one cell, in its own process: whether a fresh node of this environment would compile nothing for it.

The command runs in strict mode, so it ends at the first kernel that is missing, and that is not compiled.
"""

from collections.abc import Iterator

from kernelcache.cache.cache import cache_with
from kernelcache.compilers.targets import fits, is_cuda
from kernelcache.entries.entry import KERNEL, Entry
from kernelcache.errors import CacheMissError, Cause
from kernelcache.events.event import DISK
from kernelcache.events.miss_causes import STRICT_REASON
from kernelcache.events.outcomes import BYPASS, HIT, MISS, RETRACED
from kernelcache.integrations.stand_in.building import ORIGIN as STAND_IN
from kernelcache.settings.folder import choose_folder
from kernelcache.settings.settings import read_settings
from kernelcache.storage.bundle import Bundle
from kernelcache.storage.local.opening import store_in
from kernelcache.support import rehearsal
from kernelcache.workflows.prewarming.plans.building import stand_in_for, why_unfinished
from kernelcache.workflows.prewarming.plans.cells import COLD, FAILED, WARM, Cell, Order, Outcome
from kernelcache.workflows.prewarming.prewarm_command import Command, run_once
from kernelcache.workflows.prewarming.rebuild import builds_for, finder_in, job_for, obtain_again
from kernelcache.workflows.prewarming.shortfalls import Pass


def check(order: Order) -> Outcome:
    """Runs a cell's command, and judges what it found. Raises KernelCacheError if that cannot be done."""
    cell, target = order.cell, order.cell.gpu.target
    variables = {"KERNELCACHE_STRICT": "1", rehearsal.CHECKED_VARIABLE: target}
    done = run_once(Command(cell.command, cell.gpus, cell.time_limit), stand_in_for(cell), None, variables)
    used = [each.entry for each in done.finished.records if each.entry.origin != STAND_IN]
    kernels = [each for each in used if each.role == KERNEL]
    # As in a build, the recipes of these say what a node of the target will ask for.
    recipes = [each for each in kernels if builds_for(each, target) and each.target != target]
    only_recipes = {each.id for each in recipes}
    if cause := next(_compiles_in(done, only_recipes), ""):
        return Outcome(COLD, cause)
    if cause := why_unfinished(cell, done):
        return Outcome(FAILED, cause)
    needed = [each for each in kernels if each.id not in only_recipes]
    try:
        needed += _builds_of(recipes, used, target)
    except CacheMissError as miss:
        return Outcome(COLD, " ".join(str(miss).partition("\nSearched: ")[0].split()))
    causes = [*_for_other_targets(needed, cell, done), *_from_elsewhere(needed, done, order.bundle)]
    warnings = [f"Not covered: {name}: {why}." for name, why in done.finished.journal.not_covered().items()]
    return Outcome(COLD, causes[0]) if causes else Outcome(WARM, warnings=warnings)


def _compiles_in(done: Pass, only_recipes: set[str]) -> Iterator[str]:
    """Describes each compile that the command has made or wanted, and that a real node would too."""
    journal = done.finished.journal
    for event in journal.events():
        if event.origin == STAND_IN or event.id in only_recipes:
            continue
        if event.outcome == MISS:
            why = event.reason.removeprefix(f"{STRICT_REASON}: ")
            yield f"{event.title} misses: {why}" if why else f"{event.title} misses"
        elif event.outcome == BYPASS:
            yield f"{event.title} bypasses the cache: {event.reason}"
        elif event.outcome == RETRACED and event.cause == Cause.REHEARSED:
            yield f"{event.title} is left to a real GPU: {event.reason}"
    if any(event.outcome in (MISS, BYPASS) for event in journal.nameless):
        yield "it compiles a kernel, among too many to name"


def _builds_of(recipes: list[Entry], used: list[Entry], target: str) -> list[Entry]:
    """Looks up the target's build of each recipe. Raises CacheMissError at the first that is missing."""
    cache = cache_with(read_settings()._replace(strict=True))
    recorded, find_cached = {each.key: each for each in used}, finder_in(cache)
    jobs = (job_for(each, target, cache.folder, lambda key: recorded.get(key) or find_cached(key)) for each in recipes)
    return [obtain_again(cache, job, recipe).entry for job, recipe in zip(jobs, recipes)]


def _for_other_targets(kernels: list[Entry], cell: Cell, done: Pass) -> Iterator[str]:
    """Names each library that has hit only for another target, as JAX does for the CPU where there is no GPU."""
    served = {each.origin for each in kernels if fits(each.target, cell.gpu.target)}
    for each in kernels:
        # A job that knows of its GPU may also have kernels for the CPU.
        is_meant = (done.has_stood_in or cell.real_gpu) and not is_cuda(each.target) and each.origin != "jax"
        if each.target and each.origin not in served and not is_meant:
            yield f"{each.name or each.id[:8]} is for {each.target}, which says nothing of {cell.gpu.name}"
    if not (done.has_stood_in or served):
        for reason in done.notes.get(rehearsal.Note.NO_STAND_IN, ()):
            yield f"torch had no stand-in for {cell.gpu.name}: {reason}"


def _from_elsewhere(kernels: list[Entry], done: Pass, bundle: str) -> Iterator[str]:
    """Names each kernel that was at hand here, and that a node with only the remote or the bundle would lack."""
    journal = done.finished.journal
    # The cell's store began empty, so what it holds has come from the remote. A script may name another store.
    fetched = set(store_in(choose_folder(read_settings().directory)).ids())
    hits = {each.id for each in journal.events() if each.outcome == HIT and (each.tier != DISK or each.id in fetched)}
    recorded = {each.entry.id for each in done.finished.records}
    bundled = {(row.id, row.created) for row in Bundle(bundle).rows()} if bundle else None
    for each in kernels:
        if each.id in recorded and each.id not in hits and not journal.nameless:
            yield f"{each.name or each.id[:8]} came from a folder that the command names, which a fresh node lacks"
        elif bundled is not None and (each.id, each.created) not in bundled:
            yield f"{each.name or each.id[:8]} is not in {bundle}"
