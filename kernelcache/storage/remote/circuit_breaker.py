"""A job's hold on one remote: no call waits out a silence, and a remote that fails is left alone for a while."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import TypeVar

from kernelcache.errors import DamagedRecord
from kernelcache.settings.address import Address
from kernelcache.storage.remote import progress
from kernelcache.storage.remote.backend import SOCKET_TIMEOUT_SECONDS, Refusal, Remote, RemoteFault, open_remote
from kernelcache.storage.remote.outages import OutageNote
from kernelcache.storage.remote.progress import Progress
from kernelcache.support import interrupts, threads
from kernelcache.support.locks import Flag, Lock

T = TypeVar("T")

# The first back-off. Each later one is twice as long.
BACK_OFF_SECONDS = 30.0
_MAX_BACK_OFF_SECONDS = 300.0
# So much of each wait, as a share of the timeout, is never held against the remote.
_PROMPT_SHARE = 0.1
# In timeouts: how far waits may outrun compile times before the remote is dropped, and how much credit it can save up.
_MAX_LOSS, _MAX_CREDIT = 3, 10
_READERS = 8

# A client's destructor would close, or wait for, what belongs to the parent process.
_inherited: list[Remote | None] = []


class TooSlow(RemoteFault):
    """The remote answers, but compiling is quicker."""


def in_background(work: Callable[[], None]) -> bool:
    """Runs `work` on a thread that cannot keep the process from ending. Returns whether one could start."""
    return threads.in_background(work, "remote")


def side_by_side(read: Callable[[T], None], items: list[T]) -> None:
    """Makes reads on several threads, none of which can hold up the end of the process. A fault ends its thread."""
    left, finished = iter(items), SimpleQueue[None]()

    def work() -> None:
        with suppress(RemoteFault):
            for each in left:
                read(each)
        finished.put(None)

    readers = sum(in_background(work) for _ in range(min(len(items), _READERS) - 1))
    # This thread's share of the reads shows whoever waits for it that they are moving.
    work()
    for _ in range(readers + 1):
        finished.get()


class CircuitBreaker:
    """Bounds each call to a remote, and stops calling it for a while once it has tripped.

    It trips when a call fails or falls silent, or when lookups keep taking longer than their kernels take to compile.
    With a `note`, it also trips when another process of the run has found the remote down.
    """

    def __init__(self, address: Address, timeout: float, note: OutageNote | None = None) -> None:
        self._note = note
        # Whether another process of the run met the trouble first, and so has warned of it.
        self.is_old_news = False
        self.address = address
        self.timeout = timeout
        self._remote: Remote | None = None
        self._opening = Lock()
        # While it is tripped: why, until when, and whether the remote answers at all.
        self.trouble = ""
        self._retry_at = 0.0
        self._is_only_slow = True
        self._back_offs = 0
        self._probing = False
        # The waits since a compile time was last learnt, and by how much all earlier ones outran their compiles.
        self._seconds_waited = 0.0
        self._seconds_lost = 0.0

    def start_child(self) -> None:
        """Leaves the client to the parent, in a forked child."""
        _inherited.append(self._remote)
        self._remote, self._probing, self._opening = None, False, Lock()

    def remote(self) -> Remote:
        """Returns the client, which is made on first use."""
        if (remote := self._remote) is None:
            # Importing its library is no silence of the remote's.
            progress.moved(extra_seconds=SOCKET_TIMEOUT_SECONDS)
            with self._opening:
                remote = self._remote = self._remote or open_remote(self.address, self.timeout)
            progress.moved()
        return remote

    def ask(self, action: Callable[[Remote], T], otherwise: T, *, insist: bool = False) -> T:
        """Runs `action`, and raises any fault that trips the breaker.

        While it is tripped, it returns `otherwise` instead, unless told to insist.
        """
        if not insist:
            if self.is_tripped():
                return otherwise
            if self.is_slower_than_compiling():
                raise self.trip(TooSlow(f"the remote {self.address} is slower than compiling"))
        try:
            self.remote()
            started = time.monotonic()
            answer = self.in_time(action)
        except RemoteFault as fault:
            raise self.trip(fault) from None
        except DamagedRecord:
            self.note_wait(time.monotonic() - started)
            raise
        self.note_wait(time.monotonic() - started)
        if insist:
            self.trouble = ""
        self._note_answer()
        return answer

    def in_time(self, action: Callable[[Remote], T], timeout: float | None = None, *, at_most: float = math.inf) -> T:
        """Runs `action`, and raises RemoteFault once it has been silent for the timeout, or has lasted `at_most`.

        A thread is the one bound that holds for a hung mount, a name server and a trickling answer alike.
        """
        remote, done, watch = self.remote(), Flag(), Progress()
        answers: list[T] = []
        errors: list[Exception] = []

        def work() -> None:
            try:
                with watch.watching():
                    answers.append(action(remote))
            except Exception as error:
                errors.append(error)
            done.set()

        if not in_background(work):
            work()
        try:
            self._wait(done, watch, timeout or self.timeout, at_most)
        finally:
            watch.is_abandoned = True
        if errors:
            raise errors[0]
        return answers[0]

    def note_wait(self, seconds: float) -> None:
        """Notes a wait, which is weighed against the next compile time."""
        self._seconds_waited += max(seconds - _PROMPT_SHARE * self.timeout, 0.0)

    def note_compile(self, seconds: float) -> None:
        """Weighs the latest waits against a kernel's compile time, which is 0 if nobody measured it.

        A kernel that missed counts like one that hit, since the next may be there. No one kernel trips the breaker.
        """
        waited, self._seconds_waited = self._seconds_waited, 0.0
        if seconds > 0:
            loss = min(waited - seconds, self.timeout) if waited else -max(seconds, _PROMPT_SHARE * self.timeout)
            self._seconds_lost = max(self._seconds_lost + loss, -_MAX_CREDIT * self.timeout)

    def is_slower_than_compiling(self) -> bool:
        """Whether lookups have outrun their kernels' compile times by several timeouts."""
        return self._seconds_lost > _MAX_LOSS * self.timeout

    def trip(self, fault: RemoteFault) -> RemoteFault:
        """Stops calls until a probe finds the remote well. Returns the fault."""
        if not self.trouble:
            self._back_off()
            self.is_old_news = not self._tell_the_run(fault)
        self._is_only_slow, self.trouble = isinstance(fault, TooSlow), str(fault)
        self.is_tripped()
        return fault

    def recover(self) -> None:
        """Lets calls through again, as the remote has answered."""
        self._note_answer()
        self.trouble, self._seconds_lost = "", 0.0

    def is_tripped(self) -> bool:
        """Whether the remote is being left alone. A probe in the background ends that, so no job waits for it."""
        if not self.trouble and self._note and (outage := self._note.read()).seconds_left:
            self._retry_at = time.monotonic() + min(outage.seconds_left, _MAX_BACK_OFF_SECONDS)
            self._back_offs = max(self._back_offs, outage.back_offs)
            self.is_old_news, self._is_only_slow, self.trouble = True, False, outage.trouble
        if self.trouble and not self._probing:
            interrupts.sheltered(self._start_probing)
        return bool(self.trouble)

    def is_down(self) -> bool:
        """Whether even uploads must wait. A remote that is only slow still takes them."""
        return self.is_tripped() and not self._is_only_slow

    def _wait(self, done: Flag, watch: Progress, timeout: float, at_most: float) -> None:
        started, left = time.monotonic(), min(timeout, at_most)
        while not done.wait(left):
            lasted = time.monotonic() - started
            allowed = watch.seconds_justified(timeout)
            until_silent = timeout - watch.silence()
            # Extra time ends at the next sign of life, so no wait here is longer than the timeout.
            if (left := min(timeout, until_silent, allowed - lasted, at_most - lasted)) > 0:
                continue
            if until_silent > 0:
                what = watch.shortfall(lasted)
            else:
                what = f"{'fell silent for' if watch.bytes else 'did not answer in'} {timeout:g} s"
            hindrance = f", after {watch.hindrance}" if watch.hindrance else ""
            raise RemoteFault(f"the remote {self.address} {what}{hindrance} (KERNELCACHE_REMOTE_TIMEOUT)")

    def _back_off(self) -> None:
        self._retry_at = time.monotonic() + _back_off_after(self._back_offs)
        self._back_offs += 1

    def _tell_the_run(self, fault: RemoteFault) -> bool:
        """Has the run's other processes leave the remote alone. Returns whether the fault is news to the run."""
        if self._note is None or isinstance(fault, TooSlow | Refusal):
            return True
        if self._remote is None:
            # It has not asked. What it lacks, such as the client's package, another process may have.
            return not self._note.read().seconds_left
        return self._note.begin(str(fault), _back_off_after)

    def _note_answer(self) -> None:
        self.is_old_news = False
        if self._note:
            self._note.end()

    def _start_probing(self) -> None:
        if not self._probing:
            self._probing = True
            if not in_background(self._probe):
                self._probing = False

    def _probe(self) -> None:
        while self.trouble:
            time.sleep(max(self._retry_at - time.monotonic(), 0))
            try:
                self.in_time(lambda remote: remote.probe())
            except RemoteFault as fault:
                self._tell_the_run(fault)
                # A new client reads its credentials afresh, and starts a helper that has died.
                self._remote = None
                self._back_off()
            else:
                self.recover()
        self._probing = False


def _back_off_after(earlier: int) -> float:
    """Returns the seconds of a back-off that follows so many others."""
    return min(BACK_OFF_SECONDS * 2.0 ** min(earlier, 20), _MAX_BACK_OFF_SECONDS)
