"""Runs a job as a child that gets the same signals as it would in this process's place."""

import errno
import math
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from kernelcache.support import forks
from kernelcache.support.locks import Flag
from kernelcache.support.program import is_our_command
from kernelcache.support.threads import in_background
from kernelcache.workflows.run.supervising import late_signals, processes, terminal
from kernelcache.workflows.run.supervising.bystander import Bystander
from kernelcache.workflows.run.supervising.catcher import Catcher
from kernelcache.workflows.run.supervising.ledger import STOPPING, Ledger

_LOOK_SECONDS = 0.2
# A young job may soon end, and what is done for it until then does not delay that end. So it is looked at more often.
_FIRST_LOOK_SECONDS, _SLOWING = 0.02, 1.005
# Under a flood of signals the ledger is never up to date, and the job must still get them.
_MAX_ROUNDS = 10
# Asks for a child's state, and leaves it as it is.
_PEEK = os.WNOHANG | os.WNOWAIT
_FOR_THE_TERMINAL = (signal.SIGTTIN, signal.SIGTTOU)
# Where a signal's route cannot be told, those of the keyboard are taken to have reached the job, and these not.
_PASSED_ON = (signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)
_OF_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)


def supervise(command: Sequence[str], environment: Mapping[str, str], look: Callable[[], bool]) -> int:
    """Runs a command to its end, and returns its status, which is negative for a signal.

    `look` is called once it has started, and then several times a second. If it returns True, the job and its
    descendants are killed. Raises OSError if it cannot be started.
    """
    if threading.current_thread() is not threading.main_thread():
        return _wait(_start(command, environment), look)
    if not hasattr(signal, "sigtimedwait"):
        return _wait_and_pass_on(_start(command, environment), look)
    catcher, looker, is_taken_over = Catcher(), _Looker(look), False
    try:
        catcher.open()
        status, unsent = _Supervisor(command, catcher).run(environment, looker)
        is_taken_over = late_signals.take_over(catcher, unsent, status)
    finally:
        if not is_taken_over:
            catcher.close()
        looker.stop()
    if not is_taken_over:
        for number in unsent:
            signal.raise_signal(number)
    return status


def _start(
    command: Sequence[str], environment: Mapping[str, str], prepare: Callable[[], None] | None = None
) -> "subprocess.Popen[bytes]":
    """Starts a command as `execvp` does, which takes a file with no `#!` line for a shell script."""
    # Popen's own search would pass over such a file, and run the next program of that name.
    program = _program(command[0], environment)
    try:
        return subprocess.Popen(command, executable=program, env=environment, close_fds=False, preexec_fn=prepare)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    return _start(["/bin/sh", program, *command[1:]], environment, prepare)


def _program(name: str, environment: Mapping[str, str]) -> str:
    """Finds a program as `shutil.which` does, whose import would delay the job. One that is not found stays a name."""
    paths = [] if os.sep in name else [os.path.join(folder, name) for folder in os.get_exec_path(environment)]
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), name)


def _wait(job: "subprocess.Popen[bytes]", look: Callable[[], bool]) -> int:
    while True:
        if look():
            processes.kill_tree(job.pid)
        with suppress(subprocess.TimeoutExpired):
            return job.wait(_LOOK_SECONDS)


def _wait_and_pass_on(job: "subprocess.Popen[bytes]", look: Callable[[], bool]) -> int:
    """Waits on a system that does not say who sent a signal, such as macOS."""

    def pass_on(number: int, _: object) -> None:
        if number in _PASSED_ON:
            job.send_signal(number)

    numbers = [
        each for each in (*_PASSED_ON, *_OF_THE_KEYBOARD) if signal.getsignal(each) not in (signal.SIG_IGN, None)
    ]
    handlers = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        return _wait(job, look)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


class _Looker:
    """Calls `look` on a thread of its own, since it writes to files and pipes that may block while a signal waits."""

    def __init__(self, look: Callable[[], bool]) -> None:
        self._look = look
        self._told_to_stop, self._has_stopped = Flag(), Flag()
        self._is_started = self.wants_an_end = False

    def start(self) -> None:
        """Begins to look. At the limit of threads, it looks only now."""
        self._is_started = in_background(self._keep_looking, "looker")
        if not self._is_started:
            self._look()

    def stop(self) -> None:
        """Returns once the last look has ended."""
        self._told_to_stop.set()
        if self._is_started:
            self._has_stopped.wait()

    def _keep_looking(self) -> None:
        try:
            self._look()
            pause = _FIRST_LOOK_SECONDS
            while not self._told_to_stop.wait(pause):
                self.wants_an_end |= self._look()
                pause = min(pause * _SLOWING, _LOOK_SECONDS)
        finally:
            self._has_stopped.set()


