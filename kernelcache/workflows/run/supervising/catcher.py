"""Catcher: takes this process's signals while it stands in for a job."""

import os
import signal
import threading
import time
from collections.abc import Collection
from queue import Empty, SimpleQueue
from typing import Any

from kernelcache.support.threads import in_background
from kernelcache.workflows.run.supervising import processes

CATCHABLE = frozenset(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})
# Those that ask a process to end.
ENDING = frozenset({signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM})
# A handler that returns from a real fault meets it again, for ever.
_FAULTS = frozenset({signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL})
# What ends a wait. One that is left over does no harm, as it is ignored by default.
_WAKE = signal.SIGURG
_POLL_SECONDS = 0.02


class Catcher:
    """Keeps signals from acting on this process between `open` and `close`, and hands them out. For the main thread.

    A program that calls `kc.prewarm` keeps those that it handles itself, such as a profiler's, unless they end a job.
    """

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {number: signal.getsignal(number) for number in CATCHABLE}
        in_python = {each for each, handler in self._handlers.items() if callable(handler)}
        # Python takes a handler that C code has installed since its start for the default.
        in_c = processes.own_handled_signals() - in_python
        self._handlers |= dict.fromkeys(in_c)
        self._numbers = (CATCHABLE - in_python - in_c) | ENDING | {_WAKE}
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        self._replaced: set[int] = set()
        self._from_other_threads: list[int] = []
        # Each says after how many seconds to end the wait that is beginning. None ends the thread that does so.
        self._waits: SimpleQueue[float | None] = SimpleQueue()
        self._has_waker = False

    def open(self) -> None:
        """Begins to catch. A blocked signal is kept even if it is ignored, or this is a container's first process."""
        signal.pthread_sigmask(signal.SIG_BLOCK, self._numbers)
        # The kernel discards the exit status of a child whose parent ignores this.
        if self.was_ignored(signal.SIGCHLD):
            self._replace(signal.SIGCHLD, signal.SIG_DFL)

    def cover_other_threads(self) -> None:
        """Also catches what reaches a thread that began before `open`, as NumPy's do."""
        for number in self._numbers - _FAULTS - {signal.SIGCHLD, _WAKE}:
            # None stands for a handler that Python could not put back.
            if self._handlers[number] is not None:
                self._replace(number, lambda number, _: self._from_other_threads.append(number))

    def was_ignored(self, number: int) -> bool:
        """Whether this process ignored a signal before `open`, as under nohup."""
        return bool(self._handlers[number] == signal.SIG_IGN)

    def take(self, seconds: float = 0.0, *, but_from: Collection[int] = ()) -> list[int]:
        """Returns the signals that others have sent. It first waits up to `seconds` for one, or for news of a child."""
        numbers = []
        caught = self._wait(seconds) if seconds > 0 else signal.sigtimedwait(self._numbers, 0)
        while caught:
            # A code above 0 is the kernel's own. Our id is on _WAKE, and on the SIGPIPE of a write of ours.
            is_news_of_a_child = caught.si_signo == signal.SIGCHLD and caught.si_code > 0
            if not is_news_of_a_child and caught.si_pid not in (os.getpid(), *but_from):
                numbers.append(caught.si_signo)
            caught = signal.sigtimedwait(self._numbers, 0)
        while self._from_other_threads:
            numbers.append(self._from_other_threads.pop(0))
        return numbers

    def stop_by(self, number: int) -> None:
        """Stops this process with a signal, and returns once it has been continued."""
        if number == signal.SIGSTOP:
            return signal.raise_signal(number)
        handler = signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_UNBLOCK, [number]))
        signal.signal(number, handler)

    def hand_down(self) -> None:
        """In a child that is about to become the job, leaves signals as this process inherited them."""
        for number, handler in self._handlers.items():
            if callable(handler):
                signal.signal(number, signal.SIG_DFL)
        if self.was_ignored(signal.SIGCHLD):
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def close(self) -> None:
        """Lets signals act on this process again."""
        try:
            self._waits.put(None)
            for number in self._replaced:
                signal.signal(number, self._handlers[number])
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def _wait(self, seconds: float) -> "signal.struct_siginfo | None":
        # Not `sigtimedwait`: if this process is stopped until past its timeout, Python makes up a signal from junk.
        self._has_waker = self._has_waker or in_background(self._wake_in_time, "waker")
        if not self._has_waker:
            time.sleep(min(seconds, _POLL_SECONDS))
            return signal.sigtimedwait(self._numbers, 0)
        self._waits.put(seconds)
        return signal.sigwaitinfo(self._numbers)

    def _wake_in_time(self) -> None:
        seconds = self._waits.get()
        while seconds is not None:
            try:
                seconds = self._waits.get(timeout=seconds)
            except Empty:
                signal.pthread_kill(threading.main_thread().ident or 0, _WAKE)
                seconds = self._waits.get()

    def _replace(self, number: int, handler: Any) -> None:
        self._replaced.add(number)
        signal.signal(number, handler)
