"""Spans of wall time. Ranks and threads work side by side, so a job's times are unions of spans, and not sums."""

from collections.abc import Iterable, Mapping

# A start and an end, in seconds.
Span = tuple[float, float]

# The kinds of work. A moment goes to the first that is under way, so those that lie inside others come first.
COMPILING, WAITING, TUNING, COMPILING_A_GRAPH, LOADING, TRACING = WORK = (
    "compiling",
    "waiting",
    "tuning",
    "compiling a graph",
    "loading",
    "tracing",
)


def merged(spans: Iterable[Span]) -> list[Span]:
    """Sorts spans, and joins those that overlap."""
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(joined[-1][1], end)
        elif end > start:
            joined.append((start, end))
    return joined


def length_of(spans: Iterable[Span]) -> float:
    """Returns for how long any of the spans was under way."""
    return sum(end - start for start, end in merged(spans))


def seconds_by_work(spans: Mapping[str, Iterable[Span]]) -> dict[str, float]:
    """Shares wall time out among the kinds of work that had any, with no moment counted twice."""
    seconds: dict[str, float] = {}
    taken: list[Span] = []
    for work in WORK:
        before, taken = length_of(taken), merged([*taken, *spans.get(work, ())])
        if (more := length_of(taken) - before) > 0:
            name = COMPILING if work == COMPILING_A_GRAPH else work
            seconds[name] = seconds.get(name, 0.0) + more
    return seconds
