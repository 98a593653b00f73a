"""RunReport: what one job compiled and why. Its JSON is specified in docs/commands.md."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from kernelcache.events.comparisons import Verification
from kernelcache.events.outcomes import BYPASS, HIT, MISS, RETRACED, Outcome

# How many events a report lists, and how many comparisons.
MAX_LISTED = 20_000
# A run is stored as running or ended. A reader takes a running one that has fallen silent for lost.
RUNNING, ENDED, LOST = STATES = ("running", "ended", "lost")
# What kernelcache makes of a run, whatever the job's status.
WARM, COLD, UNUSED, FAILED = "warm", "cold", "unused", "failed"


class ReportedEvent(NamedTuple):
    """An event as a report holds it. One that happened several times on a rank is there once."""

    name: str
    origin: str
    outcome: Outcome
    tier: str
    # The compile time that its hits avoided, or that its misses took.
    seconds: float
    reason: str
    id: str
    target: str
    rank: int | None
    times: int = 1
    # Of a bypass or a retrace: the name of its Cause. Of a miss: the kind of its reason.
    cause: str = ""
    # Of a miss that only follows from another, as a kernel's does from its new graph's: that one's id.
    root: str = ""
    # Of a miss: the id of the entry that the job used in its place before.
    against: str = ""

    @property
    def title(self) -> str:
        """What to call it in a message."""
        return self.name or self.id[:8] or "a kernel"


class Totals(NamedTuple):
    """Sums over events, whose kernels may have been compiled side by side. A run's `saved_seconds` are wall time."""

    hits: int = 0
    misses: int = 0
    bypassed: int = 0
    compile_seconds: float = 0.0
    saved_seconds: float = 0.0
    retraced: int = 0

    @property
    def compiles_asked_for(self) -> int:
        """Counts the kernels that the job needed, whether or not the cache could hold them."""
        return self.hits + self.misses + self.bypassed

    @property
    def is_empty(self) -> bool:
        """Whether nothing went through the cache."""
        return not self.compiles_asked_for and not self.retraced


class RunReport(NamedTuple):
    """One run of one job. It holds none of the command's arguments, and none of its environment."""

    id: str
    job: str
    host: str
    started: float
    # The wall time of the job.
    seconds: float
    # Negative for a signal. None while the job is running, and if its end was not seen.
    status: int | None
    totals: Totals
    errors: int
    # Why each library that compiles had no working adapter, by the library's name.
    not_covered: Mapping[str, str]
    events: tuple[ReportedEvent, ...] = ()
    events_left_out: int = 0
    # None unless it was run with --verify.
    verify: Verification | None = None
    # The uploads that the node still owed to the job's remotes when the run ended.
    owed: int = 0
    # The benchmarks that its libraries ran to tune kernels, and the sum of their times.
    timings: int = 0
    tuning_seconds: float = 0.0
    # The profile of its GPU, which `prewarm --target` takes.
    gpu: Mapping[str, str | int] | None = None
    state: str = ENDED
    # When this report was made, by its node's clock.
    updated: float = 0.0
    user: str = ""
    labels: Mapping[str, str] = {}
    # The scheduler's name for this launch of the job, such as "slurm 4711". The runs on its nodes share it.
    launch: str = ""
    # Why `run` failed a job that may itself have gone well, as `--require-warm` does.
    failure: str = ""
    # Why it was cold, in a few words.
    cause: str = ""
    # The versions of the libraries that compiled for it.
    versions: Mapping[str, str] = {}
    # The wall time that went to each kind of work: compiling, waiting, tracing, loading and tuning.
    spent: Mapping[str, float] = {}
    # The ids of all that it found or made, of any role, but for the hits in `events`. None if not all are known.
    also_used: tuple[str, ...] | None = None

    def to_json(self, *, with_events: bool = True) -> dict[str, Any]:
        """Returns the report as JSON's types."""
        data = {name: getattr(self, name) for name in ("id", "job", "host", "started", "seconds", "status")}
        data |= {name: getattr(self, name) for name in ("state", "updated", "user", "launch")}
        data |= {name: getattr(self, name) for name in ("verdict", "failure", "cause")}
        data |= {name: dict(getattr(self, name)) for name in ("labels", "versions", "spent")}
        data |= self.totals._asdict() | {"errors": self.errors, "owed": self.owed}
        data |= {"timings": self.timings, "tuning_seconds": self.tuning_seconds, "gpu": self.gpu and dict(self.gpu)}
        data |= {"not_covered": list(self.not_covered), "not_covered_because": dict(self.not_covered)}
        data["verify"] = self.verify and _verification_to_json(self.verify, with_events)
        if with_events:
            data |= {"events": [event._asdict() for event in self.events], "events_left_out": self.events_left_out}
            data["also_used"] = None if self.also_used is None else list(self.also_used)
        return data

    def cut_to(self, count: int) -> "RunReport":
        """Lists at most so many events, and as many comparisons. Hits are left out first, and all stay counted."""
        events = self.events
        by_worth = sorted(range(len(events)), key=lambda at: (events[at].outcome == HIT, -events[at].seconds))
        return self._replace(
            events=tuple(events[at] for at in sorted(by_worth[:count])),
            events_left_out=self.events_left_out + len(by_worth[count:]),
            verify=self.verify and self.verify._replace(entries=self.verify.entries[:count]),
            also_used=None,
        )

    @property
    def hit_ids(self) -> set[str]:
        """The ids of the hits that it lists."""
        return {event.id for event in self.events if event.outcome == HIT and event.id}

    def with_outcome(self, outcome: str) -> list[ReportedEvent]:
        """Lists the events with one outcome, the costliest first."""
        return sorted((event for event in self.events if event.outcome == outcome), key=lambda event: -event.seconds)

    @property
    def is_cold(self) -> bool:
        """Whether it needed a kernel that the cache could have held, and did not."""
        return self.totals.misses > 0

    @property
    def verdict(self) -> str:
        """What kernelcache makes of the run, in a word."""
        if self.failure:
            return FAILED
        return COLD if self.is_cold else WARM if self.totals.hits else UNUSED

    @property
    def headline(self) -> str:
        """Whether it was warm, and why not, such as "cold: torch 2.13 -> 2.14"."""
        if self.is_cold:
            return f"{COLD}: {self.cause}" if self.cause else COLD
        if self.totals.is_empty:
            return "nothing went through the cache"
        return WARM if self.totals.hits else "nothing could be cached"

    @property
    def ending(self) -> str:
        """How the job ended, in a word or two."""
        if self.status is None:
            return self.state
        if self.status < 0:
            return f"signal {-self.status}"
        return f"exit {self.status}" if self.status else "ok"


def totals_of(events: Iterable[ReportedEvent]) -> Totals:
    """Sums events."""
    times, seconds = Counter[str](), defaultdict[str, float](float)
    for event in events:
        times[event.outcome] += event.times
        seconds[event.outcome] += event.seconds
    return Totals(times[HIT], times[MISS], times[BYPASS], seconds[MISS], seconds[HIT], times[RETRACED])


def totals_by(events: Iterable[ReportedEvent], group_of: Callable[[ReportedEvent], str]) -> dict[str, Totals]:
    """Sums events by group, in the order of the groups' names."""
    return {name: totals_of(group) for name, group in groupby(sorted(events, key=group_of), group_of)}


def _verification_to_json(verification: Verification, with_entries: bool) -> dict[str, Any]:
    data = verification._asdict()
    entries = data.pop("entries")
    return data | ({"entries": [each._asdict() for each in entries]} if with_entries else {})
