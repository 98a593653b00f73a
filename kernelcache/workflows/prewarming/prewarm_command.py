"""Runs the command of `prewarm`: once, or once for each GPU if Triton's stand-in driver has served it."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from kernelcache.compilers.targets import PREWARM_VARIABLE, STAND_IN_VARIABLE, StandInUse, distinct_gpus
from kernelcache.entries.entry import Entry
from kernelcache.errors import PrewarmError
from kernelcache.events.outcomes import BYPASS
from kernelcache.support.units import counted
from kernelcache.workflows.prewarming.prewarm_report import Report
from kernelcache.workflows.run.command import CannotStart, Finished, run_command
from kernelcache.workflows.run.scratch import scratch_folder

# What the stand-in was asked, each with the texts that it noted.
_Uses = dict[str, list[str]]


class Used(NamedTuple):
    """The entries that a command used, and whether it ran under the stand-in for every GPU target."""

    entries: list[Entry]
    has_stood_in: bool


def used_by(command: Sequence[str], targets: list[str], directory: str | None, report: Report) -> Used:
    """Runs a command, and adds to the report what it could not cache. Raises PrewarmError if it fails.

    A program picks kernels and configs by its GPU, so what it launches on one says too little of another.
    """
    entries: dict[str, Entry] = {}
    uses_by_gpu: dict[str, _Uses] = {}
    not_covered: dict[str, str] = {}
    bypassed = 0
    for gpu in distinct_gpus(targets) or [""]:
        finished, uses = _run(command, gpu, directory, report)
        entries |= {record.entry.id: record.entry for record in finished.records}
        report.left_out += bypasses_in(finished, gpu or targets[0])
        bypassed = max(bypassed, finished.journal.totals().bypassed)
        not_covered |= finished.journal.not_covered()
        if StandInUse.TARGET not in uses:
            break
        uses_by_gpu[gpu] = uses
    if bypassed:
        report.warnings.append(f"{counted(bypassed, 'compile')} bypassed the cache, and will happen in every run.")
    report.warnings += [f"Not covered: {name}: {why}." for name, why in not_covered.items()]
    if uses_by_gpu:
        report.warnings += _limits(uses_by_gpu)
    return Used(list(entries.values()), bool(uses_by_gpu))


def bypasses_in(finished: Finished, target: str) -> list[tuple[str, str, str]]:
    """Lists a command's bypasses as kernels that are left out for a target."""
    bypasses = [event for event in finished.journal.events() if event.outcome == BYPASS]
    causes = ((each.title, f"it bypassed the cache: {each.reason}") for each in bypasses)
    return [(name, target, cause) for name, cause in dict.fromkeys(causes)]


def _run(command: Sequence[str], gpu: str, directory: str | None, report: Report) -> tuple[Finished, _Uses]:
    with scratch_folder() as folder:
        path = os.path.join(folder, "uses")
        variables = {"KERNELCACHE_STRICT": "0"} | ({PREWARM_VARIABLE: gpu, STAND_IN_VARIABLE: path} if gpu else {})
        try:
            finished = run_command(command, directory, record=True, variables=variables)
        except CannotStart as error:
            raise PrewarmError(str(error), report) from None
        uses = _read_uses(path)
    if finished.recording_fault:
        raise PrewarmError(finished.recording_fault, report)
    if finished.status:
        how = f"exited with {finished.status}" if finished.status > 0 else f"was ended by signal {-finished.status}"
        if uses:
            how += f" under Triton's stand-in driver for {gpu}, where launches compute nothing"
        raise PrewarmError(f"{command[0]} {how}, so it may not have used all of its kernels; nothing was built", report)
    return finished, uses


def _read_uses(path: str) -> _Uses:
    uses: _Uses = {}
    if os.path.exists(path):
        with open(path, encoding="utf-8", errors="replace") as file:
            for line in sorted(set(file.read().splitlines())):
                use, _, text = line.partition(" ")
                uses.setdefault(use, []).append(text)
    return uses


def _limits(uses_by_gpu: dict[str, _Uses]) -> list[str]:
    """Says what a run under the stand-in did not do, and what it guessed."""
    tuned = sorted({name for uses in uses_by_gpu.values() for name in uses.get(StandInUse.TUNING, ())})
    lines = [
        f"Triton ran under a stand-in driver for {', '.join(uses_by_gpu)}: its launches compile, and compute nothing.",
        "Only a real GPU can make Triton's launcher libraries"
        + (f", and the tuning results of {', '.join(tuned)}" if tuned else "")
        + ". The first run there makes them, in strict mode too.",
    ]
    guesses = [
        f"{count} for {gpu}" for gpu, uses in uses_by_gpu.items() for count in uses.get(StandInUse.MULTIPROCESSORS, ())
    ]
    if guesses:
        lines.append(
            f"The command read the number of multiprocessors, which was guessed: {', '.join(guesses)}. "
            "A kernel that is specialised on it will miss on a model with another number."
        )
    return lines
