"""A job's hold on one remote: no call waits past the timeout, and a remote that fails is left alone for a while."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from kernelcache.settings.address import Address
from kernelcache.storage.remote.backend import Remote, RemoteFault, open_remote

T = TypeVar("T")

# The first back-off. Each later one is twice as long.
BACK_OFF_SECONDS = 30.0
_MAX_BACK_OFF_SECONDS = 300.0
# An answer that takes more than this share of the timeout is about as slow as a compile.
_PROMPT_SHARE = 0.1

# A client's destructor would close, or wait for, what belongs to the parent process.
_inherited: list[Remote | None] = []


def in_background(work: Callable[[], None]) -> bool:
    """Runs `work` on a thread that cannot keep the process from ending. Returns whether one could start."""
    try:
        threading.Thread(target=work, name="kernelcache-remote", daemon=True).start()
    except RuntimeError:
        # None can while the interpreter shuts down, or at the process's limit.
        return False
    return True


class CircuitBreaker:
    """Bounds each call to a remote, and stops calling it for a while once it has tripped.

    It trips when a call fails, or when waiting for the remote has cost more time than its hits have saved.
    """

    def __init__(self, address: Address, timeout: float) -> None:
        self.address = address
        self.timeout = timeout
        self._remote: Remote | None = None
        # While it is tripped: why, until when, and whether the remote answers at all.
        self.trouble = ""
        self._retry_at = 0.0
        self._is_only_slow = True
        self._back_offs = 0
        self._probing = False
        # Time lost to slow answers, less what prompt answers and hits have won back.
        self._seconds_lost = 0.0

    def start_child(self) -> None:
        """Leaves the client to the parent, in a forked child."""
        _inherited.append(self._remote)
        self._remote, self._probing = None, False

    def remote(self) -> Remote:
        """Returns the client, which is made on first use."""
        if self._remote is None:
            self._remote = open_remote(self.address, self.timeout)
        return self._remote

    def ask(self, action: Callable[[Remote], T], otherwise: T, *, insist: bool = False) -> T:
        """Runs `action`, and raises any fault that trips the breaker.

        While it is tripped, it returns `otherwise` instead, unless told to insist.
        """
        if not insist:
            if self.is_tripped():
                return otherwise
            if self._seconds_lost > self.timeout:
                slow = RemoteFault(f"the remote {self.address} is slower than compiling")
                raise self.trip(slow, is_only_slow=True)
        try:
            self.remote()
            started = time.monotonic()
            answer = self.in_time(action)
        except RemoteFault as fault:
            raise self.trip(fault) from None
        self.note_wait(time.monotonic() - started)
        if insist:
            self.trouble = ""
        return answer

    def in_time(self, action: Callable[[Remote], T], timeout: float | None = None) -> T:
        """Runs `action`, and raises RemoteFault if it outlasts the timeout.

        A thread is the one bound that holds for a hung mount, a name server and a trickling answer alike.
        """
        remote, done = self.remote(), threading.Event()
        timeout = timeout or self.timeout
        answers: list[T] = []
        errors: list[Exception] = []

        def work() -> None:
            try:
                answers.append(action(remote))
            except Exception as error:
                errors.append(error)
            done.set()

        if not in_background(work):
            work()
        if not done.wait(timeout):
            raise RemoteFault(f"the remote {self.address} did not answer in {timeout:g} s (KERNELCACHE_REMOTE_TIMEOUT)")
        if errors:
            raise errors[0]
        return answers[0]

    def note_wait(self, seconds: float) -> None:
        """Counts a wait against the remote if it was long, and for it if it was short."""
        self.note_saving(_PROMPT_SHARE * self.timeout - seconds)

    def note_saving(self, seconds: float) -> None:
        """Counts time that the remote has saved."""
        self._seconds_lost = max(self._seconds_lost - seconds, 0.0)

    def trip(self, fault: RemoteFault, *, is_only_slow: bool = False) -> RemoteFault:
        """Stops calls until a probe finds the remote well. Returns the fault."""
        if not self.trouble:
            self._back_off()
        self._is_only_slow, self.trouble = is_only_slow, str(fault)
        self.is_tripped()
        return fault

    def is_tripped(self) -> bool:
        """Whether the remote is being left alone. A probe in the background ends that, so no job waits for it."""
        if self.trouble and not self._probing:
            self._probing = True
            if not in_background(self._probe):
                self._probing = False
        return bool(self.trouble)

    def is_down(self) -> bool:
        """Whether even uploads must wait. A remote that is only slow still takes them."""
        return self.is_tripped() and not self._is_only_slow

    def _back_off(self) -> None:
        seconds = BACK_OFF_SECONDS * 2 ** min(self._back_offs, 20)
        self._retry_at = time.monotonic() + min(seconds, _MAX_BACK_OFF_SECONDS)
        self._back_offs += 1

    def _probe(self) -> None:
        while self.trouble:
            time.sleep(max(self._retry_at - time.monotonic(), 0))
            try:
                remote, started = self.remote(), time.monotonic()
                remote.probe()
                if time.monotonic() - started < self.timeout:
                    self.trouble, self._seconds_lost = "", 0.0
                    break
            except RemoteFault:
                # A new client reads its credentials afresh, and starts a helper that has died.
                self._remote = None
            self._back_off()
        self._probing = False
