"""prewarm: builds the kernels that a command or a recording used, for GPUs that need not be there."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any

from kernelcache.cache.cache import Cache, cache_with, finish_uploads, revoked_for
from kernelcache.cache.claim import Obtained
from kernelcache.cache.default import or_default
from kernelcache.compilers.job import Job
from kernelcache.compilers.nvrtc.files_job import FilesJob
from kernelcache.compilers.targets import fits, is_cuda
from kernelcache.entries.entry import KERNEL, MEMO, TUNING, Entry
from kernelcache.entries.key import SIBLING_PREFIX, Key
from kernelcache.entries.record import encode
from kernelcache.errors import ArgumentError, KernelCacheError, PrewarmError
from kernelcache.storage.bundle import check_destination, real_path, write_bundle
from kernelcache.storage.bundle_set import BundleSet
from kernelcache.storage.local.opening import store_in
from kernelcache.storage.remote.backend import RemoteFault
from kernelcache.support.threads import Pool, as_finished, usable_cores
from kernelcache.support.units import counted
from kernelcache.workflows.prewarming.gpus import Targets, read_targets
from kernelcache.workflows.prewarming.other_versions import built_by_others
from kernelcache.workflows.prewarming.prewarm_command import Command, Used, used_by
from kernelcache.workflows.prewarming.prewarm_report import Report as Report
from kernelcache.workflows.prewarming.prewarm_triton import checked_modules, is_triton_kernel, rebuild
from kernelcache.workflows.prewarming.rebuild import (
    CannotRebuild,
    HeadersMissing,
    builds_for,
    finder_in,
    job_for,
    obtain_again,
)
from kernelcache.workflows.sharing.transfer import RemoteEntries

Path = str | os.PathLike[str]
# More than one machine has, and all ranks of a rehearsal are on one.
MAX_GPUS = 64
# Wraps the builds as they finish, given how many there are.
Progress = Callable[[Iterable[Any], int], Iterable[Any]]
# Each job, with the entry that it came from.
_Planned = dict[Key, tuple[Job | FilesJob, Entry]]


def prewarm(
    targets: Path | Iterable[Path],
    command: Sequence[Path] | None = None,
    *,
    from_bundle: Path | None = None,
    output: Path | None = None,
    jobs: int | None = None,
    cache: Cache | None = None,
    imports: str | Iterable[str] = (),
    gpus: int = 1,
    time_limit: float | None = None,
) -> Report:
    """Builds, for each target, every kernel that `command` uses or that `from_bundle` holds.

    They go into the cache and its remote, and into the bundle `output` if one is named. It carries on past a
    failure, and then raises PrewarmError; so it does if there was nothing to build.

    A CUDA build of torch finds `gpus` stand-ins for the target's card, which compute nothing. A target may be a file
    from `kernelcache profile`. The command is ended, and what it has compiled is kept, after `time_limit` seconds in
    each of its runs, or without one, once it has run on the stand-in for a minute with nothing new to compile.

    A recorded Triton kernel is rebuilt only if `imports` names its module or a package above it, as that runs code.
    """
    bundles = [] if from_bundle is None else [from_bundle]
    job = command_of(command, gpus, time_limit)
    return run_prewarm(targets, job, bundles, imports, output, jobs, or_default(cache), lambda builds, _: builds)


def command_of(words: Sequence[Path] | None, gpus: int, time_limit: float | None) -> Command | None:
    """Checks a command and its options. Raises ArgumentError."""
    if isinstance(words, str) and words:
        raise ArgumentError(f"the command is a list of words, such as {words.split()}")
    if not (isinstance(gpus, int) and 0 <= gpus <= MAX_GPUS):
        raise ArgumentError(f"gpus must be a whole number from 0 to {MAX_GPUS}, not {gpus!r}")
    if time_limit is not None and not (isinstance(time_limit, int | float) and time_limit > 0):
        raise ArgumentError(f"the time limit must be a number of seconds above 0, not {time_limit}")
    texts = [os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in words or ()]
    return Command(texts, gpus, time_limit) if texts else None


def run_prewarm(
    targets: Path | Iterable[Path] | Targets,
    command: Command | None,
    from_bundles: Sequence[Path],
    imports: str | Iterable[str],
    output: Path | None,
    jobs: int | None,
    cache: Cache,
    progress: Progress,
) -> Report:
    """Does the work of `prewarm`, and passes the builds through `progress`."""
    named, modules, report, started = read_targets(targets), checked_modules(imports), Report(), time.time()
    wanted = named.resolved
    if bool(command) == bool(from_bundles):
        raise ArgumentError("prewarm takes either a command or a bundle to start from")
    if jobs is not None and not (isinstance(jobs, int) and jobs > 0):
        raise ArgumentError(f"jobs must be a whole number above 0, not {jobs!r}")
    if output is not None:
        check_destination(output)
    signing_key = cache.settings.signing_key
    bundles = BundleSet(from_bundles, signing_key, lambda row: (revoked := revoked_for(cache)) and revoked.of(row))
    if command:
        source = used_by(command, named, cache.settings.directory, report)
    else:
        source = Used(_unrevoked(bundles, cache, report), has_stood_in=False)
    used = source.entries
    # Its whole purpose is to compile, and with this machine's compiler.
    cache = cache_with(cache.settings._replace(strict=False, toolchain="exact"))
    planned, entries = _plan([each for each in used if not is_triton_kernel(each)], wanted, cache, report)
    if source.has_stood_in:
        # The command has run for each target, so these are its own work.
        own = [each for each in entries.values() if each.role == KERNEL]
        report.carried -= len(own)
        _count(own, started, report)
    entries |= _triton_kernels(source, wanted, modules, cache, jobs or usable_cores(), report, started)
    entries |= _build(planned, {entry.key: entry for entry in used}, cache, report, jobs, progress)
    if from_bundles:
        recorded = {each.id for each in used}
        rebuilt = {(each.name, each.target) for each in entries.values() if each.id not in recorded}
        report.left_out += built_by_others(
            each for each in used if each.id in entries and (each.name, each.target) not in rebuilt
        )
    # Memos only travel with kernels.
    if all(each.role == MEMO for each in entries.values()):
        entries = {}
    is_shared = _share(entries, cache, report)
    if output is not None and entries:
        in_place = real_path(output) in map(real_path, bundles.bundles)
        if in_place and report.failed:
            report.warnings.append(f"{output} is left as it was, since the kernels that failed would be lost from it.")
        else:
            if in_place:
                entries |= {each.id: each for each in used if not any(builds_for(each, target) for target in wanted)}
            write_bundle(output, (encode(entries[entry_id]) for entry_id in sorted(entries)), signing_key)
            report.output = os.fspath(output)
    if not entries and not report.failed:
        cause = "no kernel fits" if any(each.role != MEMO for each in used) else "no kernel was used"
        report.warnings.append(f"There was nothing to build: {cause}.")
    if report.failed or not entries or not (is_shared or report.output):
        raise PrewarmError(str(report), report)
    return report


def _unrevoked(bundles: BundleSet, cache: Cache, report: Report) -> list[Entry]:
    """Returns a recording's entries, but for the revoked ones, whose recipes may be what was wrong."""
    entries, revoked = [], revoked_for(cache)
    for entry, _ in bundles.records(bundles.rows()):
        if revocation := revoked and revoked.of(entry):
            report.left_out.append((entry.name or entry.id[:8], entry.target or "any target", revocation.told()))
        else:
            entries.append(entry)
    return entries


