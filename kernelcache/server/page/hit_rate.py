"""The hit rate of runs over a period: of the kernels that jobs needed, the share that they did not compile."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from kernelcache.events.report import RunReport, Totals
from kernelcache.workflows.launches import summed

_HOUR, _DAY = 3600, 86_400


class Period(NamedTuple):
    """A stretch of time up to now, and how the chart divides it. Its bars start on whole hours or days, in UTC."""

    name: str
    bars: int
    bar_seconds: int
    # For `time.strftime`.
    label: str


PERIODS = {
    "24h": Period("24 hours", 24, _HOUR, "%H:%M"),
    "7d": Period("7 days", 28, 6 * _HOUR, "%b %d %H:%M"),
    "30d": Period("30 days", 30, _DAY, "%b %d"),
    "1y": Period("52 weeks", 52, 7 * _DAY, "%Y-%m-%d"),
}
_DEFAULT = "30d"


class Bar(NamedTuple):
    """The runs that started in one part of a period."""

    label: str
    runs: int
    totals: Totals


class History(NamedTuple):
    """The runs of a period: in all, and bar by bar from the oldest."""

    period: Period
    runs: int
    totals: Totals
    bars: list[Bar]


def period_for(seconds: float | None) -> str:
    """Names the shortest period that is at least this long, or else the longest."""
    if seconds is None:
        return _DEFAULT
    return next((name for name, each in PERIODS.items() if each.bars * each.bar_seconds >= seconds), [*PERIODS][-1])


def history_of(runs: Iterable[RunReport], period_name: str) -> History:
    """Sums runs by when they started. One from a node whose clock is ahead counts as having started now."""
    period = PERIODS.get(period_name.lower(), PERIODS[_DEFAULT])
    last = int(time.time() // period.bar_seconds)
    groups: dict[int, list[Totals]] = {number: [] for number in range(last - period.bars + 1, last + 1)}
    for run in runs:
        if (number := min(int(run.started // period.bar_seconds), last)) in groups:
            groups[number].append(run.totals)
    bars = [
        Bar(time.strftime(period.label, time.gmtime(number * period.bar_seconds)), len(group), summed(group))
        for number, group in groups.items()
    ]
    return History(period, sum(bar.runs for bar in bars), summed([bar.totals for bar in bars]), bars)


def format_rate(part: int, whole: int) -> str:
    """Writes a share like 25% or 99.9%. It says 100% only of all, and 0% only of none."""
    if not whole:
        return "-"
    percent = 100 * part / whole
    if 0 < part < whole:
        percent = min(max(percent, 0.1), 99.9)
    return f"{percent:.1f}".removesuffix(".0") + "%"
