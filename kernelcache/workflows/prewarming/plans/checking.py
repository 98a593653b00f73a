"""Checks one cell, in its own process: whether a fresh node of this environment would compile nothing for it.

The command runs in strict mode, so it ends at the first kernel that is missing, and that is not compiled.
"""

import time
from collections.abc import Iterator
from contextlib import suppress

from kernelcache.cache.cache import cache_with
from kernelcache.entries.entry import KERNEL, REVOKED_BY, Entry
from kernelcache.entries.explain import RESEMBLES_NONE
from kernelcache.errors import CacheMissError, Cause
from kernelcache.events.event import DISK
from kernelcache.events.miss_causes import STRICT_REASON
from kernelcache.events.outcomes import BYPASS, HIT, MISS, RETRACED
from kernelcache.integrations.stand_in.building import ORIGIN as STAND_IN
from kernelcache.settings.folder import choose_folder
from kernelcache.settings.settings import read_settings
from kernelcache.storage.local.opening import store_in
from kernelcache.storage.remote import removal_log
from kernelcache.storage.remote.backend import RemoteFault
from kernelcache.workflows.prewarming.plans.building import stand_in_for
from kernelcache.workflows.prewarming.plans.cells import COLD, FAILED, WARM, Order, Outcome
from kernelcache.workflows.prewarming.plans.shortfalls import (
    ACCEPT_BYPASSES,
    asked_for_by_a_node,
    for_other_targets,
    why_unfinished,
)
from kernelcache.workflows.prewarming.prewarm_command import Command, bypasses_in, run_once
from kernelcache.workflows.prewarming.rebuild import builds_for, finder_in, job_for, obtain_again
from kernelcache.workflows.prewarming.shortfalls import Pass
from kernelcache.workflows.sharing.transfer import RemoteEntries


def check(order: Order) -> Outcome:
    """Runs a cell's command, and judges what it found. Raises KernelCacheError if that cannot be done."""
    cell, target = order.cell, order.cell.gpu.target
    variables = {"KERNELCACHE_STRICT": "1"}
    done = run_once(Command(cell.command, cell.gpus, cell.time_limit), stand_in_for(cell), None, variables)
    used = asked_for_by_a_node(done)
    needed = [each for each in used if each.role == KERNEL]
    # As in a build, the recipes of these say what a node of the target may ask for.
    recipes = [each for each in needed if builds_for(each, target) and each.target != target]
    # A job that has nothing but bypasses is not warm in any sense.
    if cause := next(_compiles_in(done, may_bypass=cell.may_bypass and bool(used)), ""):
        return Outcome(COLD, cause)
    if cause := why_unfinished(cell, done):
        return Outcome(FAILED, cause)
    if cause := (
        _why_no_build(recipes, used, target)
        or next(for_other_targets(needed, (each.origin for each in recipes), cell, done), "")
        or next(_from_elsewhere(needed, done), "")
    ):
        return Outcome(COLD, cause)
    warnings = [f"Not covered: {name}: {why}." for name, why in done.finished.journal.not_covered().items()]
    left_out = [f"{name}: {why}" for name, _, why in bypasses_in(done.finished, target)]
    return Outcome(WARM, left_out=left_out, warnings=warnings)


def _compiles_in(done: Pass, *, may_bypass: bool) -> Iterator[str]:
    """Describes each compile that the command has made or wanted, and that a real node would too."""
    journal = done.finished.journal
    for event in journal.events():
        if event.origin == STAND_IN:
            continue
        if event.outcome == MISS:
            told = event.reason.removeprefix(f"{STRICT_REASON}: ")
            yield f"{event.title} misses: {journal.hindrance_of(event.id).outage or _why_missing(event.id, told)}"
        elif event.outcome == BYPASS and not may_bypass:
            advice = f"; {ACCEPT_BYPASSES}" if done.finished.records else ""
            yield f"{event.title} bypasses the cache: {event.reason}{advice}"
        elif event.outcome == RETRACED and event.cause == Cause.REHEARSED:
            yield f"{event.title} is left to a real GPU: {event.reason}; build it once with real_gpu = true"
    if any(event.outcome == MISS or (event.outcome == BYPASS and not may_bypass) for event in journal.nameless):
        yield "it compiles a kernel, among too many to name"


def _why_missing(entry_id: str, told: str) -> str:
    """Returns the reason that strict mode has `told`, unless the remote remembers having lost the entry."""
    settings = read_settings()
    with suppress(RemoteFault):
        if settings.remote and REVOKED_BY not in told:
            remote = RemoteEntries(settings.remote, settings)
            removal = removal_log.find(remote.client, [entry_id], time.time()).get(entry_id)
            # One that is there again has been refused, and `told` says why.
            if removal and not remote.rows_of([entry_id]):
                return f"it was {removal.told('the remote')}"
    # A cell's store has no past, so it cannot know that an entry is new.
    return told if told and RESEMBLES_NONE not in told else "neither it nor one like it is there"


def _why_no_build(recipes: list[Entry], used: list[Entry], target: str) -> str:
    """Looks up the target's build of each recipe, and says why the first that is missing is, or returns ""."""
    cache = cache_with(read_settings()._replace(strict=True))
    recorded, find_cached = {each.key: each for each in used}, finder_in(cache)
    for recipe in recipes:
        job = job_for(recipe, target, cache.folder, lambda key: recorded.get(key) or find_cached(key))
        try:
            obtain_again(cache, job, recipe)
        except CacheMissError as miss:
            told = " ".join(str(miss).partition("\nSearched: ")[0].split())
            why = _why_missing(job.key.id, told)
            return told if why == told else f"{recipe.name} misses for {target}: {why}"
    return ""


def _from_elsewhere(kernels: list[Entry], done: Pass) -> Iterator[str]:
    """Names each kernel that was at hand here, and that a node with only the remote or the bundle would lack."""
    journal = done.finished.journal
    # The cell's store began empty, so what it holds has come from the remote. A script may name another store.
    fetched = set(store_in(choose_folder(read_settings().directory)).ids())
    hits = {each.id for each in journal.events() if each.outcome == HIT and (each.tier != DISK or each.id in fetched)}
    for each in kernels:
        if each.id not in hits and not journal.nameless:
            yield f"{each.name or each.id[:8]} came from a folder that the command names, which a fresh node lacks"
