"""Sums launches by the value of one label, which says whose jobs were cold, and why."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from kernelcache.workflows.launches import Launch

_USUAL_KEY = "team"
_MAX_KEYS = 8


class Team(NamedTuple):
    """The launches that have one value of a label. The value is None for those that lack the label."""

    value: str | None
    launches: int
    cold: int
    compile_seconds: float
    # Each cause with the number of launches that it made cold, the most common first.
    causes: list[tuple[str, int]]


class Teams(NamedTuple):
    """Launches by the label `key`, those with the most cold ones first. `keys` are the labels to choose from."""

    key: str
    keys: list[str]
    groups: list[Team]


def teams_of(launches: Sequence[Launch], asked: str) -> Teams | None:
    """Groups by the label that is asked for, or else by `team`, or the most common. Returns None if none has any."""
    counts = Counter(key for launch in launches for key in launch.labels)
    keys = sorted(counts, key=lambda key: (key != asked, key.casefold() != _USUAL_KEY, -counts[key], key))[:_MAX_KEYS]
    if not keys:
        return None
    members: dict[str | None, list[Launch]] = {}
    for launch in launches:
        members.setdefault(launch.labels.get(keys[0]), []).append(launch)
    groups = sorted((_team(*each) for each in members.items()), key=lambda team: (-team.cold, -team.compile_seconds))
    return Teams(keys[0], sorted(keys), groups)


def _team(value: str | None, launches: list[Launch]) -> Team:
    return Team(
        value,
        len(launches),
        sum(launch.is_cold for launch in launches),
        sum(launch.compiling for launch in launches),
        Counter(cause for launch in launches for cause in launch.causes).most_common(),
    )
