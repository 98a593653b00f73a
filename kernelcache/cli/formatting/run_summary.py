"""Writes a run's report for people: as the lines that end `run`, and as a GitHub Actions step summary."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from kernelcache.cli.formatting.tables import table_lines
from kernelcache.events.comparisons import DIFFERENT, NOT_COMPARED, SAME, Verification
from kernelcache.events.outcomes import BYPASS, MISS, RETRACED
from kernelcache.events.report import ReportedEvent, RunReport, Totals, totals_by
from kernelcache.support.imports import late
from kernelcache.support.log import printable
from kernelcache.support.units import counted, format_seconds

if TYPE_CHECKING:
    import html
else:
    html = late("html")

_MISSES_SHOWN = 5
_REASONS_SHOWN = 10
_NAMES_SHOWN = 5
# GitHub drops a step's whole summary if it is over 1 MiB.
_MAX_STEP_CHARACTERS = 100_000
# As references, these stay text even for a reader that takes the block for Markdown.
_MARKDOWN = {ord(mark): f"&#{ord(mark)};" for mark in "`[]|"}


def summary_lines(report: RunReport, *, in_full: bool) -> list[str]:
    """Says whether a run was warm and why not, sums it up, and names all but its hits. `in_full` omits none."""
    lines = [report.headline]
    if report.events:
        lines += _origins_table(totals_by(report.events, lambda event: event.origin or "-"))
        lines.append("Both times are sums over kernels, not wall time.")
    if report.spent:
        spent = sorted(report.spent.items(), key=lambda each: -each[1])
        lines.append(f"wall time: {', '.join(f'{format_seconds(seconds)} {work}' for work, seconds in spent)}")
    if report.timings:
        lines.append(f"tuning: {counted(report.timings, 'benchmark')} took {format_seconds(report.tuning_seconds)}")
    lines += _missed(report, None if in_full else _MISSES_SHOWN)
    lines += [f"not cached: {line}" for line in _by_reason(_reasons_for(report, BYPASS), in_full)]
    lines += [f"retraced: {line}" for line in _by_reason(_reasons_for(report, RETRACED), in_full)]
    lines += [f"not covered: {name}: {why}" for name, why in report.not_covered.items()]
    if report.owed:
        lines.append(
            f"{counted(report.owed, 'upload')} still owed to the remote; the next job on this node tries again"
        )
    if report.events_left_out:
        lines.append(f"{counted(report.events_left_out, 'event')} past the limit are only in the total.")
    if report.verify:
        lines += _verified(report.verify, in_full)
    return [printable(line) for line in lines]


def _origins_table(groups: dict[str, Totals]) -> list[str]:
    """Writes a line for each origin, under a header. Few jobs retrace, so only they get that column."""
    counts = ["hits", "misses", "bypassed", *(["retraced"] if any(sums.retraced for sums in groups.values()) else [])]
    rows = [
        (
            name,
            *(f"{getattr(sums, count):,}" for count in counts),
            format_seconds(sums.compile_seconds),
            format_seconds(sums.saved_seconds),
        )
        for name, sums in groups.items()
    ]
    header = ("origin", *counts, "compiling", "avoided")
    return table_lines([header, *rows], right=range(1, len(header)))


def total_line(report: RunReport) -> str:
    """Writes the last line. Memory hits are left out, as every hot call is one."""
    totals = report.totals
    parts = [counted(totals.hits, "hit"), counted(totals.misses, "miss")]
    if totals.bypassed:
        parts.append(f"{totals.bypassed:,} bypassed")
    if totals.retraced:
        parts.append(f"{totals.retraced:,} retraced")
    if report.errors:
        parts.append(counted(report.errors, "error"))
    return f"{', '.join(parts)}, {format_seconds(totals.saved_seconds)} saved"


def step_summary(report: RunReport, lines: Iterable[str]) -> str:
    """Writes a run's lines as one block of HTML, inside which GitHub reads no Markdown."""
    text = "\n".join([printable(f"{report.job} ({report.verdict if report.failure else report.ending})"), *lines])
    if len(text) > _MAX_STEP_CHARACTERS:
        text = f"{text[:_MAX_STEP_CHARACTERS]}\n... (cut here)\n{total_line(report)}"
    return f"\n### kernelcache\n\n<pre>\n{html.escape(text, quote=False).translate(_MARKDOWN)}\n</pre>\n"


