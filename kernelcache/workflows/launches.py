"""Picks runs, and groups the nodes of one job. `kernelcache runs` and the service's page both ask here."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from kernelcache.entries.selection import matches
from kernelcache.errors import ArgumentError
from kernelcache.events.report import COLD, ENDED, FAILED, LOST, RUNNING, UNUSED, WARM, RunReport, Totals
from kernelcache.settings.labels import parse_labels
from kernelcache.support.units import counted

# What needs attention comes first.
_STATES_BY_CONCERN = (LOST, RUNNING, ENDED)
VERDICTS_BY_CONCERN = (FAILED, COLD, WARM, UNUSED)
# A node may start this long after all others of its job have ended, or its clock may be so far ahead.
_LATE_NODE_SECONDS = 300
_TEAM = "team"


class RunFilter(NamedTuple):
    """Picks the runs for which every field that is set holds. Text matches in any letter case, with * and ?."""

    # Of each list, any one will do.
    jobs: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    users: tuple[str, ...] = ()
    # Keys and values. Each key must have one of the values that are given for it.
    labels: tuple[tuple[str, str], ...] = ()
    # The run was still going this many seconds ago, or started later.
    within: float | None = None
    only_cold: bool = False

    @property
    def since(self) -> float | None:
        """The Unix time before which no run is wanted."""
        return None if self.within is None else time.time() - self.within

    def select(self, runs: Sequence[RunReport]) -> list[RunReport]:
        """Returns the runs that match."""
        jobs, since = self._jobs_among({run.job for run in runs}), self.since
        return [
            run
            for run in runs
            if run.job in jobs
            and (run.is_cold or not self.only_cold)
            and (since is None or run.started + run.seconds >= since)
            and matches(run.host, self.hosts)
            and matches(run.user, self.users)
            and self._has_labels(run)
        ]

    def _jobs_among(self, names: set[str]) -> set[str]:
        """A job's very name picks that job alone. Any other text with no wildcard matches in any part of a name."""
        found = set() if self.jobs else names
        for text in self.jobs:
            pattern = (text if "*" in text or "?" in text else f"*{text}*",)
            found |= {text} if text in names else {name for name in names if matches(name, pattern)}
        return found

    def _has_labels(self, run: RunReport) -> bool:
        def has(key: str) -> bool:
            values = tuple(value for each, value in self.labels if each.casefold() == key)
            return any(each.casefold() == key and matches(value, values) for each, value in run.labels.items())

        return all(has(key.casefold()) for key, _ in self.labels)


def labels_wanted(texts: Iterable[str]) -> tuple[tuple[str, str], ...]:
    """Reads texts that are each written as KERNELCACHE_LABELS is. Raises ArgumentError."""
    pairs: list[tuple[str, str]] = []
    for text in texts:
        # An unset shell variable must not turn into "every run".
        if not (labels := parse_labels(text)):
            raise ArgumentError(f"the label {text!r} has no value; write it like team=vision, or team=* for any")
        pairs += labels.items()
    return tuple(pairs)


def labels_text(labels: Mapping[str, str]) -> str:
    """Writes labels as KERNELCACHE_LABELS and --label take them."""
    return ",".join(f"{key}={value}" for key, value in labels.items())


def status_of(run: RunReport) -> str:
    """Says how the job itself ended, or "" if that is not known. A run that kernelcache failed is never "ok"."""
    if run.status is None:
        return ""
    return "exit 0" if run.failure and not run.status else run.ending


def compiling_of(run: RunReport) -> float:
    """Returns the wall time that a run spent compiling. An older report has only the sum over its kernels."""
    return run.spent.get("compiling", 0.0) if run.spent else run.totals.compile_seconds


def summed(totals: Iterable[Totals]) -> Totals:
    """Adds totals up."""
    return Totals(*map(sum, zip(*totals)))


