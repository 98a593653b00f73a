"""Says what a command could not do without a GPU, and so what the first real node still has to."""

import signal
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kernelcache.compilers.targets import is_cuda
from kernelcache.errors import Cause
from kernelcache.events.outcomes import RETRACED
from kernelcache.support.rehearsal import PUBLIC_VARIABLE, Note
from kernelcache.support.units import counted
from kernelcache.workflows.prewarming.gpus import Gpu
from kernelcache.workflows.prewarming.prewarm_report import Report
from kernelcache.workflows.run.command import Finished

_NAMES_SHOWN = 5
_CUT_SHORT = "the command was ended, and may have had more to compile"
_RECORD = "run one step on a GPU node under `kernelcache run --record step.kcb`"
# By the adapter's name.
_WAYS = {
    "cupy": f"CuPy needs a real GPU: {_RECORD}, and `prewarm --from step.kcb` rebuilds that for any other.",
    "jax": f"JAX needs a real GPU to compile for one: {_RECORD}, and use that as the bundle.",
}


class Pass(NamedTuple):
    """One run of the command, for one GPU if any is a target."""

    gpu: Gpu | None
    finished: Finished
    notes: dict[str, list[str]]
    # The limit that ended it, or "".
    ended_because: str
    # Whether it gave the stand-in GPU any work.
    has_used_the_gpu: bool

    @property
    def has_stood_in(self) -> bool:
        """Whether it learnt of its target: from the stand-in GPU, Triton's stand-in driver or an adapter."""
        return any(each in self.notes for each in (Note.STAND_IN, Note.TRITON_DRIVER, Note.TARGET))

    @property
    def title(self) -> str:
        """Names its GPU."""
        if self.gpu is None:
            return ""
        return self.gpu.profile.name if self.gpu.profile and Note.STAND_IN in self.notes else self.gpu.target


def add_to(report: Report, passes: list[Pass]) -> None:
    """Lists the graphs that a rehearsal could not keep as left out, and adds a warning for all else."""
    retraced: dict[str, list[str]] = {}
    for each in passes:
        if each.ended_because and (row := ("the rest", each.title or "the CPU", _CUT_SHORT)) not in report.left_out:
            report.left_out.append(row)
        for event in each.finished.journal.events():
            if event.outcome == RETRACED and event.cause == Cause.REHEARSED:
                cause = f"{event.reason}, so the first real node retraces it"
                if (row := (event.title, each.title, cause)) not in report.left_out:
                    report.left_out.append(row)
            elif event.outcome == RETRACED and each.gpu:
                retraced.setdefault(event.reason, []).append(event.title)
    report.warnings += [f"Every node retraces {_some_of(names)}: {reason}." for reason, names in retraced.items()]
    report.warnings += _of_the_stand_in_gpu([each for each in passes if Note.STAND_IN in each.notes])
    report.warnings += _of_tritons_driver([each for each in passes if Note.TRITON_DRIVER in each.notes])
    report.warnings += dict.fromkeys(line for each in passes for line in (*_without_a_stand_in(each), *_ending(each)))
    of_jax = [record.entry for record in passes[0].finished.records if record.entry.origin == "jax"]
    if passes[0].gpu and of_jax and not any(is_cuda(each.target) for each in of_jax):
        report.warnings.append(_WAYS["jax"])


def how_it_failed(done: Pass) -> str:
    """Says how a run of the command ended, and on what."""
    status = done.finished.status
    how = f"exited with {status}" if status > 0 else f"was ended by signal {-status}"
    if Note.STAND_IN in done.notes:
        return f"{how} on a stand-in {done.title}"
    if Note.TRITON_DRIVER in done.notes:
        return f"{how} under Triton's stand-in driver for {done.title}, where launches compute nothing"
    return how


