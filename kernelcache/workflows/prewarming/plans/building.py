"""Builds one cell, in its own process. What the remote or a bundle has already hits, and so is not built again."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future

from kernelcache.cache.cache import Cache, cache_with
from kernelcache.cache.claim import Obtained
from kernelcache.compilers.machine_kind import gpu_targets
from kernelcache.compilers.targets import capability_of, fits, is_cuda
from kernelcache.entries.entry import KERNEL, Entry
from kernelcache.entries.record import encode
from kernelcache.errors import DeviceError, PrewarmError
from kernelcache.events.outcomes import MISS
from kernelcache.settings.settings import read_settings
from kernelcache.storage.bundle import Bundle, write_bundle
from kernelcache.storage.local.opening import store_in
from kernelcache.storage.remote import job_lists
from kernelcache.storage.remote.backend import RemoteFault
from kernelcache.workflows.prewarming.gpus import Gpu, Targets
from kernelcache.workflows.prewarming.plans.cells import BUILT, FAILED, WARM, Cell, Order, Outcome
from kernelcache.workflows.prewarming.plans.shortfalls import (
    ACCEPT_BYPASSES,
    asked_for_by_a_node,
    for_other_targets,
    why_unfinished,
)
from kernelcache.workflows.prewarming.prewarm import run_prewarm
from kernelcache.workflows.prewarming.prewarm_command import Command
from kernelcache.workflows.prewarming.prewarm_report import Report
from kernelcache.workflows.prewarming.shortfalls import Pass
from kernelcache.workflows.sharing.job_transfer import uses_of
from kernelcache.workflows.sharing.transfer import RemoteEntries


def build(order: Order, scratch: str) -> Outcome:
    """Prewarms a cell into the remote and the order's bundle, and lists its entries as its job's."""
    cell, cache, passes = order.cell, cache_with(read_settings()), list[Pass]()
    gpu, path = stand_in_for(cell), order.bundle or os.path.join(scratch, "cell.kcb")
    targets = Targets([cell.gpu.target], [gpu] if gpu else [])
    command = Command(cell.command, cell.gpus, cell.time_limit, passes.append)
    rebuilt = set[str]()

    def note_rebuilds(builds: Iterable[Future[Obtained]], _: int) -> Iterator[Future[Obtained]]:
        for each in builds:
            if not each.exception() and each.result().is_new:
                rebuilt.add(each.result().entry.id)
            yield each

    try:
        report, fault = run_prewarm(targets, command, [], (), path, None, cache, note_rebuilds), ""
    except PrewarmError as error:
        report, fault = error.report, _why_not_built(error, cell, passes)
    needed = {entry.id: entry for each in passes for entry in asked_for_by_a_node(each)}
    rows = list(_with(needed, path, cache).rows()) if report.output else []
    ids = [row.id for row in sorted(rows, key=lambda row: row.created)]
    unshared = _share(cell, ids, cache)
    faults = [why_unfinished(cell, each) for each in passes]
    if passes and not report.failed:
        served = (row.origin for row in rows if row.role == KERNEL and fits(row.target, cell.gpu.target))
        faults += for_other_targets([each for each in needed.values() if each.role == KERNEL], served, cell, passes[0])
    # An entry's time cannot tell who has compiled it, as other cells work at the same time.
    missed = {event.id for each in passes for event in each.finished.journal.events() if event.outcome == MISS}
    compiled = len(missed.intersection(ids) | rebuilt)
    cause = next(filter(None, [*faults, fault, unshared]), "")
    state = FAILED if cause else BUILT if compiled else WARM
    kept = {(row.name or row.id[:8], row.target) for row in rows if not fits(row.target, cell.gpu.target)}
    left_out = [f"{name}: {why}" for name, target, why in dict.fromkeys(report.left_out) if (name, target) not in kept]
    if not cell.may_bypass and any(each.finished.journal.totals().bypassed for each in passes):
        report.warnings.append(f"--check fails for {cell.job}, as a compile bypasses the cache; {ACCEPT_BYPASSES}.")
    return Outcome(state, cause, compiled, left_out=left_out, warnings=[] if cause else report.warnings, ids=ids)


def _with(needed: dict[str, Entry], path: str, cache: Cache) -> Bundle:
    """Adds to a prewarm's bundle what it has passed over as another target's, since a node will ask for that too."""
    bundle = Bundle(path)
    if not (lacking := needed.keys() - bundle.ids()):
        return bundle
    records = (
        encode(cache.insert(needed[entry_id])) if entry_id in lacking else next(bundle.records([entry_id]))
        for entry_id in sorted([*bundle.ids(), *lacking])
    )
    write_bundle(path, records, cache.settings.signing_key)
    return Bundle(path)


def stand_in_for(cell: Cell) -> Gpu | None:
    """Returns the GPU that is to be stood in for, if any. Raises DeviceError if a real one is not the target's."""
    if not cell.real_gpu:
        return cell.gpu if is_cuda(cell.gpu.target) else None
    # A machine may have a GPU and no nvidia-smi. Its kernels then show which one that is.
    if (found := gpu_targets()) and not any(fits(each, cell.gpu.target) for each in found):
        raise DeviceError(f"it needs a real {cell.gpu.name}, and this machine's GPU is {', '.join(found)}")
    return None


def _why_not_built(error: PrewarmError, cell: Cell, passes: list[Pass]) -> str:
    report: Report = error.report
    for name, _, why in report.failed:
        return f"{name}: {why}"
    for name, target, why in report.left_out:
        return f"no kernel is for {cell.gpu.name}; {name} for {target}: {why}"
    return f"no kernel is for {cell.gpu.name}" if passes else str(error)


def _share(cell: Cell, ids: list[str], cache: Cache) -> str:
    """Makes sure that the remote has the entries, and adds them to the job's list. Returns a fault, or ""."""
    settings, target = cache.settings, cell.gpu.target
    if not (ids and cache.folder and settings.remote) or settings.remote_read_only:
        return ""
    store = store_in(cache.folder)
    try:
        remote = RemoteEntries(settings.remote, settings)
        for _, cause in remote.push(store, ids).failed:
            return f"not all of its entries were shared: {cause}"
        # Named as a node of that target names itself. An entry need not have a target to tell.
        machine = f"sm_{capability_of(target)}" if is_cuda(target) else target
        job_lists.add_uses(remote.client, cell.job, machine, uses := uses_of(ids, store), since=uses[0].time)
        remote.client.mark_used([use.id for use in uses])
    except RemoteFault as fault:
        return f"not all of its entries were shared: {fault}"
    return ""
