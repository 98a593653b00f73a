"""Says why a cell's command does not show what a node will need. A build and a check both go by this."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress

from kernelcache.compilers.targets import fits, is_cuda
from kernelcache.entries.entry import Entry
from kernelcache.errors import ArgumentError
from kernelcache.integrations.stand_in.building import ORIGIN as STAND_IN
from kernelcache.support.rehearsal import CELL_VARIABLE, Note
from kernelcache.workflows.prewarming.plans.cells import Cell
from kernelcache.workflows.prewarming.shortfalls import Pass, how_it_failed

ACCEPT_BYPASSES = "may_bypass = true in the job accepts that"
_ASKS_FOR_NOTHING = "the command asked the cache for nothing, as when its build tree is up to date"
_NEEDS_A_GPU = "if it needs a GPU, set real_gpu = true"
_FIRST_LINE_BYTES = 256


def check_program(cell: Cell) -> None:
    """Raises ArgumentError for the mistakes of which the system would say only that there is no such file."""
    program = cell.command[0]
    if not (path := shutil.which(program)):
        if " " in program:
            raise ArgumentError(f'{program!r} is no program; give each word by itself, or write ["sh", "-c", "LINE"]')
        return
    with suppress(OSError), open(path, "rb") as file:
        if (line := file.readline(_FIRST_LINE_BYTES)).startswith(b"#!") and line.endswith(b"\r\n"):
            raise ArgumentError(f"{program} cannot be run, as its lines end in CRLF; save it with LF")


def why_unfinished(cell: Cell, done: Pass) -> str:
    """Says why a run of the command may not have shown all of its kernels, or returns ""."""
    journal = done.finished.journal
    if done.ended_because:
        return f"it was cut short, as {done.ended_because}"
    if done.finished.status:
        advice = f"; {_NEEDS_A_GPU}" if Note.IMPORTED in done.notes else ""
        return f"{cell.command[0]} {how_it_failed(done)}{advice}"
    for origin, why in journal.failed_adapters.items():
        return f"the adapter for {origin} failed: {why}"
    if journal.may_lack_lines:
        return "TMPDIR is full, so a compile may not have been noted"
    if not journal.nameless and all(event.origin == STAND_IN for event in journal.events()):
        not_covered = (f"{name} is not covered: {why}" for name, why in journal.not_covered().items())
        return "; ".join([_ASKS_FOR_NOTHING, *not_covered])
    return done.finished.recording_fault


def asked_for_by_a_node(done: Pass) -> list[Entry]:
    """Lists the entries that the command has used, but for the stand-in GPU itself."""
    return [each.entry for each in done.finished.records if each.entry.origin != STAND_IN]


def for_other_targets(kernels: list[Entry], served: Iterable[str], cell: Cell, done: Pass) -> Iterator[str]:
    """Names each library whose kernels are all for another target, as JAX's are for the CPU where there is no GPU.

    `served` are the libraries for which a recipe has given a build for the cell's target.
    """
    served = {*served, *(each.origin for each in kernels if fits(each.target, cell.gpu.target))}
    for each in kernels:
        # A job that knows of its GPU may also have kernels for the CPU.
        is_meant = (done.has_stood_in or cell.real_gpu) and not is_cuda(each.target) and each.origin != "jax"
        if each.target and each.origin not in served and not is_meant:
            advice = f"list that in targets, or have the command read {CELL_VARIABLE}"
            if is_cuda(cell.gpu.target) and not (is_cuda(each.target) or cell.real_gpu):
                advice = f'{_NEEDS_A_GPU}, or else targets = ["cpu"]'
            yield f"{each.name or each.id[:8]} is for {each.target}, which says nothing of {cell.gpu.name}; {advice}"
    if not (done.has_stood_in or served):
        for reason in done.notes.get(Note.NO_STAND_IN, ()):
            yield f"torch had no stand-in for {cell.gpu.name}: {reason}"