def why_it_failed(program: str, gpus: int, done: Pass) -> str:
    """Says that the command failed, and how the lack of a GPU may have caused that."""
    if done.finished.status in (-signal.SIGINT, 128 + signal.SIGINT):
        return f"{program} was interrupted, and no bundle was written; --time-limit ends a command and keeps its work"
    advice = [_WAYS[name] for name in done.notes.get(Note.IMPORTED, ())]
    if Note.STAND_IN in done.notes:
        advice += _lacking([done])
        advice += [
            f"Values are garbage there. A script can skip a check or a call where {PUBLIC_VARIABLE} is set.",
            f"It had {counted(gpus, 'GPU')}. --gpus gives one for each rank, or with 0 no stand-in.",
        ]
    outcome = "no bundle was written" if Note.STAND_IN in done.notes else "nothing was built"
    failure = f"{program} {how_it_failed(done)}, so it may not have used all of its kernels; {outcome}"
    return "\n".join([failure, *_without_a_stand_in(done), *advice])


def _of_the_stand_in_gpu(passes: list[Pass]) -> Iterator[str]:
    if not passes:
        return
    if not any(each.has_used_the_gpu for each in passes):
        yield "torch had a stand-in GPU, and the command gave it no work. Check which device the script chooses."
        return
    cards = " and ".join(dict.fromkeys(each.title for each in passes))
    yield (
        f"Rehearsed on a stand-in for {cards}. Nothing was computed, so the command's values, and any that it saved, "
        "are garbage. `kernelcache run --verify` on a real node checks the entries."
    )
    # Inductor's own kernels are many, and their names say little.
    timed = [name for name in _noted(passes, Note.TUNING) if not name.startswith("triton_")]
    if kernels := len(_noted(passes, Note.TUNING)) - len(timed):
        timed.insert(0, f"the configs of {counted(kernels, 'generated kernel')}")
    if timed:
        yield f"The first real node must still time {_some_of(timed)}, and compile any further kernel that wins."
    if _noted(passes, Note.PADDING):
        yield "To keep graphs that may be padded, turn that off here and on the cluster: TORCHINDUCTOR_SHAPE_PADDING=0."
    yield from _lacking(passes)


def _lacking(passes: list[Pass]) -> Iterator[str]:
    for call in _noted(passes, Note.LACKING):
        # A library that has its own copy of the CUDA runtime asks for it. Most, such as NVRTC, then do without a GPU.
        if call != "cuGetExportTable":
            yield f"The stand-in GPU lacks {call}."
        elif any(each.finished.status and not each.ended_because for each in passes):
            yield f"The stand-in GPU lacks {call}, so a library that links the CUDA runtime statically finds no GPU."


def _without_a_stand_in(done: Pass) -> Iterator[str]:
    for reason in done.notes.get(Note.NO_STAND_IN, ()) if done.gpu else ():
        yield f"torch had no stand-in for {done.gpu and done.gpu.name}: {reason}."


def _ending(done: Pass) -> Iterator[str]:
    if done.ended_because:
        yield (
            f"The command was ended{f' for {done.title}' if done.gpu else ''}, as {done.ended_because}. "
            "Whatever it had compiled is kept. --time-limit sets the time."
        )


def _of_tritons_driver(passes: list[Pass]) -> Iterator[str]:
    if not passes:
        return
    gpus = ", ".join(each.title for each in passes)
    yield f"Triton ran under a stand-in driver for {gpus}: its launches compile, and compute nothing."
    tuned = f", and the tuning results of {', '.join(names)}" if (names := _noted(passes, Note.TUNING)) else ""
    yield (
        f"Only a real GPU can make Triton's launcher libraries{tuned}. "
        "The first run there makes them, in strict mode too."
    )
    if guesses := [
        f"{count} for {each.title}" for each in passes for count in each.notes.get(Note.MULTIPROCESSORS, ())
    ]:
        yield (
            f"The command read the number of multiprocessors, which was guessed: {', '.join(guesses)}. "
            "A kernel that is specialised on it will miss on a model with another number."
        )


def _noted(passes: list[Pass], kind: Note) -> list[str]:
    return sorted({text for each in passes for text in each.notes.get(kind, ())})


def _some_of(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - _NAMES_SHOWN:,} more" if len(distinct) > _NAMES_SHOWN else ""
    return ", ".join(distinct[:_NAMES_SHOWN]) + more
