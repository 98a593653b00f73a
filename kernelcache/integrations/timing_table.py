"""TimingTable: shared timings, for a library that times its candidates one by one and then chooses among them."""

import json
import math
from collections import Counter
from collections.abc import Callable

from kernelcache.cache.adapter import Adapter
from kernelcache.cache.query import Query
from kernelcache.entries.entry import TUNING, Entry
from kernelcache.entries.key import Key
from kernelcache.support.job_signals import passed_on

# The ids of the keys that this process has used, and of those that are to be timed again.
_used: set[str] = set()
_forgotten: set[str] = set()


def forget_used() -> None:
    """Has each table that this process has used so far timed once more."""
    _forgotten.update(_used)


class TimingTable:
    """The time that each candidate took on one set of inputs, as one entry. A failure is not kept, as it may pass."""

    def __init__(self, adapter: Adapter, name: str, key: Key) -> None:
        query = Query(key, name, role=TUNING, load=_times_in, sibling=None, accept=lambda _: key.id not in _forgotten)
        self._claim = adapter.find(query).acquire(lock=False)
        # By candidate and turn, since a near tie is timed again.
        self._times: dict[str, float] = self._claim.loaded if self._claim.entry else {}
        self._turns: Counter[str] = Counter()
        self._best, self._has_news = math.inf, False
        _used.add(key.id)
        _forgotten.discard(key.id)

    @passed_on
    def stored(self, candidate: str, launch: Callable[[], object]) -> float | None:
        """Begins a candidate's next turn. Returns its stored time, or None if it has to be timed.

        A candidate that could win with its time has to `launch` here first.
        """
        self._turns[candidate] += 1
        if (time := self._times.get(self._turn_of(candidate))) is None:
            return None
        if time < self._best or self._turns[candidate] > 1:
            try:
                launch()
            # The library's benchmark then meets the same error.
            except Exception:
                return None
        self._best = min(self._best, time)
        return time

    def note(self, candidate: str, time: float) -> None:
        """Keeps the time that a candidate has just taken."""
        if math.isfinite(time):
            self._times[self._turn_of(candidate)], self._best, self._has_news = time, min(self._best, time), True

    def publish(self) -> list[str]:
        """Shares the table, if any of its times are new. Returns the stamps of the builds that its times are in."""
        builds = [self._claim.entry]
        if self._has_news:
            builds.append(self._claim.publish(json.dumps(self._times).encode()))
        return [each.stamp for each in builds if each]

    def _turn_of(self, candidate: str) -> str:
        return f"{candidate} #{self._turns[candidate]}"


def _times_in(entry: Entry) -> dict[str, float]:
    times = {name: float(each) for name, each in json.loads(entry.binary).items()}
    if not all(map(math.isfinite, times.values())):
        raise ValueError("a time is not finite")
    return times
