"""Runs as a table, and one run's events as another."""

import time
from collections.abc import Sequence

from kernelcache.cli.formatting import output
from kernelcache.cli.formatting.run_summary import summary_lines, total_line
from kernelcache.cli.formatting.tables import Column
from kernelcache.events.outcomes import OUTCOMES
from kernelcache.events.report import ReportedEvent, RunReport
from kernelcache.support.units import format_age, format_seconds

_RUN_COLUMNS: list[Column[RunReport]] = [
    Column("RUN", lambda run: run.id[:8]),
    Column("JOB", lambda run: run.job, shrinks_to=14, keeps_end=True),
    Column("HOST", lambda run: run.host, shrinks_to=10, keeps_end=True),
    Column("STARTED", lambda run: format_age(time.time() - run.started)),
    Column("TOOK", lambda run: format_seconds(run.seconds), is_number=True, worth=2),
    Column("STATUS", lambda run: run.ending),
    Column("HITS", lambda run: f"{run.totals.hits:,}", is_number=True),
    Column("MISSES", lambda run: f"{run.totals.misses:,}", is_number=True),
    Column("BYPASSED", lambda run: f"{run.totals.bypassed:,}", is_number=True, worth=3),
    Column("RETRACED", lambda run: f"{run.totals.retraced:,}", is_number=True, worth=3),
    Column("COMPILING", lambda run: format_seconds(run.totals.compile_seconds), is_number=True, worth=1),
]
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


def print_runs(runs: Sequence[RunReport]) -> None:
    """Prints a line for each run. Few jobs retrace, so only they get that column."""
    has_retraced = any(run.totals.retraced for run in runs)
    output.fitted_table(runs, [column for column in _RUN_COLUMNS if has_retraced or column.heading != "RETRACED"])


def print_report(run: RunReport) -> None:
    """Prints what a run was, a line for each of its events, and its summary."""
    started = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(run.started))
    facts = {"run": run.id, "job": run.job, "host": run.host, "started": started}
    output.table(None, (facts | {"took": format_seconds(run.seconds), "status": run.ending}).items())
    if run.events:
        output.line()
        output.fitted_table([event for outcome in OUTCOMES for event in run.with_outcome(outcome)], _EVENT_COLUMNS)
    for line in ("", *summary_lines(run, in_full=True), total_line(run)):
        output.line(line)