def _missed(report: RunReport, limit: int | None) -> list[str]:
    """Writes a line for each kernel that missed, the costliest first. Ranks that each compiled it share one.

    A graph's line stands for its kernels.
    """
    misses = report.with_outcome(MISS)
    listed = {event.id for event in misses}
    alike: dict[tuple[str, str, str, str], list[ReportedEvent]] = {}
    parts = defaultdict[str, dict[str, float]](dict)
    for event in misses:
        if event.root and event.root in listed:
            parts[event.root].setdefault(event.id, event.seconds)
        else:
            alike.setdefault((event.title, event.origin, event.id, event.reason), []).append(event)
    costliest = sorted(alike.items(), key=lambda each: -each[1][0].seconds - sum(parts[each[1][0].id].values()))
    lines = []
    for (title, origin, entry_id, reason), events in costliest[:limit]:
        times = sum(event.times for event in events)
        facts = [origin, events[0].target, entry_id[:8] if entry_id[:8] != title else ""]
        facts += [format_seconds(events[0].seconds) if events[0].seconds else "", f"{times} times" if times > 1 else ""]
        if kernels := parts[entry_id]:
            facts.append(f"and {format_seconds(sum(kernels.values()))} for {counted(len(kernels), 'kernel')}")
        lines.append(f"missed: {title} ({', '.join(filter(None, facts))}): {reason}")
    if limit is not None and len(alike) > limit:
        lines.append(f"missed: {len(alike) - limit:,} more; `kernelcache report {report.id[:8]}` lists all")
    return lines


def _verified(verify: Verification, in_full: bool) -> list[str]:
    """Names the entries that were not compared, and each that differs with its diff. Ends with the counts."""
    skipped = [(each.title, each.origin, each.detail) for each in verify.with_verdict(NOT_COMPARED)]
    lines = [f"not compared: {line}" for line in _by_reason(skipped, in_full)]
    for each in verify.with_verdict(DIFFERENT):
        rehearsed = each.rehearsed and f"rehearsed for {each.rehearsed}"
        lines.append(f"differs: {each.title} ({', '.join(filter(None, (each.origin, each.id[:8], rehearsed)))})")
        lines += [f"  {line}" for line in each.detail.split("\n") if line]
    if different := [each.id for each in verify.with_verdict(DIFFERENT)]:
        lines.append(f"to take those back: kernelcache revoke --reason 'a new build differs' {' '.join(different)}")
    if verdicts := [each.verdict for each in verify.entries if each.rehearsed]:
        lines.append(f"rehearsed: {verdicts.count(SAME):,} of {counted(len(verdicts), 'entry')} found the same")
    return [
        *lines,
        f"verified: {verify.same:,} same, {verify.different:,} different, {verify.not_compared:,} not compared",
    ]


def _reasons_for(report: RunReport, outcome: str) -> list[tuple[str, str, str]]:
    return [(event.title, event.origin, event.reason) for event in report.with_outcome(outcome)]


def _by_reason(kernels: list[tuple[str, str, str]], in_full: bool) -> list[str]:
    """Writes a line for each reason, with the kernels that it held for. A kernel is its title, origin and reason."""
    names: dict[tuple[str, str], dict[str, None]] = {}
    for title, origin, reason in kernels:
        names.setdefault((origin, reason), {})[title] = None
    lines = []
    for (origin, reason), all_names in list(names.items())[: None if in_full else _REASONS_SHOWN]:
        shown = list(all_names)[: None if in_full else _NAMES_SHOWN]
        more = f" and {len(all_names) - len(shown):,} more" if len(all_names) > len(shown) else ""
        lines.append(f"{', '.join(shown)}{more}{f' ({origin})' if origin else ''}: {reason}")
    if len(names) > len(lines):
        lines.append(f"others, for {counted(len(names) - len(lines), 'more reason')}; `kernelcache report` lists all")
    return lines
