"""RunReport: what one job compiled and why. Its JSON is specified in docs/commands.md."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from kernelcache.events.comparisons import Comparison, Verification
from kernelcache.events.outcomes import BYPASS, HIT, MISS, OUTCOMES, RETRACED

# Past this many, hits are left out first.
MAX_EVENTS = 20_000
_MAX_NUMBER = 1e11


class ReportedEvent(NamedTuple):
    """An event as a report holds it. One that happened several times on a rank is there once."""

    name: str
    origin: str
    outcome: str
    tier: str
    # The compile time that its hits avoided, or that its misses took.
    seconds: float
    reason: str
    id: str
    target: str
    rank: int | None
    times: int = 1

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "ReportedEvent":
        """Reads an event. Raises KeyError, TypeError or ValueError if it is none."""
        texts = {name: _text(data[name]) for name in ("name", "origin", "outcome", "tier", "reason", "id", "target")}
        if texts["outcome"] not in OUTCOMES:
            raise ValueError("an event's outcome is not known")
        rank = None if data["rank"] is None else int(_number(data["rank"]))
        return cls(**texts, seconds=_number(data["seconds"]), rank=rank, times=int(_number(data.get("times", 1))))

    @property
    def title(self) -> str:
        """What to call it in a message."""
        return self.name or self.id[:8] or "a kernel"


class Totals(NamedTuple):
    """Sums over events. The seconds are sums over kernels, which may have been compiled side by side."""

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

    def plus(self, other: "Totals") -> "Totals":
        """Adds two sums."""
        return Totals._make(ours + theirs for ours, theirs in zip(self, other))


class RunReport(NamedTuple):
    """One run of one job. It holds none of the command's arguments, and none of its environment."""

    id: str
    job: str
    host: str
    started: float
    # The wall time of the job.
    seconds: float
    # Negative for a signal. None while the job is running.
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

    def to_json(self, *, with_events: bool = True) -> dict[str, Any]:
        """Returns the report as JSON's types."""
        data = {name: getattr(self, name) for name in ("id", "job", "host", "started", "seconds", "status")}
        data |= self.totals._asdict() | {"errors": self.errors, "owed": self.owed}
        data |= {"not_covered": list(self.not_covered), "not_covered_because": dict(self.not_covered)}
        data["verify"] = self.verify and _verification_to_json(self.verify, with_events)
        if with_events:
            data |= {"events": [event._asdict() for event in self.events], "events_left_out": self.events_left_out}
        return data

    @classmethod
    def from_json(cls, data: Any) -> "RunReport":
        """Reads a report, with or without its events. Raises ValueError if it is none, as anyone may have made it."""
        try:
            counts = (int(_number(data[name])) for name in ("hits", "misses", "bypassed"))
            seconds = (_number(data[name]) for name in ("compile_seconds", "saved_seconds"))
            return cls(
                id=_text(data["id"]),
                job=_text(data["job"]),
                host=_text(data["host"]),
                started=_number(data["started"]),
                seconds=_number(data["seconds"]),
                status=None if data["status"] is None else int(_number(data["status"] + 256)) - 256,
                totals=Totals._make([*counts, *seconds, int(_number(data.get("retraced", 0)))]),
                errors=int(_number(data["errors"])),
                not_covered={_text(name): _text(why) for name, why in data["not_covered_because"].items()},
                events=tuple(map(ReportedEvent.from_json, data.get("events", ()))),
                events_left_out=int(_number(data.get("events_left_out", 0))),
                verify=_verification_in(data["verify"]) if data.get("verify") else None,
                owed=int(_number(data.get("owed", 0))),
            )
        except (LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"it is not a run report ({error!r})") from None

    def with_outcome(self, outcome: str) -> list[ReportedEvent]:
        """Lists the events with one outcome, the costliest first."""
        return sorted((event for event in self.events if event.outcome == outcome), key=lambda event: -event.seconds)

    @property
    def ending(self) -> str:
        """How the job ended, in a word or two."""
        if self.status is None:
            return "running"
        if self.status < 0:
            return f"signal {-self.status}"
        return f"exit {self.status}" if self.status else "ok"


def totals_by(events: Iterable[ReportedEvent], group_of: Callable[[ReportedEvent], str]) -> dict[str, Totals]:
    """Sums events by group, in the order of the groups' names."""
    sums: dict[str, Totals] = {}
    for event in events:
        amounts = {
            HIT: Totals(hits=event.times, saved_seconds=event.seconds),
            MISS: Totals(misses=event.times, compile_seconds=event.seconds),
            BYPASS: Totals(bypassed=event.times),
            RETRACED: Totals(retraced=event.times),
        }
        sums[group_of(event)] = sums.get(group_of(event), Totals()).plus(amounts[event.outcome])
    return dict(sorted(sums.items()))


def within_the_limit(events: list[ReportedEvent]) -> tuple[ReportedEvent, ...]:
    """Returns at most MAX_EVENTS of the events, in their order. Hits are the first to be left out."""
    by_worth = sorted(range(len(events)), key=lambda at: (events[at].outcome == HIT, -events[at].seconds))
    return tuple(events[at] for at in sorted(by_worth[:MAX_EVENTS]))


def _verification_to_json(verification: Verification, with_entries: bool) -> dict[str, Any]:
    data = verification._asdict()
    entries = data.pop("entries")
    return data | ({"entries": [each._asdict() for each in entries]} if with_entries else {})


def _verification_in(data: Mapping[str, Any]) -> Verification:
    counts = (int(_number(data[name])) for name in ("same", "different", "not_compared"))
    entries = (Comparison._make(_text(each[name]) for name in Comparison._fields) for each in data.get("entries", ()))
    return Verification._make([*counts, tuple(entries)])


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{type(value).__name__} is not text")
    return value


def _number(value: Any) -> float:
    if not 0 <= value < _MAX_NUMBER:
        raise ValueError("a number is out of range")
    return float(value)
