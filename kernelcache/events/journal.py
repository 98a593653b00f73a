"""The journal of a run: a file to which each process of the job appends lines of JSON. The report is made of it.

A line is written at once, so a job that is killed loses none, but for the last few repeats of a frequent event.
"""

import json
import os
import sys
from collections import defaultdict
from contextlib import suppress
from typing import Any

from kernelcache.events.journal_format import (
    COMPARED,
    COUNTED,
    ERROR,
    EVENT,
    EXITING,
    FAILED,
    FILE,
    GPU,
    SPAN,
    STARTED,
    TIMED,
)
from kernelcache.events.membership import runs
from kernelcache.support import forks, gpu_profile, rehearsal
from kernelcache.support.locks import Lock

# A job may make new kernels without end. Past either limit, its events are only summed by their outcome.
_MAX_BYTES, _MAX_LINES = 64 << 20, 100_000
_MAX_TEXT = 500
# Of one process. Spans may not use up the room that events need.
_MAX_SPANS, _MAX_BYTES_WITH_SPANS = 50_000, 32 << 20
# Repeats wait until they come to this share of those that are written, so a million take about a thousand lines.
_UNWRITTEN_SHARE = 0.01
# As torchrun, Slurm, Open MPI and MPICH set them.
_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK")

# The runs that it is for, its kind, and its fields.
_Line = tuple[str, str, tuple[tuple[str, Any], ...]]


class _Tally:
    """How often a line has been written, and what has yet to be."""

    written, times, seconds = 0, 0, 0.0


# Re-entrant, as a signal handler may count too.
_mutex = Lock()
_tallies: dict[_Line, _Tally] = defaultdict(_Tally)
_is_full = _has_noted_gpu = False
_spans_left = _MAX_SPANS
# By each run's folder: the descriptor of its journal, and that file's status. A job may use up its descriptors or drop
# its privileges, and must still be heard after that.
_open: dict[str, tuple[int, os.stat_result]] = {}


def note(kind: str, times: int = 1, seconds: float = 0.0, **fields: Any) -> None:
    """Adds a line to the journal of each run that is under way. One of a kind that is not counted is written once.

    A negative `times` takes an event back.
    """
    if _is_full and kind == EVENT:
        fields = {"outcome": fields["outcome"]}
    elif _is_full and kind not in (ERROR, TIMED, COMPARED, FAILED):
        return
    line = runs(), kind, tuple(fields.items())
    with forks.no_fork(), _mutex:
        tally = _tallies[line]
        if kind in COUNTED or not tally.written:
            tally.times += times
            tally.seconds += times * seconds
            if abs(tally.times) > tally.written * _UNWRITTEN_SHARE:
                _write(line, tally)


def note_span(work: str, started: float, ended: float) -> None:
    """Notes that a span of the monotonic clock, which all processes of a machine share, went to some work."""
    global _spans_left
    if _spans_left > 0:
        with forks.no_fork(), _mutex:
            sizes = _append(runs(), {"kind": SPAN, "work": work, "span": (started, ended)})
            _spans_left = _spans_left - 1 if max(sizes, default=0) < _MAX_BYTES_WITH_SPANS else 0


def ancestors() -> tuple[int, ...]:
    """Returns this process's parent and, where that can be read, its grandparent."""
    parent = os.getppid()
    with suppress(OSError, ValueError, IndexError), open(f"/proc/{parent}/stat", "rb") as file:
        return parent, int(file.read().rpartition(b")")[2].split()[1])
    return (parent,)


def note_gpu() -> None:
    """Notes the profile of this process's GPU, the first time that it has one."""
    global _has_noted_gpu
    # Every library that drives a GPU has imported it, and no other job should pay for that.
    if not _has_noted_gpu and "ctypes" in sys.modules and (profile := gpu_profile.profile_in_use()):
        _has_noted_gpu = True
        if not rehearsal.card():
            note(GPU, **profile._asdict())


def _write(line: _Line, tally: _Tally) -> None:
    """Appends a line. If no journal takes it, it is tried again with its next repeat, and at the end."""
    global _is_full
    folders, kind, items = line
    fields = {name: value[:_MAX_TEXT] if kind == EVENT and type(value) is str else value for name, value in items}
    times, seconds = tally.times, tally.seconds
    if kind in (*COUNTED, STARTED):
        fields |= {"times": times, "seconds": seconds, "rank": _rank(), "process": os.getpid()}
    if sizes := _append(folders, {"kind": kind} | fields):
        tally.written, tally.times, tally.seconds = tally.written + times, tally.times - times, tally.seconds - seconds
    _is_full = _is_full or max(sizes, default=0) >= _MAX_BYTES or len(_tallies) >= _MAX_LINES


def _append(folders: str, fields: dict[str, Any]) -> list[int]:
    """Writes a line to each journal, and returns the sizes of those that took it."""
    # The first newline ends a line that a full disk has cut short.
    data, sizes = f"\n{json.dumps(fields)}\n".encode(), []
    for folder in filter(None, folders.split(os.pathsep)):
        # One append is never mixed with another process's.
        with suppress(OSError):
            if os.write(descriptor := _descriptor_for(folder), data) == len(data):
                sizes.append(os.fstat(descriptor).st_size)
    return sizes


def _descriptor_for(folder: str) -> int:
    """Returns the descriptor of a run's journal. The job may have closed it, and given its number to another file."""
    with suppress(KeyError, OSError):
        descriptor, status = _open[folder]
        if os.path.samestat(os.fstat(descriptor), status):
            return descriptor
    descriptor = os.open(os.path.join(folder, FILE), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    _open[folder] = descriptor, os.fstat(descriptor)
    return descriptor


def _rank() -> int | None:
    texts = (os.environ.get(variable, "").strip() for variable in _RANK_VARIABLES)
    return next((int(text) for text in texts if text.isdecimal() and len(text) < 10), None)


def _write_the_rest() -> None:
    with forks.no_fork(), _mutex:
        for line, tally in list(_tallies.items()):
            if tally.times:
                _write(line, tally)
        if _tallies:
            note(EXITING, parent=os.getppid())


os.register_at_fork(after_in_child=_tallies.clear)
forks.at_any_exit(_write_the_rest)
