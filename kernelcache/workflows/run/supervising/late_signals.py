"""What a signal does to `run` once its job has ended: it hurries the last steps, and loses nothing of the job's."""

import os
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import TypeVar

from kernelcache.support.threads import in_background
from kernelcache.workflows.run.supervising.catcher import ENDING, Catcher

T = TypeVar("T")

# The signal that ended the job may reach `run` a little later, so a remote that works still gets time for the report.
_REMOTE_SECONDS = 2.0
# Past this, a local step is stuck too, such as a write to a pipe that nobody reads.
_STUCK_SECONDS = 20.0
_POLL_SECONDS = 0.05

_is_holding = False
_signalled_at: float | None = None


def hold_back() -> None:
    """Keeps signals from acting on this process from the end of its job until it exits."""
    global _is_holding
    _is_holding = True


def take_over(catcher: Catcher, unsent: list[int], status: int) -> bool:
    """Goes on catching after a job's end, if `hold_back` was called. `unsent` came too late for the job."""
    if _is_holding:
        in_background(lambda: _watch(catcher, unsent, status), "signals")
    return _is_holding


def is_hurried() -> bool:
    """Whether a signal has asked this process to end since its job did."""
    return _signalled_at is not None


def unless_hurried(work: Callable[[], T], default: T, *, share: float = 1.0) -> T:
    """Returns the result of a step that waits for a remote, or `default` soon after a signal asks `run` to end.

    A step that is given up goes on in the background until the process exits. One with a `share` below 1 gets only so
    much of the time, and leaves the rest to the steps after it.
    """
    outcomes: SimpleQueue[tuple[T, BaseException | None]] = SimpleQueue()

    def run() -> None:
        try:
            outcomes.put((work(), None))
        except BaseException as error:
            outcomes.put((default, error))

    if _is_too_late(share):
        return default
    if not (_is_holding and in_background(run, "after-the-job")):
        return work()
    while not _is_too_late(share):
        try:
            result, error = outcomes.get(timeout=_POLL_SECONDS)
        except Empty:
            continue
        if error:
            raise error
        return result
    return default


def _is_too_late(share: float) -> bool:
    return _signalled_at is not None and time.monotonic() >= _signalled_at + share * _REMOTE_SECONDS


def _watch(catcher: Catcher, numbers: list[int], status: int) -> None:
    global _signalled_at
    while not (ending := [number for number in numbers if number in ENDING and not catcher.was_ignored(number)]):
        time.sleep(_POLL_SECONDS)
        numbers = catcher.take()
    _signalled_at = time.monotonic()
    time.sleep(_STUCK_SECONDS)
    # Never 0, as the step that is stuck may be a recording or the verdict of --require-warm.
    os._exit(status if status > 0 else 128 + (-status or ending[0]))
