"""Runs a command with the integrations turned on, and counts what it and its children did with the cache."""

import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from kernelcache.entries.record import Record
from kernelcache.errors import KernelCacheError
from kernelcache.events import bypasses as bypass_notes
from kernelcache.events.counters import RUN_VARIABLE, Stats, totals
from kernelcache.events.recording import RECORDING_VARIABLE, noted
from kernelcache.integrations.installing import add_hook_to
from kernelcache.settings.folder import Folder
from kernelcache.support.limits import cause_of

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


class CannotStart(KernelCacheError):
    """The command's program is missing, or may not be run."""

    def __init__(self, program: str, error: OSError) -> None:
        super().__init__(f"{program} cannot be run: {cause_of(error)}")
        # As in a shell.
        self.status = 127 if isinstance(error, FileNotFoundError) else 126


class Finished(NamedTuple):
    """How a command ended, and what it did with the cache."""

    # Negative for a signal.
    status: int
    counts: Stats
    # Every entry that it used, in the order of their ids, if it was recorded.
    records: list[Record]
    # Why the recording is not whole, or "".
    recording_fault: str = ""
    bypasses: Sequence[bypass_notes.Bypass] = ()


def run_command(
    command: Sequence[str], directory: str | None, *, record: bool = False, variables: Mapping[str, str] | None = None
) -> Finished:
    """Runs a command to its end. Raises CannotStart if it cannot be started."""
    # Hidden, so that a job that empties TMPDIR with `rm -rf *` leaves it.
    with tempfile.TemporaryDirectory(prefix=".kernelcache-run-", ignore_cleanup_errors=True) as tally:
        environment = {**os.environ, **(variables or {})}
        add_hook_to(environment)
        prepended = {RUN_VARIABLE: tally}
        if record:
            prepended[RECORDING_VARIABLE] = tally
        for name, first in prepended.items():
            environment[name] = os.pathsep.join(filter(None, (first, environment.get(name))))
        if directory is not None:
            environment["KERNELCACHE_DIR"] = directory
        try:
            status = _supervise(command, environment)
        except OSError as error:
            raise CannotStart(command[0], error) from None
        counts = totals(Folder(tally, private=True))
        bypasses = bypass_notes.noted(tally)
        try:
            return Finished(status, counts, list(noted(tally)) if record else [], "", bypasses)
        except KernelCacheError as error:
            return Finished(status, counts, [], str(error), bypasses)


def _supervise(command: Sequence[str], environment: dict[str, str]) -> int:
    if threading.current_thread() is not threading.main_thread():
        return subprocess.call(command, env=environment, close_fds=False)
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
            return child.wait()
        awaited = [*watched, signal.SIGCHLD]
        signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
        while (status := child.poll()) is None:
            received = signal.sigtimedwait(awaited, _POLL_SECONDS)
            # A code above 0 is the kernel's own. The terminal has sent the child its own Ctrl-C.
            if (
                received
                and received.si_signo != signal.SIGCHLD
                and (received.si_code <= 0 or received.si_signo == signal.SIGHUP)
            ):
                pass_on(received.si_signo)
        return status
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in previous.items():
            with suppress(TypeError):
                signal.signal(number, handler)