class Launch:
    """One launch of a job: the runs on its nodes. Where they differ, it tells of the worst, as in "lost 1/64"."""

    def __init__(self, runs: Iterable[RunReport]) -> None:
        # Those that need attention come first.
        self.runs = sorted(runs, key=_concern)
        self.first = self.runs[0]
        self.job, self.user = self.first.job, self.first.user
        self.started = min(run.started for run in self.runs)
        self.last_started = max(run.started for run in self.runs)
        self.seconds = max(run.seconds for run in self.runs)

    @cached_property
    def totals(self) -> Totals:
        """The sums over its nodes."""
        return summed(run.totals for run in self.runs)

    @property
    def compiling(self) -> float:
        """The time that its nodes spent compiling, summed."""
        return sum(map(compiling_of, self.runs))

    @cached_property
    def labels(self) -> dict[str, str]:
        """The labels of all its nodes."""
        return {key: value for run in (self.first, *self.runs[::-1]) for key, value in run.labels.items()}

    @property
    def versions(self) -> str:
        """The versions of the libraries that compiled for its nodes, such as "torch 2.14.0, triton 3.8.0"."""
        pairs = sorted({pair for run in self.runs for pair in run.versions.items()})
        return ", ".join(f"{library} {version}" for library, version in pairs)

    @property
    def gpus(self) -> str:
        """The models of its nodes' GPUs."""
        return ", ".join(sorted({_gpu_of(run) for run in self.runs} - {""}))

    @property
    def hosts(self) -> str:
        """Its one host, or how many it has."""
        hosts = {run.host for run in self.runs}
        place = self.first.host if len(hosts) == 1 else counted(len(hosts), "node")
        return place if len(hosts) == len(self.runs) else f"{place}, {len(self.runs):,} runs"

    @property
    def state(self) -> str:
        """Whether it is running, has ended or is lost."""
        return self._worst([run.state for run in self.runs], lambda state: _place(state, _STATES_BY_CONCERN))

    @property
    def status(self) -> str:
        """How the job itself ended, or "" if that is not known of any node."""
        return self._worst(list(map(status_of, self.runs)), lambda status: _place(status, ("exit 0", "", "ok")))

    @property
    def verdict(self) -> str:
        """What kernelcache makes of it."""
        return self._worst([run.verdict for run in self.runs], VERDICTS_BY_CONCERN.index)

    @property
    def is_cold(self) -> bool:
        """Whether any node was cold."""
        return any(run.is_cold for run in self.runs)

    @property
    def failure(self) -> str:
        """Why kernelcache failed it, if it did."""
        return self.first.failure

    @cached_property
    def causes(self) -> list[str]:
        """Why its nodes were cold, the most common cause first."""
        return [cause for cause, _ in Counter(run.cause for run in self.runs if run.is_cold).most_common() if cause]

    @property
    def cause(self) -> str:
        """The most common cause, and how many others there are."""
        others = f" (and {counted(len(self.causes) - 1, 'other cause')})" if self.causes[1:] else ""
        return self.causes[0] + others if self.causes else ""

    def _worst(self, texts: list[str], rank: Callable[[str], int]) -> str:
        worst = min(texts, key=rank)
        count = texts.count(worst)
        return f"{worst} {count}/{len(texts)}" if worst and count < len(texts) else worst


def launches_of(runs: Iterable[RunReport]) -> list[Launch]:
    """Groups runs, the latest first. A run that no scheduler named is a launch by itself."""
    members: dict[tuple[str, str, str], list[RunReport]] = {}
    for run in runs:
        members.setdefault((run.job, run.launch, "" if run.launch else run.id), []).append(run)
    launches = (Launch(each) for same_name in members.values() for each in _split_in_time(same_name))
    return sorted(launches, key=lambda launch: -launch.last_started)


def is_same_job(run: RunReport, other: RunReport) -> bool:
    """Whether two runs are of one job. Many call their script train.py, so its team, or else its user, counts too."""
    teams = [
        next((value.casefold() for key, value in it.labels.items() if key.casefold() == _TEAM), "")
        for it in (run, other)
    ]
    owners = teams if all(teams) else [run.user, other.user]
    return run.job == other.job and (owners[0] == owners[1] or not all(owners))


def latest_of_each_job(runs: Iterable[RunReport]) -> list[RunReport]:
    """Picks each job's latest run on each model of GPU, the latest first.

    A run that got as far as a library wins over a later one that did not, which tells of no versions.
    """
    picked: dict[str, list[RunReport]] = {}
    for run in sorted(runs, key=lambda run: (not run.versions, -run.started)):
        earlier = picked.setdefault(run.job, [])
        is_unused = not (run.versions or run.gpu)
        if not any(is_same_job(run, each) and (is_unused or _gpu_of(each) == _gpu_of(run)) for each in earlier):
            earlier.append(run)
    return sorted((run for each in picked.values() for run in each), key=lambda run: -run.started)


def launches_with(picked: Iterable[RunReport], launches: Iterable[Launch]) -> list[Launch]:
    """Returns the launches that have any of the picked runs, each with all of its nodes."""
    ids = {run.id for run in picked}
    return [launch for launch in launches if any(run.id in ids for run in launch.runs)]


def previous_run(run: RunReport, launches: Sequence[Launch]) -> RunReport | None:
    """Returns a run of the job's launch before this run's: that on the same host, or else the busiest."""
    started = launches_with([run], launches)[0].started
    if not (earlier := [launch for launch in launches if is_same_job(launch.first, run) and launch.started < started]):
        return None
    nodes = max(earlier, key=lambda launch: launch.started).runs
    return max(nodes, key=lambda it: (not it.totals.is_empty, it.host == run.host, it.totals.compiles_asked_for))


def _split_in_time(runs: list[RunReport]) -> list[list[RunReport]]:
    """Tells apart the launches that had one name, as when a script starts torchrun twice on one port."""
    launches: list[list[RunReport]] = []
    end, hosts = -math.inf, set[str]()
    for run in sorted(runs, key=lambda run: run.started):
        if run.started > end + (0 if run.host in hosts else _LATE_NODE_SECONDS):
            launches.append([])
            hosts.clear()
        launches[-1].append(run)
        hosts.add(run.host)
        end = max(end, run.started + run.seconds)
    return launches


def _gpu_of(run: RunReport) -> str:
    return str(run.gpu.get("name", "")) if run.gpu else ""


def _place(text: str, order: Sequence[str]) -> int:
    """A text that is not in the order comes before all that are."""
    return order.index(text) if text in order else -1


def _concern(run: RunReport) -> tuple[bool, bool, bool, int, str]:
    return not run.failure, run.state != LOST, not run.status, VERDICTS_BY_CONCERN.index(run.verdict), run.host
