"""Runs a job as a child that gets the same signals as it would in this process's place."""

import math
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from kernelcache.support.program import is_our_command
from kernelcache.workflows.supervising import late_signals, processes
from kernelcache.workflows.supervising.bystander import Bystander
from kernelcache.workflows.supervising.catcher import Catcher
from kernelcache.workflows.supervising.ledger import STOPPING, Ledger

_LOOK_SECONDS = 0.2
# Under a flood of signals the ledger is never up to date, and the job must still get them.
_MAX_ROUNDS = 10
# Asks for a child's state, and leaves it as it is.
_PEEK = os.WNOHANG | os.WNOWAIT


def supervise(command: Sequence[str], environment: Mapping[str, str], look: Callable[[], None]) -> int:
    """Runs a command to its end, and returns its status, which is negative for a signal.

    `look` is called once it has started, and then several times a second. Raises OSError if it cannot be started.
    """
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "sigtimedwait"):
        return _wait(subprocess.Popen(command, env=environment, close_fds=False), look)
    catcher, is_taken_over = Catcher(), False
    try:
        catcher.open()
        status, unsent = _Supervisor(command, catcher).run(environment, look)
        is_taken_over = late_signals.take_over(catcher, unsent, status)
    finally:
        if not is_taken_over:
            catcher.close()
    if not is_taken_over:
        for number in unsent:
            signal.raise_signal(number)
    return status


def _wait(job: "subprocess.Popen[bytes]", look: Callable[[], None]) -> int:
    while True:
        look()
        with suppress(subprocess.TimeoutExpired):
            return job.wait(_LOOK_SECONDS)


class _Supervisor:
    """One job's supervisor.

    The job stays in this process's group, so that terminals and schedulers reach it as they would without us. Only a
    signal that the bystander did not get too was meant for this process alone, and is passed on.
    """

    def __init__(self, command: Sequence[str], catcher: Catcher) -> None:
        self._command, self._catcher = command, catcher
        self._ledger = Ledger()
        self._bystander: Bystander | None = None

    def run(self, environment: Mapping[str, str], look: Callable[[], None]) -> tuple[int, list[int]]:
        """Returns the job's status, and the signals that came too late for it."""
        job = None
        try:
            # Before the job, so that `pgrep -n` finds the job.
            self._replace_bystander()
            job = subprocess.Popen(self._command, env=environment, close_fds=False, preexec_fn=self._become_the_job)
            self._catcher.cover_other_threads()
            self._follow(job.pid, look)
        except BaseException:
            if job:
                processes.kill_tree(job.pid)
            raise
        finally:
            # Until the job is reaped, no other process can have the id that the bystander knows.
            if self._bystander:
                self._bystander.dismiss()
            status = job.wait() if job else 0
        return status, self._ledger.take_due(math.inf)

    def _become_the_job(self) -> None:
        if self._bystander:
            self._bystander.introduce(os.getpid())
        # A stop before the exec would leave the parent waiting for it. The parent has a copy, and passes that on.
        while signal.sigtimedwait(STOPPING, 0):
            pass
        self._catcher.hand_down()

    def _follow(self, job: int, look: Callable[[], None]) -> None:
        next_look, has_ended = 0.0, False
        while not has_ended:
            if time.monotonic() >= next_look:
                look()
                next_look = time.monotonic() + _LOOK_SECONDS
            # Where the calling program handles SIGCHLD, the end of the job does not end this wait.
            now = self._listen(job, min(next_look, self._ledger.next_due() or math.inf) - time.monotonic())
            _reap_orphans(job)
            change = os.waitid(os.P_PID, job, os.WEXITED | os.WSTOPPED | _PEEK)
            if change and change.si_code not in (os.CLD_STOPPED, os.CLD_TRAPPED):
                has_ended = True
            elif due := self._ledger.take_due(now):
                for number in due:
                    processes.send(job, number)
            elif change and self._ledger.next_due() is None:
                self._stop_too(change.si_status)

    def _listen(self, job: int, seconds: float) -> float:
        """Waits for signals, and enters them in the ledger with the bystander's. Returns up to when it has them all."""
        caught, seen = self._take(seconds), list[int]()
        now = time.monotonic()
        # Two that are sent to the group can merge in one process and not in the other, so both must be up to date.
        for _ in range(_MAX_ROUNDS):
            seen += self._seen(job)
            if not (more := self._take(0.0)):
                break
            caught += more
        self._ledger.add(caught, seen, time.monotonic())
        return now

    def _take(self, seconds: float) -> list[int]:
        return self._catcher.take(seconds, but_from=self._bystander.pid if self._bystander else None)

    def _seen(self, job: int) -> list[int]:
        if self._bystander and (seen := self._bystander.seen()) is not None:
            return seen
        self._replace_bystander()
        if self._bystander:
            self._bystander.introduce(job)
        return []

    def _replace_bystander(self) -> None:
        gone, self._bystander = self._bystander, None
        if gone:
            gone.dismiss()
        # At the limit of processes the job goes on without one, until there is room.
        with suppress(OSError):
            self._bystander = Bystander(self._command)

    def _stop_too(self, number: int) -> None:
        """Stops as the job has, so that a shell takes its terminal back."""
        # Whoever sent SIGSTOP may continue the job alone, which only a bystander with /proc would notice.
        if number not in STOPPING and not (number == signal.SIGSTOP and self._bystander and processes.can_be_read()):
            return
        if self._bystander:
            self._bystander.expect_stop()
        if signal.SIGCONT not in signal.sigpending():
            self._catcher.stop_by(number)


def _reap_orphans(job: int) -> None:
    """A container's first process becomes the parent of every orphan in it."""
    if os.getpid() == 1 and is_our_command():
        while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | _PEEK)) and ended.si_pid != job:
            with suppress(ChildProcessError):
                os.waitpid(ended.si_pid, os.WNOHANG)
