"""The journal of a run: a file to which each process of the job appends a line of JSON for each event.

A line is written at once, so a job that is killed loses none. A repeat of an event is only counted.
"""

import json
import os
from collections import Counter
from contextlib import suppress

from kernelcache.events.counters import RUN_VARIABLE
from kernelcache.support import forks

FILE = "journal"
# The kinds of line: an event, the start of a compile, an entry that was used, a store or a bundle that was searched.
EVENT, STARTED, USED, FOLDER, BUNDLE = "event", "started", "used", "folder", "bundle"
# A folder in which uploads are noted as owed, and an event that no longer counts.
LEDGER, TAKEN_BACK = "ledger", "taken back"
# And those that decide a run's status: a verdict of `run --verify`, and an adapter's fault.
COMPARED, FAILED = "compared", "failed"
# A job may make new kernels without end, so its journal stops here. The counters go on, as do those two.
MAX_BYTES = 64 << 20
_MAX_TEXT = 500
_MAX_REMEMBERED = 100_000
# As torchrun, Slurm, Open MPI and MPICH set them.
_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK")

# How often each line has come again since it was written, by the runs that it was written for.
_repeats: Counter[tuple[str, str, tuple[tuple[str, object], ...]]] = Counter()


def note(kind: str, **fields: object) -> None:
    """Adds a line to the journal of each run that is under way, unless this process has written the same."""
    line = os.environ.get(RUN_VARIABLE, ""), kind, tuple(fields.items())
    if line in _repeats:
        _repeats[line] += kind == EVENT
        return
    if len(_repeats) < _MAX_REMEMBERED:
        _repeats[line] = 0
    _write(line[0], kind, fields)


def take_back(**fields: object) -> None:
    """Undoes one `note` of an event."""
    line = os.environ.get(RUN_VARIABLE, ""), EVENT, tuple(fields.items())
    if _repeats[line]:
        _repeats[line] -= 1
    else:
        del _repeats[line]
        _write(line[0], TAKEN_BACK, fields)


def _write(runs: str, kind: str, fields: dict[str, object]) -> None:
    if kind in (EVENT, STARTED, TAKEN_BACK):
        fields = {name: value[:_MAX_TEXT] if isinstance(value, str) else value for name, value in fields.items()}
        fields |= {"rank": _rank(), "process": os.getpid()}
    data = f"{json.dumps({'kind': kind} | fields)}\n".encode()
    for folder in filter(None, runs.split(os.pathsep)):
        # One append is never mixed with another process's.
        with suppress(OSError), open(os.path.join(folder, FILE), "ab", buffering=0) as file:
            if file.tell() < MAX_BYTES or kind in (COMPARED, FAILED):
                file.write(data)


def _rank() -> int | None:
    texts = (os.environ.get(variable, "").strip() for variable in _RANK_VARIABLES)
    return next((int(text) for text in texts if text.isdecimal() and len(text) < 10), None)


def _write_repeats() -> None:
    for line, count in list(_repeats.items()):
        if count:
            _repeats[line] = 0
            runs, kind, fields = line
            _write(runs, kind, dict(fields, times=count))


os.register_at_fork(after_in_child=_repeats.clear)
forks.at_any_exit(_write_repeats)