def _triton_kernels(
    used: Used, targets: list[str], modules: list[str], cache: Cache, jobs: int, report: Report, started: float
) -> dict[str, Entry]:
    """Returns the Triton kernels for the targets: those that the stand-in or a rebuild made, and any that fit."""
    recorded = list(filter(is_triton_kernel, used.entries))
    fitting = [each for each in recorded if any(fits(each.target, target) for target in targets)]
    if used.has_stood_in:
        made = fitting
        if modules:
            report.warnings.append("Nothing was imported, since the command itself ran for each GPU.")
        report.left_out += [
            (each.name, each.target, "the command compiled it for a GPU that is none of the targets")
            for each in recorded
            if not any(fits(each.target, target) for target in targets)
        ]
    else:
        # A rebuild then finds them.
        fitting = [cache.insert(each) for each in fitting]
        made = rebuild(recorded, targets, modules, cache.settings.directory, jobs, report)
    kernels = {each.id: each for each in made if is_triton_kernel(each)}
    _count(list(kernels.values()), started, report)
    report.carried += sum(each.id not in kernels for each in fitting)
    return {each.id: cache.insert(each) for each in (*fitting, *made)}


def _count(kernels: list[Entry], started: float, report: Report) -> None:
    compiled = sum(each.created >= started for each in kernels)
    report.compiled += compiled
    report.cached += len(kernels) - compiled


