"""Ledger: decides which of the signals that reached `run` did not reach the job."""

import signal
from collections.abc import Collection
from typing import NamedTuple

# systemd and Slurm signal a cgroup's processes one by one. So a signal waits this long for the bystander's copy,
HOLD_SECONDS = 0.25
# and the bystander's copy waits this long for ours, which delays nothing.
_REMEMBER_SECONDS = 1.0
# `timeout` signals its child and at once its group. A process that has not run in between gets one signal.
_MERGE_SECONDS = 0.1
# Signals from this number up are real-time ones, which queue and never merge.
_FIRST_QUEUED = 32
STOPPING = frozenset({signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU})


class _Copy(NamedTuple):
    number: int
    time: float


class Ledger:
    """Pairs the signals that `run` has caught with those that the bystander has seen. The rest are due to the job."""

    def __init__(self) -> None:
        self._held: list[_Copy] = []
        self._seen: list[_Copy] = []

    def add(self, caught: list[int], seen: list[int], now: float) -> None:
        """Takes in what each of the two has got since the last call."""
        self._held += [_Copy(number, now) for number in caught]
        self._seen = [copy for copy in self._seen if now - copy.time < _REMEMBER_SECONDS]
        self._seen += [_Copy(number, now) for number in seen if number >= _FIRST_QUEUED]
        for number in {number for number in seen if number < _FIRST_QUEUED}:
            self._seen.append(_Copy(number, now))
            self._merge(number, now)
        self._seen = [copy for copy in self._seen if not self._pair(copy.number)]
        # Our copies of these may have been dropped, and they must not pair with later ones.
        dropped = {each for number in caught for each in _dropped_by(number)}
        self._seen = [copy for copy in self._seen if copy.number not in dropped]

    def next_due(self) -> float | None:
        """Returns when the next signal is due, or None if none is held."""
        return self._held[0].time + HOLD_SECONDS if self._held else None

    def take_due(self, now: float) -> list[int]:
        """Returns the signals that are to be sent to the job by now, in the order of their arrival."""
        due = [copy.number for copy in self._held if copy.time + HOLD_SECONDS <= now]
        del self._held[: len(due)]
        return due

    def _pair(self, number: int) -> bool:
        """Strikes out our latest copy of a signal, and returns whether there was one."""
        places = [at for at, copy in enumerate(self._held) if copy.number == number]
        if places:
            # The bystander's copies of these may have been dropped.
            earlier = [copy for copy in self._held[: places[-1]] if copy.number not in _dropped_by(number)]
            self._held = earlier + self._held[places[-1] + 1 :]
        return bool(places)

    def _merge(self, number: int, now: float) -> None:
        recent = [copy for copy in self._held if copy.number == number and now - copy.time <= _MERGE_SECONDS]
        for copy in recent[1:]:
            self._held.remove(copy)


def _dropped_by(number: int) -> Collection[int]:
    """The kernel drops a pending stop when SIGCONT comes, and the reverse."""
    if number == signal.SIGCONT:
        return STOPPING
    return [signal.SIGCONT] if number in STOPPING else []
