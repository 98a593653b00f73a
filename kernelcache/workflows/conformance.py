"""check_adapter: the checks that every adapter must pass, for its own tests to call."""

import json
import os
import re
import shutil
import site
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kernelcache.cache.claim import Claim
from kernelcache.entries.entry import KERNEL, TUNING
from kernelcache.errors import ArgumentError
from kernelcache.events.comparisons import NOT_REPEATABLE, SAME
from kernelcache.support.threads import side_by_side

_RANKS = 2
# Our own settings, and the variables by which libraries are usually told where their folders are. A stand-in GPU
# is a part of the machine.
_NOT_INHERITED = re.compile(r"_?KERNELCACHE_(?!STAND_IN_).*|.*_CACHE_(DIR|PATH|HOME)|TRITON_HOME")
_MEETING_SECONDS = 60
_RUN = """
import runpy, sys
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def check_adapter(
    origin: str,
    job: str | os.PathLike[str],
    *,
    unknown_version: str | None,
    files: Iterable[str | os.PathLike[str]] = (),
    compiles_once: bool = True,
    timeout: float = 600,
) -> None:
    """Runs a job on several fresh nodes, and raises AssertionError, naming the check, if its adapter misbehaves.

    `job` is the path of a script that compiles something with the library and prints its results, the same each time.
    `files` are copied beside it. `unknown_version` is Python code that imports the library and changes it into one that
    the adapter must not recognise, or None if the adapter patches nothing. `compiles_once` is False for an adapter that
    takes no lock. `timeout` is the seconds that one run may take.

    If the adapter shares only tuning results, a fresh node must time nothing. The job should then print what it has
    computed, and not what it has chosen.
    """
    paths = [Path(each) for each in (job, *files)]
    if missing := [path for path in paths if not os.path.isfile(path)]:
        raise ArgumentError(f"the job and its files are given as paths, and there is no file {str(missing[0])!r:.80}")
    with tempfile.TemporaryDirectory(prefix="kernelcache-check-") as scratch:
        trial = _Trial(origin, paths, Path(scratch), timeout)
        trial.without_the_adapter()
        trial.racing_ranks(compiles_once)
        trial.fresh_node()
        trial.verify()
        if unknown_version is not None:
            trial.unknown_version(unknown_version)
        trial.revoked_entries()
        trial.damaged_entries()


def meet_at_the_first_miss(origin: str, folder: str) -> None:
    """Makes this rank wait at its first miss until the other has got there too, so that they really race."""
    acquire = Claim.acquire

    def meeting(claim: Claim, **options: Any) -> Claim:
        if (claim.query.origin, claim.query.role, claim.is_cached) == (origin, KERNEL, False):
            Claim.acquire = acquire  # type: ignore[method-assign]
            Path(folder, str(os.getpid())).touch()
            deadline = time.monotonic() + _MEETING_SECONDS
            while len(os.listdir(folder)) < _RANKS and time.monotonic() < deadline:
                time.sleep(0.001)
        return acquire(claim, **options)

    Claim.acquire = meeting  # type: ignore[method-assign,assignment]


class _Node:
    """A fresh node for one check: its own empty home, TMPDIR and store, with the job at a path of its own."""

    # What its last process wrote to stderr, which often has the cause of a failed check.
    messages = ""

    def __init__(self, trial: "_Trial", check: str, rank: int = 0) -> None:
        """Another `rank` of the same check is on the same node, but works in a folder of its own."""
        self._trial, self.check = trial, check
        self._root = trial.scratch / check.replace(" ", "-")
        self._folder = self._root / f"job-{rank}"
        for path in (self._root / "home", self._root / "tmp", self._folder):
            path.mkdir(parents=True, exist_ok=True)
        self.script, *_ = [shutil.copy(path, self._folder) for path in trial.paths]
        self._environment = {name: value for name, value in os.environ.items() if not _NOT_INHERITED.fullmatch(name)}
        self._environment |= {
            "HOME": str(self._root / "home"),
            "TMPDIR": str(self._root / "tmp"),
            # Packages that were installed below the real home stay importable.
            "PYTHONUSERBASE": site.getuserbase(),
            "PYTHONPATH": os.pathsep.join(os.path.abspath(each) for each in _given_python_path()),
            "KERNELCACHE_CONFIG": "none",
            "KERNELCACHE_REMOTE": str(trial.remote),
            # A busy machine must not pass for a slow remote.
            "KERNELCACHE_REMOTE_TIMEOUT": "60",
        }

    def expect(self, holds: object, otherwise: str) -> None:
        """Fails the check unless something holds."""
        if not holds:
            raise AssertionError(f"{self._trial.origin}, {self.check}: {otherwise}\n{self.messages}".rstrip())

    def python(self, *words: object) -> str:
        """Runs Python, which must succeed, and returns its output."""
        try:
            finished = subprocess.run(
                [sys.executable, *map(str, words)],
                env=self._environment,
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=self._trial.timeout,
            )
        except subprocess.TimeoutExpired:
            self.expect(False, f"it did not end within {self._trial.timeout:g} s")
        self.messages = finished.stderr
        self.expect(finished.returncode == 0, f"it ended with status {finished.returncode}")
        return finished.stdout

    def roles_stored(self) -> set[str]:
        """Returns the roles of this origin's entries in the node's store."""
        return {row["role"] for row in self._rows()}

    def ids_stored(self, role: str) -> list[str]:
        """Returns the ids of those that have a role."""
        return [row["id"] for row in self._rows() if row["role"] == role]

    def _rows(self) -> list[dict[str, Any]]:
        rows = json.loads(self.python("-m", "kernelcache", "ls", "--json"))
        return [row for row in rows if row["origin"] == self._trial.origin]

    def job(self, *words: object) -> None:
        """Runs Python, which must print what the job printed without the adapter."""
        output, expected = self.python(*words, self.script), self._trial.expected
        self.expect(output == expected, f"the job printed {output!r:.500}, and without the adapter {expected!r:.500}")

    def run(self, *options: str, before: str = "") -> dict[str, Any]:
        """Runs the job under `kernelcache run`, and returns the report with only this origin's events."""
        path, origin = self._folder.with_suffix(".json"), self._trial.origin
        words = ("-c", before + _RUN) if before else ()
        self.job("-m", "kernelcache", "run", "--report", path, *options, "--", sys.executable, *words)
        report: dict[str, Any] = json.loads(path.read_text())
        why = report["not_covered_because"].get(origin)
        self.expect(not why, f"the library is not covered: {why}")
        return report | {"events": [each for each in report["events"] if each["origin"] == origin]}


