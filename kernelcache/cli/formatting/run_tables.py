"""Runs as a table, and one run's events as another."""

import re
import textwrap
import time
from collections.abc import Sequence

from kernelcache.cli.formatting import output
from kernelcache.cli.formatting.run_summary import summary_lines, total_line
from kernelcache.cli.formatting.tables import Column, fitted_lines, shortened
from kernelcache.events.outcomes import OUTCOMES
from kernelcache.events.report import ENDED, ReportedEvent, RunReport
from kernelcache.support.log import printable
from kernelcache.support.units import format_age, format_seconds
from kernelcache.workflows.launches import Launch, labels_text, status_of

_LABELS: Column[Launch] = Column("LABELS", lambda launch: labels_text(launch.labels))
_CAUSE: Column[Launch] = Column("CAUSE", lambda launch: "; ".join(filter(None, (launch.cause, launch.failure))))
_RUN_COLUMNS: list[Column[Launch]] = [
    Column("RUN", lambda launch: launch.first.id[:8]),
    Column("JOB", lambda launch: launch.job, shrinks_to=14, keeps_end=True),
    Column("HOST", lambda launch: launch.hosts, shrinks_to=10, keeps_end=True, worth=7),
    Column("USER", lambda launch: launch.user, shrinks_to=8),
    Column("STARTED", lambda launch: _short_age(time.time() - launch.started)),
    Column("TOOK", lambda launch: format_seconds(launch.seconds), is_number=True, worth=2),
    Column("STATE", lambda launch: launch.state),
    Column("STATUS", lambda launch: launch.status),
    Column("VERDICT", lambda launch: launch.verdict),
    Column("HITS", lambda launch: f"{launch.totals.hits:,}", is_number=True, worth=5),
    Column("MISSES", lambda launch: f"{launch.totals.misses:,}", is_number=True, worth=6),
    Column("BYPASSED", lambda launch: f"{launch.totals.bypassed:,}", is_number=True, worth=3),
    Column("RETRACED", lambda launch: f"{launch.totals.retraced:,}", is_number=True, worth=3),
    Column("COMPILING", lambda launch: format_seconds(launch.compiling), is_number=True, worth=1),
    Column("VERSIONS", lambda launch: launch.versions, worth=1),
    _LABELS,
    _CAUSE,
]
_LATEST_COLUMNS: list[Column[Launch]] = [
    Column("JOB", lambda launch: launch.job, shrinks_to=14, keeps_end=True),
    Column("GPU", lambda launch: launch.gpus, shrinks_to=16),
    Column("LAST RUN", lambda launch: _short_age(time.time() - launch.started)),
    Column("RUN", lambda launch: launch.first.id[:8], worth=3),
    Column("USER", lambda launch: launch.user, worth=2),
    Column("VERSIONS", lambda launch: launch.versions),
    _LABELS._replace(worth=1),
]
# These are left out if no run has anything to show in them.
_OPTIONAL = ("USER", "RETRACED", "VERSIONS", "LABELS", "CAUSE")
_INDENT = " " * 10
_MAX_LINES_BELOW = 4
_EVENT_COLUMNS: list[Column[ReportedEvent]] = [
    Column("OUTCOME", lambda event: event.outcome + (f" x{event.times:,}" if event.times > 1 else "")),
    Column("ID", lambda event: event.id[:8], worth=3),
    Column("NAME", lambda event: event.title, shrinks_to=20, keeps_end=True),
    Column("ORIGIN", lambda event: event.origin, shrinks_to=10),
    Column("TARGET", lambda event: event.target, worth=1),
    Column("TIER", lambda event: event.tier),
    Column("RANK", lambda event: "" if event.rank is None else str(event.rank), is_number=True),
    Column("COMPILE", lambda event: format_seconds(event.seconds), is_number=True, worth=2),
]


def print_runs(launches: Sequence[Launch]) -> None:
    """Prints a line for each launch. Where a terminal has no room for its labels and its cause, they go below it."""
    columns = [
        column
        for column in _RUN_COLUMNS
        if column.heading not in _OPTIONAL or any(column.text_of(each) not in ("", "0") for each in launches)
    ]
    width = output.width()
    needed = fitted_lines(launches, [each for each in columns if not each.worth or each.shrinks_to], None)
    if width is None or all(shortened(line, width) == line for line in needed):
        output.fitted_table(launches, columns)
        return
    header, *lines = fitted_lines(launches, [each for each in columns if each not in (_LABELS, _CAUSE)], width)
    output.line(header, bold=True)
    for launch, line in zip(launches, lines, strict=True):
        output.line(line)
        labels, cause = _LABELS.text_of(launch), _CAUSE.text_of(launch)
        together, room = f"{labels}  {cause}".strip(), max(width - len(_INDENT), 20)
        for text in [together] if len(together) <= room else [labels, cause]:
            for below in textwrap.wrap(printable(text), room, max_lines=_MAX_LINES_BELOW, placeholder="..."):
                output.line(_INDENT + below)


def print_latest(launches: Sequence[Launch]) -> None:
    """Prints where each job last ran, and on which versions."""
    output.fitted_table(launches, _LATEST_COLUMNS)


def _short_age(seconds: float) -> str:
    """Writes an age like 2d ago, in the units that --since takes."""
    return re.sub(r"(?<=\d) (\w)\w+", r"\1", format_age(seconds))


def print_report(run: RunReport) -> None:
    """Prints what a run was, a line for each of its events, and its summary."""
    facts = {
        "run": run.id,
        "job": run.job,
        "launch": run.launch,
        "host": run.host,
        "user": run.user,
        "labels": labels_text(run.labels),
        "versions": ", ".join(f"{library} {version}" for library, version in run.versions.items()),
        "started": _date(run.started),
        "took" if run.state == ENDED else "seen for": format_seconds(run.seconds),
        "state": run.state if run.state == ENDED else f"{run.state}, last heard from at {_date(run.updated)}",
        "status": status_of(run),
        "verdict": f"{run.verdict}: {run.failure}" if run.failure else run.verdict,
    }
    output.table(None, [fact for fact in facts.items() if fact[1]])
    if run.events:
        output.line()
        output.fitted_table([event for outcome in OUTCOMES for event in run.with_outcome(outcome)], _EVENT_COLUMNS)
    for line in ("", *summary_lines(run, in_full=True), total_line(run)):
        output.line(line)


def _date(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(moment))
