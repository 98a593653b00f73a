"""Runs the command of `prewarm`: once, or once for each GPU if a stand-in has served it."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kernelcache.compilers.targets import PREWARM_VARIABLE, capability_of
from kernelcache.entries.entry import Entry
from kernelcache.errors import PrewarmError
from kernelcache.events.outcomes import BYPASS
from kernelcache.integrations.stand_in import building, plugging
from kernelcache.support import rehearsal
from kernelcache.support.log import warn
from kernelcache.support.rehearsal import Note
from kernelcache.support.units import counted
from kernelcache.workflows.prewarming import shortfalls
from kernelcache.workflows.prewarming.gpus import Gpu, Targets
from kernelcache.workflows.prewarming.prewarm_report import Report
from kernelcache.workflows.prewarming.shortfalls import Pass
from kernelcache.workflows.prewarming.time_limit import TimeLimit
from kernelcache.workflows.run.command import CannotStart, Finished, run_command
from kernelcache.workflows.run.scratch import scratch_folder


class Command(NamedTuple):
    """A command, and how it is to be run."""

    words: Sequence[str]
    # How many stand-in GPUs it gets.
    gpus: int
    time_limit: float | None
    # Is told of each run of it, also of one that fails.
    on_pass: Callable[[Pass], None] | None = None


class Used(NamedTuple):
    """The entries that a command used, and whether it ran under a stand-in for every GPU target."""

    entries: list[Entry]
    has_stood_in: bool


def used_by(command: Command, targets: Targets, directory: str | None, report: Report) -> Used:
    """Runs a command, and adds to the report what it could not cache. Raises PrewarmError if it fails.

    A program picks kernels and configs by its GPU, so what it launches on one says too little of another.
    """
    passes: list[Pass] = []
    waiting: list[Gpu | None] = [*targets.gpus] or [None]
    while waiting:
        if passes and waiting[0]:
            warn(f"running the command again, for {waiting[0].name}.")
        passes.append(done := _run(command, waiting.pop(0), directory, report))
        if Note.PADDING in done.notes:
            warn(f"running the command again for {done.title}, for the kernels of padded matrix products.")
            passes.append(_run(command, done.gpu, directory, report, pads=True))
        waiting = [gpu for gpu in waiting if gpu and _may_differ(gpu, done)]
    named = [(each.finished, each.gpu.target if each.gpu else targets.resolved[0]) for each in passes]
    report.left_out += dict.fromkeys(row for finished, target in named for row in bypasses_in(finished, target))
    if bypassed := max(each.finished.journal.totals().bypassed for each in passes):
        report.warnings.append(f"{counted(bypassed, 'compile')} bypassed the cache, and will happen in every run.")
    not_covered = {name: why for each in passes for name, why in each.finished.journal.not_covered().items()}
    report.warnings += [f"Not covered: {name}: {why}." for name, why in not_covered.items()]
    shortfalls.add_to(report, passes)
    entries = {record.entry.id: record.entry for each in passes for record in each.finished.records}
    # No real node needs the stand-in itself.
    wanted = [each for each in entries.values() if each.origin != building.ORIGIN]
    return Used(wanted, any(each.has_stood_in for each in passes))


def bypasses_in(finished: Finished, target: str) -> list[tuple[str, str, str]]:
    """Lists a command's bypasses as kernels that are left out for a target."""
    bypasses = [event for event in finished.journal.events() if event.outcome == BYPASS]
    causes = ((each.title, f"it bypassed the cache: {each.reason}") for each in bypasses)
    return [(name, target, cause) for name, cause in dict.fromkeys(causes)]


def _may_differ(gpu: Gpu, done: Pass) -> bool:
    """Whether the command may compile something else for a GPU than it has in a pass."""
    assert done.gpu
    if Note.STAND_IN in done.notes or (Note.NO_STAND_IN in done.notes and not done.gpu.profile):
        return True
    # Triton's driver knows only the architecture.
    return done.has_stood_in and capability_of(gpu.target) != capability_of(done.gpu.target)


def run_once(command: Command, gpu: Gpu | None, directory: str | None, variables: dict[str, str]) -> Pass:
    """Runs a command for one GPU, or with None on the machine as it is. Raises CannotStart."""
    with scratch_folder() as folder:
        if gpu:
            variables = variables | {PREWARM_VARIABLE: gpu.target, rehearsal.FOLDER_VARIABLE: folder}
            variables[rehearsal.PUBLIC_VARIABLE] = gpu.profile.name if gpu.profile else gpu.name
            variables |= plugging.request_for(gpu.profile, command.gpus) if command.gpus else {}
        limit = TimeLimit(folder, command.time_limit)
        finished = run_command(command.words, directory, record=True, variables=variables, is_over=limit.is_reached)
        has_worked = os.path.exists(os.path.join(folder, rehearsal.ACTIVITY))
        return Pass(gpu, finished, rehearsal.notes_in(folder), limit.reached if finished.status else "", has_worked)


def _run(command: Command, gpu: Gpu | None, directory: str | None, report: Report, *, pads: bool = False) -> Pass:
    variables = {"KERNELCACHE_STRICT": "0"} | ({rehearsal.PADDING_VARIABLE: "1"} if pads else {})
    try:
        done = run_once(command, gpu, directory, variables)
    except CannotStart as error:
        raise PrewarmError(str(error), report) from None
    if command.on_pass:
        command.on_pass(done)
    if done.finished.recording_fault:
        raise PrewarmError(done.finished.recording_fault, report)
    if done.finished.status and not done.ended_because:
        raise PrewarmError(shortfalls.why_it_failed(command.words[0], command.gpus, done), report)
    return done