class _Trial:
    """The checks of one adapter. They share a remote, which the racing ranks fill."""

    expected = ""
    _only_tunes = False
    _served: _Node

    def __init__(self, origin: str, paths: list[Path], scratch: Path, timeout: float) -> None:
        self.origin, self.paths, self.scratch, self.timeout = origin, paths, scratch, timeout
        self.remote = scratch / "remote"
        # The names of what the job compiles that the adapter leaves to its library.
        self._bypassed: set[str] = set()

    def without_the_adapter(self) -> None:
        node = _Node(self, "without the adapter")
        self.expected = node.python(node.script)
        node.expect(self.expected.strip(), "the job prints nothing, so its results cannot be compared")

    def racing_ranks(self, compiles_once: bool) -> None:
        node, _ = ranks = [_Node(self, "racing ranks", rank) for rank in range(_RANKS)]
        (meeting := self.scratch / "meeting").mkdir()
        before = f"from {__name__} import meet_at_the_first_miss as meet; meet({self.origin!r}, {str(meeting)!r})"
        reports = side_by_side(lambda rank: rank.run(before=before), ranks, _RANKS)
        self._bypassed = {each["name"] for report in reports for each in _with_outcome(report, "bypass")}
        built = [each["id"] for report in reports for each in _with_outcome(report, "miss")]
        for rank, report in zip(ranks, reports):
            rank.expect(not report["errors"], "the cache had to work round a fault")
        self._only_tunes = not built and TUNING in node.roles_stored()
        node.expect(
            built or self._only_tunes,
            "nothing of this origin was compiled or tuned; is its entry point installed, and is that its name?",
        )
        node.expect(not compiles_once or len(built) == len(set(built)), "both compiled the same kernel")

    def fresh_node(self) -> None:
        node = self._served = _Node(self, "a fresh node")
        report = node.run()
        newly_bypassed = [each for each in _with_outcome(report, "bypass") if each["name"] not in self._bypassed]
        for each in _with_outcome(report, "miss") + newly_bypassed:
            node.expect(False, f"{each['name']} was compiled again: {each['reason']}")
        if self._only_tunes:
            node.expect(not report["timings"], "it was timed again")
        else:
            node.expect(_with_outcome(report, "hit"), "nothing hit")

    def verify(self) -> None:
        # The run fails if a new build differs.
        node = _Node(self, "run --verify")
        verdicts = [each for each in node.run("--verify")["verify"]["entries"] if each["origin"] == self.origin]
        is_compared = any(each["verdict"] == SAME or each["detail"] == NOT_REPEATABLE for each in verdicts)
        details = "; ".join({each["detail"] for each in verdicts})
        node.expect(is_compared or self._only_tunes, f"nothing was compared: {details}")

    def unknown_version(self, change: str) -> None:
        node = _Node(self, "an unknown version")
        node.job("-c", f"{change}\nimport kernelcache; kernelcache.install(){_RUN}")
        node.expect(not node.roles_stored(), "entries were served or stored for it")

    def revoked_entries(self) -> None:
        # This node has been served, so the library's own folder may have copies.
        node = self._served
        node.check = "revoked entries"
        served = node.ids_stored(TUNING if self._only_tunes else KERNEL)
        node.python("-m", "kernelcache", "revoke", *served)
        report = node.run()
        if self._only_tunes:
            node.expect(report["timings"], "nothing was timed again; does the library have a copy of its own?")
        else:
            node.expect(
                _with_outcome(report, "miss"), "nothing was compiled again; does the library have a copy of its own?"
            )

    def damaged_entries(self) -> None:
        for path in self.remote.rglob("*.kce"):
            os.truncate(path, path.stat().st_size // 2)
        node = _Node(self, "damaged entries")
        report = node.run()
        if self._only_tunes:
            node.expect(report["timings"], "nothing was timed again")
        else:
            node.expect(_with_outcome(report, "miss"), "nothing was compiled again")


def _with_outcome(report: dict[str, Any], outcome: str) -> list[dict[str, Any]]:
    return [each for each in report["events"] if each["outcome"] == outcome]


def _given_python_path() -> list[str]:
    return list(filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
