"""The bystander: a silent sibling of the job, which gets every signal that the job gets from anyone but `run`.

It is in the job's process group and cgroup, and bears its name and command line, so whatever selects `run` and the job
together selects it too. It also acts where `run` cannot: when that has been stopped, or killed.
"""

import fcntl
import gc
import os
import select
import signal
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress

from kernelcache.support import forks
from kernelcache.workflows.run.supervising import processes
from kernelcache.workflows.run.supervising.catcher import CATCHABLE
from kernelcache.workflows.run.supervising.ledger import HOLD_SECONDS

# What `run` writes. The job's id follows _JOB. The answer to a question is a byte for each signal, and then _END.
_JOB, _QUESTION, _STOPPING_WITH_THE_JOB, _END = b"j", b"?", b"z", b"\0"
_PID_BYTES = 4
_POLL_SECONDS = 0.1
_TITLE = b"(bystander)\0"


class Bystander:
    """`run`'s hold on the bystander. It is a fork, as a second Python would double the delay of every job."""

    def __init__(self, command: Sequence[str]) -> None:
        """Starts it. Raises OSError if it cannot."""
        run, descriptors = os.getpid(), list[int]()
        try:
            for _ in range(3):
                descriptors += os.pipe()
            requests, self._requests, self._answers, answers, lifeline, self._lifeline = descriptors
            # Python warns of a fork beside threads, whose locks the bystander never needs.
            with forks.gates_closed(), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                self.pid = os.fork()
            if not self.pid:
                try:
                    # The garbage is the parent's to finalize.
                    gc.disable()
                    _close_all_but(requests, answers, lifeline)
                    _continue_when_closed(lifeline)
                    _Watch(run, command, requests, answers).keep()
                finally:
                    os._exit(0)
            descriptors = [requests, answers, lifeline]
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def introduce(self, job: int) -> None:
        """Tells it the job's id, and has it forget the signals that came before."""
        self._tell(_JOB + job.to_bytes(_PID_BYTES))
        self.seen()

    def seen(self) -> list[int] | None:
        """Returns the signals that it has got since the last call, or None if it has been killed."""
        self._tell(_QUESTION)
        answer = b""
        while not answer.endswith(_END):
            if not _is_readable(self._answers, HOLD_SECONDS):
                self._continue_if_stopped()
            elif more := os.read(self._answers, 4096):
                answer += more
            else:
                return None
        return list(answer[:-1])

    def expect_stop(self) -> None:
        """Says that `run` is stopping because the job has, so that it is to be continued when the job is."""
        self._tell(_STOPPING_WITH_THE_JOB)

    def dismiss(self) -> None:
        """Ends it, with no harm to the job."""
        # A container's first process may have reaped it already.
        with suppress(ChildProcessError):
            if not os.waitpid(self.pid, os.WNOHANG)[0]:
                os.kill(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)
        for descriptor in (self._requests, self._answers, self._lifeline):
            os.close(descriptor)

    def _tell(self, request: bytes) -> None:
        with suppress(BrokenPipeError):
            os.write(self._requests, request)

    def _continue_if_stopped(self) -> None:
        with suppress(ChildProcessError):
            if os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT):
                os.kill(self.pid, signal.SIGCONT)


class _Watch:
    """The bystander's own side. Its signals stay blocked, and so pending, until `run` asks for them."""

    def __init__(self, run: int, command: Sequence[str], requests: int, answers: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, CATCHABLE)
        self._run, self._requests, self._answers = run, requests, answers
        self._job = 0
        self._title = _TITLE + b"".join(os.fsencode(word) + b"\0" for word in command)
        processes.retitle_self(self._title)
        self._name = b""
        self._has_left_the_group = False
        self._run_follows_the_job = False
        self._polls_while_stopped = 0

    def keep(self) -> None:
        """Serves `run` until it is dismissed. If `run` dies first, it kills the job."""
        self._serve(os.read(self._requests, 1))
        if not self._job:
            return
        while os.getppid() == self._run:
            if not _is_readable(self._requests, _POLL_SECONDS):
                self._follow_the_job()
                self._stop_and_continue_together()
            elif request := os.read(self._requests, 1):
                self._serve(request)
            else:
                # A dying process closes its files before it gives up its children.
                time.sleep(0.001)
        processes.kill_tree(self._job)

    def _serve(self, request: bytes) -> None:
        self._run_follows_the_job = request == _STOPPING_WITH_THE_JOB
        self._polls_while_stopped = 0
        if request == _JOB:
            self._job = int.from_bytes(os.read(self._requests, _PID_BYTES))
        elif request == _QUESTION:
            self._leave_the_group_with_the_job()
            with suppress(BrokenPipeError):
                os.write(self._answers, bytes(self._take_signals()) + _END)

    def _take_signals(self) -> list[int]:
        numbers = []
        while caught := signal.sigtimedwait(CATCHABLE, 0):
            if caught.si_pid != self._job and (caught.si_signo, caught.si_pid) != (signal.SIGCONT, self._run):
                numbers.append(caught.si_signo)
        return numbers

    def _follow_the_job(self) -> None:
        self._leave_the_group_with_the_job()
        # A new name tells of an exec. The command line is not read each time, as that can wait on a busy job.
        if (job := processes.read(self._job)) and job.name != self._name:
            self._name = job.name
            processes.rename_self(job.name)
            if line := processes.command_line(self._job):
                processes.retitle_self(_TITLE + line, self._title)

    def _leave_the_group_with_the_job(self) -> None:
        with suppress(OSError):
            if not self._has_left_the_group and os.getpgid(self._job) != os.getpgrp():
                self._has_left_the_group = True
                os.setpgid(0, 0)
                # The job may have left before these came.
                self._take_signals()

    def _stop_and_continue_together(self) -> None:
        """Passes on a SIGSTOP that was sent to `run` alone, and a SIGCONT that was sent to the job alone."""
        self._polls_while_stopped = self._polls_while_stopped + 1 if _is_stopped(self._run) else 0
        if not self._polls_while_stopped:
            return
        if _is_stopped(self._job):
            self._run_follows_the_job = True
        elif self._run_follows_the_job:
            processes.send(self._run, signal.SIGCONT)
        elif self._polls_while_stopped * _POLL_SECONDS > HOLD_SECONDS:
            # One that came before this stop must not pass for the one that ends it.
            signal.sigtimedwait([signal.SIGCONT], 0)
            processes.send(self._job, signal.SIGSTOP)
            if not _is_stopped(self._run):
                processes.send(self._job, signal.SIGCONT)


def _is_stopped(pid: int) -> bool:
    return (process := processes.read(pid)) is not None and process.is_stopped


def _is_readable(descriptor: int, seconds: float) -> bool:
    # `select` refuses descriptors above 1023.
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(seconds * 1000))


def _continue_when_closed(pipe: int) -> None:
    """Has the kernel send SIGCONT when a pipe's writer dies, as a stopped bystander could not kill the job."""
    with suppress(OSError):
        fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGCONT)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def _close_all_but(*kept: int) -> None:
    """A copy would hold a lock of `run`'s, or keep the reader of a pipe waiting."""
    try:
        descriptors = [int(name) for name in os.listdir("/proc/self/fd")]
    except OSError:
        descriptors = list(range(max(kept) + 256))
    for descriptor in descriptors:
        if descriptor not in kept:
            with suppress(OSError):
                os.close(descriptor)
