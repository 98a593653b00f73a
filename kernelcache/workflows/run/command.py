"""Runs a command with the integrations turned on, and follows what it and its children do with the cache."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from kernelcache.errors import KernelCacheError, describe
from kernelcache.integrations.installing import add_hook_to
from kernelcache.integrations.startup.sitecustomize import RUN_VARIABLE
from kernelcache.support.imports import late
from kernelcache.support.limits import cause_of
from kernelcache.support.log import warn, warn_once
from kernelcache.support.program import is_our_command
from kernelcache.workflows.run.scratch import is_full, scratch_folder
from kernelcache.workflows.run.supervising.supervisor import supervise

if TYPE_CHECKING:
    from kernelcache.entries.record import Record
    from kernelcache.events import journal_reader, recording, slow_compiles
    from kernelcache.events.journal_reader import JournalReader
    from kernelcache.events.report import ReportedEvent
else:
    journal_reader = late("kernelcache.events.journal_reader")
    recording = late("kernelcache.events.recording")
    slow_compiles = late("kernelcache.events.slow_compiles")

_NEWS_SECONDS = 2.0
_QUIET_SECONDS = 60.0
_Listener = Callable[["JournalReader"], None]


class CannotStart(KernelCacheError):
    """The command's program is missing, or may not be run."""

    def __init__(self, program: str, error: OSError) -> None:
        super().__init__(f"{program} cannot be run: {cause_of(error)}")
        # As in a shell.
        self.status = 127 if isinstance(error, FileNotFoundError) else 126


class NoReport(KernelCacheError):
    """The command has ended, but what it did with the cache cannot be told."""

    def __init__(self, status: int, error: Exception) -> None:
        super().__init__(f"the run has no report: {describe(error)}")
        self.status = status


@contextmanager
def keeping_status(status: int) -> Iterator[None]:
    """Goes round what follows a command, and raises NoReport for any fault. The command may have removed our code."""
    try:
        yield
    except Exception as error:
        raise NoReport(status, error) from error


class Finished(NamedTuple):
    """How a command ended, and what it did with the cache."""

    # Negative for a signal.
    status: int
    journal: "JournalReader"
    # Every entry that it used, in the order of their ids, if it was recorded.
    records: list["Record"]
    # Why the recording is not whole, or "".
    recording_fault: str = ""


def run_command(
    command: Sequence[str],
    directory: str | None,
    *,
    record: bool = False,
    variables: Mapping[str, str] | None = None,
    on_start: _Listener | None = None,
    on_news: _Listener | None = None,
    is_over: Callable[["JournalReader"], bool] | None = None,
) -> Finished:
    """Runs a command to its end, and names each long compile meanwhile. Raises CannotStart if it cannot be started.

    `on_start` is called once it has started, and `on_news` every few seconds while it is using the cache, or else
    every minute, and as it begins to exit. `is_over` is asked several times a second, and if it says so, the command's
    processes are killed.
    """
    with scratch_folder() as tally:
        environment = {**_inherited_environment(), **(variables or {})}
        add_hook_to(environment)
        prepended = {RUN_VARIABLE: tally}
        if record:
            prepended[recording.RECORDING_VARIABLE] = tally
        for name, first in prepended.items():
            environment[name] = os.pathsep.join(filter(None, (first, environment.get(name))))
        if directory is not None:
            environment["KERNELCACHE_DIR"] = directory
        follower = Follower(tally, on_start, on_news, is_over)
        try:
            status = supervise(command, environment, follower.look)
        except OSError as error:
            raise CannotStart(command[0], error) from None
        with keeping_status(status):
            journal = follower.read_the_rest()
        try:
            return Finished(status, journal, list(recording.noted(tally)) if record else [])
        except KernelCacheError as error:
            return Finished(status, journal, [], str(error))


def _inherited_environment() -> dict[str, str]:
    """Returns this process's variables, without the LC_CTYPE that Python sets for itself in the C locale."""
    environment = dict(os.environ)
    if is_our_command() and "LC_CTYPE" in environment:
        with suppress(OSError), open("/proc/self/environ", "rb") as file:
            at_start = (os.fsdecode(each).partition("=") for each in file.read().split(b"\0"))
            del environment["LC_CTYPE"]
            environment |= {name: value for name, _, value in at_start if name == "LC_CTYPE"}
    return environment


class Follower:
    """Reads the journal while the job runs, and names each long compile."""

    def __init__(
        self,
        folder: str,
        on_start: _Listener | None,
        on_news: _Listener | None,
        is_over: Callable[["JournalReader"], bool] | None,
        *,
        announces: bool = True,
    ) -> None:
        self._folder, self._began = folder, time.time()
        # An outer run reads the same lines, and announces them.
        self._announces = announces and RUN_VARIABLE not in os.environ
        self._is_over = is_over
        self._on_start = on_start
        self._on_news = on_news
        self._has_news = False
        self._next_news = 0.0
        self._announced: set[str] = set()

    @cached_property
    def journal(self) -> "JournalReader":
        """What the job has noted so far. It is made at the first look, so that the job waits for no import."""
        return journal_reader.JournalReader(self._folder, self._began)

    def look(self) -> bool:
        """Takes in what is new, from just after the command has started. Returns whether that is to be killed."""
        try:
            self._look()
            return bool(self._is_over and self._is_over(self.journal))
        # Nothing here is worth leaving the command without its supervisor.
        except Exception as error:
            warn_once("watching", f"the run's report may be incomplete: {type(error).__name__}: {error}")
            return False

    def read_the_rest(self) -> "JournalReader":
        """Returns the journal of a job that has ended, and warns if its folder had no room for all of it."""
        self.journal.may_lack_lines = is_full(self._folder)
        if self.journal.may_lack_lines:
            warn(f"the run's counts and report may be incomplete, as {os.path.dirname(self._folder)} is full.")
        self.journal.read()
        return self.journal

    def _look(self) -> None:
        if on_start := self._on_start:
            self._on_start = None
            on_start(self.journal)
        was_exiting = self.journal.is_job_exiting
        self._has_news |= self.journal.read()
        if self.journal.is_job_exiting and not was_exiting:
            self._next_news = 0.0
        for event in self.journal.newly_slow():
            self._announce(event)
        if not self._on_news or time.monotonic() < self._next_news:
            return
        # A compile that is under way gets longer with no new line.
        if self._has_news or self.journal.unfinished() or time.monotonic() >= self._next_news + _QUIET_SECONDS:
            self._has_news = False
            self._on_news(self.journal)
            self._next_news = time.monotonic() + _NEWS_SECONDS

    def _announce(self, event: "ReportedEvent") -> None:
        # Every rank compiles a graph for itself.
        if self._announces and event.id not in self._announced:
            self._announced.add(event.id)
            warn(slow_compiles.announcement(event.title, event.origin))
