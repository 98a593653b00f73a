"""How often a run is heard from, and what its silence means."""

import time

from kernelcache.events.report import LOST, RUNNING, RunReport

_SHORTEST_SECONDS, _LONGEST_SECONDS = 30.0, 600.0
# Two heartbeats may go astray, and the third be late.
_BEATS_OF_SILENCE = 3.5


def beat_seconds(age: float) -> float:
    """Returns the time between the heartbeats of a run of this age. It grows, so that long jobs cost little."""
    return min(max(age / 10, _SHORTEST_SECONDS), _LONGEST_SECONDS)


def as_of_now(report: RunReport, heard: float) -> RunReport:
    """Returns a report with the state `lost` if it is running, and has been silent for too long since `heard`.

    For a remote's report that is the time when the remote stored it, since the node's own clock may be wrong.
    """
    is_silent = time.time() - heard > _BEATS_OF_SILENCE * beat_seconds(report.seconds)
    return report._replace(state=LOST) if report.state == RUNNING and is_silent else report


def in_state_of(summary: RunReport, whole: RunReport) -> RunReport:
    """Gives a run's whole report the state that its summary was found in, unless the run has been heard since."""
    is_the_same = whole.state == RUNNING and whole.seconds <= summary.seconds
    return whole._replace(state=summary.state) if is_the_same else whole


def is_wanted(report: RunReport, job: str | None, since: float | None) -> bool:
    """Whether a run is of a job, and went on at the time `since` or later. None stands for any."""
    return job in (None, report.job) and (since is None or report.started + report.seconds >= since)
