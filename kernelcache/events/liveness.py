"""When a run is heard from, and what its silence means."""

from kernelcache.events.report import RunReport


def is_wanted(report: RunReport, job: str | None, since: float | None) -> bool:
    """Whether a run is of a job, and went on at the time `since` or later. None stands for any."""
    return job in (None, report.job) and (since is None or report.started + report.seconds >= since)