def _plan(used: list[Entry], targets: list[str], cache: Cache, report: Report) -> tuple[_Planned, dict[str, Entry]]:
    """Returns the distinct jobs, each with the entry that it came from, and the entries that are carried over."""
    planned: _Planned = {}
    carried: dict[str, Entry] = {}
    changed: Counter[str] = Counter()
    recorded, find_cached = {entry.key: entry for entry in used}, finder_in(cache)

    def find_pack(key: Key) -> Entry | None:
        if pack := recorded.get(key) or find_cached(key):
            carried.setdefault(pack.id, pack)
        return pack

    for entry in used:
        name = entry.name or entry.id[:8]
        if entry.recipe is None:
            # One with no target, such as Triton's launcher, serves them all.
            if not entry.target or any(fits(entry.target, target) for target in targets):
                carried[entry.id] = cache.insert(entry)
            elif entry.role == TUNING:
                report.left_out.append((name, entry.target, "it is a tuning result, which only a real GPU can make"))
            elif entry.role == KERNEL:
                report.left_out.append((name, entry.target, "it has no recipe, and fits none of the targets"))
            continue
        if not any(builds_for(entry, target) for target in targets):
            report.left_out.append((name, entry.target, "it is CUDA source, and no target is a GPU"))
        for target in targets:
            try:
                if builds_for(entry, target):
                    job = job_for(entry, target, cache.folder, find_pack)
                    planned.setdefault(job.key, (job, entry))
            except CannotRebuild as reason:
                if isinstance(reason, HeadersMissing) and entry.target == target:
                    carried[entry.id] = cache.insert(entry)
                else:
                    report.failed.append((name, target, str(reason)))
    for job, entry in planned.values():
        parts = job.key.parts
        changed.update(
            part for part in parts if part.startswith("installed") and parts[part] != entry.key.parts.get(part)
        )
    report.warnings += [
        f"The {part.split()[-1]} headers here are not the recorded ones: {counted(count, 'build')} will hit only where "
        "the headers are as they are here."
        for part, count in changed.items()
    ]
    report.carried = sum(entry.role != MEMO for entry in carried.values())
    bound = [entry for entry in carried.values() if entry.target and entry.role == KERNEL and not entry.recipe]
    for target in targets:
        of_its_kind = [each for each in bound if is_cuda(each.target) == is_cuda(target)]
        lacking = {each.name for each in of_its_kind} - {each.name for each in bound if fits(each.target, target)}
        report.left_out += [
            (name, target, "it has no recipe, so it will still compile there") for name in sorted(lacking)
        ]
    return planned, carried


def _build(
    planned: _Planned,
    recorded: dict[Key, Entry],
    cache: Cache,
    report: Report,
    jobs: int | None,
    progress: Progress,
) -> dict[str, Entry]:
    # Recorded builds of a FilesJob are found by their lookups, unless the installed headers here are others.
    families = {key.id[:SIBLING_PREFIX] for key, (job, _) in planned.items() if isinstance(job, FilesJob)}
    built = {entry.id: cache.insert(entry) for entry in recorded.values() if entry.id[:SIBLING_PREFIX] in families}

    def obtain(job: Job | FilesJob, source: Entry) -> Obtained:
        if job.key in recorded:
            return Obtained(cache.insert(recorded[job.key]), False)
        return obtain_again(cache, job, source)

    # Threads serve, since NVRTC releases the GIL and the C compiler is a process.
    with Pool(jobs or usable_cores(), "prewarm") as pool:
        pending: dict[Future[Obtained], Key] = {
            # The slowest first, so that none of them is left to finish alone.
            pool.submit(obtain, job, source): job.key
            for job, source in sorted(planned.values(), key=lambda pair: -pair[1].compile_seconds)
        }
        for future in progress(as_finished(pending), len(pending)):
            try:
                entry, compiled = future.result()
            except KernelCacheError as error:
                report.failed.append((planned[pending[future]][1].name, pending[future].target, str(error)))
            else:
                built[entry.id] = entry
                report.compiled += compiled
                report.cached += not compiled
    report.failed.sort()
    return built


def _share(entries: dict[str, Entry], cache: Cache, report: Report) -> bool:
    """Makes sure that each remote has a sound copy of each entry, those that were cached included."""
    problems = []
    for address in finish_uploads(cache) if entries and not cache.settings.remote_read_only else ():
        assert cache.folder is not None
        try:
            remote = RemoteEntries(address, cache.settings)
            copied = remote.push(store_in(cache.folder), list(entries), lambda entry_id: encode(entries[entry_id]))
            problems += [cause for _, cause in copied.failed]
        except RemoteFault as fault:
            problems.append(str(fault))
    report.warnings += [f"Not all were shared: {cause}." for cause in dict.fromkeys(problems)]
    return not problems