class _Supervisor:
    """One job's supervisor.

    The job stays in this process's group, so that terminals and schedulers reach it as they would without us. Only a
    signal that the bystander did not get too was meant for this process alone, and is passed on.
    """

    def __init__(self, command: Sequence[str], catcher: Catcher) -> None:
        self._command, self._catcher = command, catcher
        self._ledger = Ledger()
        self._bystander: Bystander | None = None

    def run(self, environment: Mapping[str, str], looker: _Looker) -> tuple[int, list[int]]:
        """Returns the job's status, and the signals that came too late for it."""
        job = None
        try:
            # Before the job, so that `pgrep -n` finds the job.
            self._replace_bystander()
            with forks.gates_closed():
                job = _start(self._command, environment, self._become_the_job)
            self._catcher.cover_other_threads()
            looker.start()
            self._follow(job.pid, looker)
        except BaseException:
            if job:
                processes.kill_tree(job.pid)
            raise
        finally:
            # Until the job is reaped, no other process can have the id that the bystander knows.
            if self._bystander:
                self._bystander.dismiss()
            if job:
                terminal.take_back(job.pid)
            status = job.wait() if job else 0
        return status, self._ledger.take_due(math.inf)

    def _become_the_job(self) -> None:
        if self._bystander:
            self._bystander.introduce(os.getpid())
        # A stop before the exec would leave the parent waiting for it. The parent has a copy, and passes that on.
        while signal.sigtimedwait(STOPPING, 0):
            pass
        self._catcher.hand_down()

    def _follow(self, job: int, looker: _Looker) -> None:
        while True:
            # Where the calling program handles SIGCHLD, the end of the job does not end this wait.
            now = self._listen(job, min(_LOOK_SECONDS, (self._ledger.next_due() or math.inf) - time.monotonic()))
            _reap_orphans(job)
            change = os.waitid(os.P_PID, job, os.WEXITED | os.WSTOPPED | _PEEK)
            if change and change.si_code not in (os.CLD_STOPPED, os.CLD_TRAPPED):
                return
            if looker.wants_an_end:
                processes.kill_tree(job)
            elif due := self._ledger.take_due(now):
                for number in due:
                    _pass_on(job, number)
            elif self._ledger.next_due() is None:
                self._answer_stops(job, change.si_status if change else None)

    def _answer_stops(self, job: int, stopped_by: int | None) -> None:
        """Lends the terminal if the job or a child of it waits for that. Otherwise stops if the job has stopped."""
        if stopped_by in (None, *_FOR_THE_TERMINAL) and terminal.lend_if_needed(job):
            return
        if stopped_by is not None:
            self._stop_too(stopped_by)

    def _listen(self, job: int, seconds: float) -> float:
        """Waits for signals, and enters them in the ledger with the bystander's. Returns up to when it has them all."""
        caught, seen = self._take(job, seconds), list[int]()
        now = time.monotonic()
        # Two that are sent to the group can merge in one process and not in the other, so both must be up to date.
        for _ in range(_MAX_ROUNDS):
            seen += self._seen(job)
            if not (more := self._take(job, 0.0)):
                break
            caught += more
        self._ledger.add(caught, seen, time.monotonic())
        return now

    def _take(self, job: int, seconds: float) -> list[int]:
        # What the job sends to its parent must not come back to it.
        return self._catcher.take(seconds, but_from=[job, self._bystander.pid] if self._bystander else [job])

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
        # At the limit of processes it is tried again later.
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


def _pass_on(job: int, number: int) -> None:
    """Sends the job a signal. A shell stops and continues the whole of a job, so those go to its own group."""
    is_for_all = number in (*STOPPING, signal.SIGCONT) and terminal.has_own_group(job)
    processes.send(-job if is_for_all else job, number)


def _reap_orphans(job: int) -> None:
    """A container's first process becomes the parent of every orphan in it."""
    if os.getpid() == 1 and is_our_command():
        while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | _PEEK)) and ended.si_pid != job:
            with suppress(ChildProcessError):
                os.waitpid(ended.si_pid, os.WNOHANG)
