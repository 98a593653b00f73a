"""Runs a command with the integrations turned on, and follows what it and its children do with the cache."""

import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from kernelcache.errors import KernelCacheError
from kernelcache.events import slow_compiles
from kernelcache.events.counters import RUN_VARIABLE, Stats, totals
from kernelcache.events.journal_reader import JournalReader
from kernelcache.events.report import ReportedEvent
from kernelcache.integrations.installing import add_hook_to
from kernelcache.settings.folder import Folder
from kernelcache.support.imports import late
from kernelcache.support.limits import cause_of
from kernelcache.support.log import warn, warn_once

if TYPE_CHECKING:
    from kernelcache.entries.record import Record
    from kernelcache.events import recording
else:
    recording = late("kernelcache.events.recording")

_PASSED_ON = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
)
_POLL_SECONDS = 0.2
_NEWS_SECONDS = 2.0
_QUIET_SECONDS = 60.0


class CannotStart(KernelCacheError):
    """The command's program is missing, or may not be run."""

    def __init__(self, program: str, error: OSError) -> None:
        super().__init__(f"{program} cannot be run: {cause_of(error)}")
        # As in a shell.
        self.status = 127 if isinstance(error, FileNotFoundError) else 126


class Observed(NamedTuple):
    """What a command has done with the cache so far."""

    counts: Stats
    journal: JournalReader
    # Why each library that compiles had no working adapter, by the library's name.
    not_covered: dict[str, str]


class Finished(NamedTuple):
    """How a command ended, and what it did with the cache."""

    # Negative for a signal.
    status: int
    observed: Observed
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
    on_start: Callable[[JournalReader], None] | None = None,
    on_news: Callable[[Observed], None] | None = None,
) -> Finished:
    """Runs a command to its end, and names each long compile meanwhile. Raises CannotStart if it cannot be started.

    `on_start` is called once it has started, and `on_news` every few seconds while it is using the cache, or else
    every minute.
    """
    # Hidden, so that a job that empties TMPDIR with `rm -rf *` leaves it.
    with tempfile.TemporaryDirectory(prefix=".kernelcache-run-", ignore_cleanup_errors=True) as tally:
        environment = {**os.environ, **(variables or {})}
        add_hook_to(environment)
        prepended = {RUN_VARIABLE: tally}
        if record:
            prepended[recording.RECORDING_VARIABLE] = tally
        for name, first in prepended.items():
            environment[name] = os.pathsep.join(filter(None, (first, environment.get(name))))
        if directory is not None:
            environment["KERNELCACHE_DIR"] = directory
        watcher = _Watcher(tally, on_start, on_news)
        try:
            status = _supervise(command, environment, watcher.look)
        except OSError as error:
            raise CannotStart(command[0], error) from None
        observed = watcher.observed()
        try:
            return Finished(status, observed, list(recording.noted(tally)) if record else [])
        except KernelCacheError as error:
            return Finished(status, observed, [], str(error))


class _Watcher:
    """Reads the journal while the command runs."""

    def __init__(
        self, tally: str, on_start: Callable[[JournalReader], None] | None, on_news: Callable[[Observed], None] | None
    ) -> None:
        self._on_start = on_start
        self._tally = tally
        self._journal = JournalReader(tally)
        self._on_news = on_news
        self._has_news = False
        self._next_news = 0.0
        self._announced: set[str] = set()

    def look(self) -> None:
        """Takes in what is new. It is first called just after the command has started."""
        try:
            self._look()
        # Nothing here is worth leaving the command without its supervisor.
        except Exception as error:
            warn_once("watching", f"the run's report may be incomplete: {type(error).__name__}: {error}")

    def _look(self) -> None:
        if on_start := self._on_start:
            self._on_start = None
            on_start(self._journal)
        self._has_news |= self._journal.read()
        for event in self._journal.newly_slow():
            self._announce(event)
        if not self._on_news or time.monotonic() < self._next_news:
            return
        # A compile that is under way gets longer with no new line.
        if self._has_news or self._journal.unfinished() or time.monotonic() >= self._next_news + _QUIET_SECONDS:
            self._has_news = False
            self._on_news(self.observed())
            self._next_news = time.monotonic() + _NEWS_SECONDS

    def observed(self) -> Observed:
        """Returns all that is known now."""
        self._journal.read()
        libraries = self._journal.not_covered()
        if libraries.pop("cuda.core", "") and all(each.origin != "cuda.core" for each in self._journal.events()):
            libraries["cuda.core"] = "it is cached only where a program passes cache=ProgramCache()"
        return Observed(totals(Folder(self._tally, private=True)), self._journal, libraries)

    def _announce(self, event: ReportedEvent) -> None:
        # Every rank compiles a graph for itself. An outer run reads the same lines, and announces them.
        if event.id not in self._announced and RUN_VARIABLE not in os.environ:
            self._announced.add(event.id)
            warn(slow_compiles.announcement(event.title, event.origin))


def _supervise(command: Sequence[str], environment: dict[str, str], look: Callable[[], None]) -> int:
    if threading.current_thread() is not threading.main_thread():
        return _wait(subprocess.Popen(command, env=environment, close_fds=False), look)
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def pass_on(number: int, _: object = None) -> None:
        if child is None:
            early.append(number)
        else:
            child.send_signal(number)

    # A signal that we were told to ignore, as under nohup, stays ignored in the child.
    watched = [number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, pass_on) for number in watched}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False)
        for number in early:
            pass_on(number)
        if not hasattr(signal, "sigtimedwait"):
            return _wait(child, look)
        awaited = [*watched, signal.SIGCHLD]
        signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
        look()
        while (status := child.poll()) is None:
            received = signal.sigtimedwait(awaited, _POLL_SECONDS)
            # A code above 0 is the kernel's own. The terminal has sent the child its own Ctrl-C.
            if (
                received
                and received.si_signo != signal.SIGCHLD
                and (received.si_code <= 0 or received.si_signo == signal.SIGHUP)
            ):
                pass_on(received.si_signo)
            look()
        return status
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in previous.items():
            with suppress(TypeError):
                signal.signal(number, handler)


def _wait(child: "subprocess.Popen[bytes]", look: Callable[[], None]) -> int:
    while True:
        look()
        with suppress(subprocess.TimeoutExpired):
            return child.wait(_POLL_SECONDS)
