"""A job's hold on one remote: no call waits out a silence, and a remote that fails is left alone for a while."""

import math
import time
from collections.abc import Callable
from typing import TypeVar

from kernelcache.settings.address import Address
from kernelcache.storage.remote.backend import SOCKET_TIMEOUT_SECONDS, Refusal, Remote, RemoteFault, open_remote
from kernelcache.storage.remote.outages import OutageNote
from kernelcache.storage.remote.progress import Overdue, Progress
from kernelcache.support import interrupts
from kernelcache.support.locks import Lock
from kernelcache.support.threads import in_background

T = TypeVar("T")

# The first back-off. Each later one is twice as long.
BACK_OFF_SECONDS = 30.0
_MAX_BACK_OFF_SECONDS = 300.0
_TIMEOUTS_IN_A_CROWD = 10

# A client's destructor would close, or wait for, what belongs to the parent process.
_inherited: list[Remote | None] = []


class CircuitBreaker:
    """Bounds each call to a remote, and stops calling it for a while once one has failed or fallen silent.

    With a `note`, it also trips when another process of the run has found the remote down.
    """

    def __init__(self, address: Address, timeout: float, note: OutageNote | None = None) -> None:
        self.address = address
        self.timeout = timeout
        # Why it is tripped, or "".
        self.trouble = ""
        # Whether another process of the run met the trouble first, and so has warned of it.
        self.is_old_news = False
        self._note = note
        self._remote: Remote | None = None
        self._opening = Lock()
        self._retry_at = 0.0
        self._back_offs = 0
        self._probing = False

    def start_child(self) -> None:
        """Leaves the client to the parent, in a forked child."""
        _inherited.append(self._remote)
        self._remote, self._probing, self._opening = None, False, Lock()

    def remote(self) -> Remote:
        """Returns the client, which is made on first use."""
        if (remote := self._remote) is None:
            with self._opening:
                remote = self._remote = self._remote or open_remote(self.address, self.timeout)
        return remote

    def ask(self, action: Callable[[Remote], T], otherwise: T, *, insist: bool = False) -> T:
        """Runs `action`, and raises any fault that trips the breaker.

        While it is tripped, it returns `otherwise` instead, unless told to insist.
        """
        if not insist and self.is_down():
            return otherwise
        try:
            answer = self.in_time(action)
        except RemoteFault as fault:
            raise self.trip(fault) from None
        if insist:
            self.trouble = ""
        self._note_answer()
        return answer

    def in_time(self, action: Callable[[Remote], T], *, at_most: float = math.inf) -> T:
        """Runs `action`, and raises RemoteFault once it is silent for the timeout, is overdue, or lasts `at_most`."""
        remote = self.remote()

        def timeout_now() -> float:
            # The word may come with this call's own answer, or with another's.
            return silence_allowed(self.timeout, is_crowded=remote.is_crowded)

        try:
            return Progress(timeout_now(), max_seconds=at_most).wait_for(lambda: action(remote), timeout_now)
        except Overdue as overdue:
            # A service that has hung gets the longer wait only once.
            remote.is_crowded = False
            raise remote.fault(RemoteFault, str(overdue)) from None

    def is_crowded(self) -> bool:
        """Whether the remote last said that a fleet is using it."""
        return self._remote is not None and self._remote.is_crowded

    def trip(self, fault: RemoteFault) -> RemoteFault:
        """Stops calls until a probe finds the remote well. Returns the fault."""
        if not self.trouble:
            self._back_off()
            self.is_old_news = not self._tell_the_run(fault)
        self.trouble = str(fault)
        self.is_down()
        return fault

    def recover(self) -> None:
        """Lets calls through again, as the remote has answered."""
        self._note_answer()
        self.trouble = ""

    def is_down(self) -> bool:
        """Whether the remote is being left alone. A probe in the background ends that, so no job waits for it."""
        if not self.trouble and self._note and (outage := self._note.read()).seconds_left:
            self._retry_at = time.monotonic() + min(outage.seconds_left, _MAX_BACK_OFF_SECONDS)
            self._back_offs = max(self._back_offs, outage.back_offs)
            self.is_old_news, self.trouble = True, outage.trouble
        if self.trouble and not self._probing:
            interrupts.sheltered(self._start_probing)
        return bool(self.trouble)

    def _back_off(self) -> None:
        self._retry_at = time.monotonic() + _back_off_after(self._back_offs)
        self._back_offs += 1

    def _tell_the_run(self, fault: RemoteFault) -> bool:
        """Has the run's other processes leave the remote alone. Returns whether the fault is news to the run."""
        if self._note is None or isinstance(fault, Refusal):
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
            if not in_background(self._probe, "remote"):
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


def silence_allowed(timeout: float, *, is_crowded: bool) -> float:
    """Returns the silence that a call waits out.

    The nodes of a job start and end together. If they gave up on the queue that this makes, each would lose its
    prefetch or its report, and then ask for far more.
    """
    return max(timeout, min(_TIMEOUTS_IN_A_CROWD * timeout, SOCKET_TIMEOUT_SECONDS)) if is_crowded else timeout


def _back_off_after(earlier: int) -> float:
    """Returns the seconds of a back-off that follows so many others."""
    return min(BACK_OFF_SECONDS * 2.0 ** min(earlier, 20), _MAX_BACK_OFF_SECONDS)
