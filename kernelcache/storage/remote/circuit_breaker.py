"""A job's hold on one remote: no call waits past the timeout, and a remote that fails is left alone for a while."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from kernelcache.settings.address import Address
from kernelcache.storage.remote.backend import Remote, RemoteFault, open_remote

T = TypeVar("T")

# The first rest. Each later one is twice as long.
REST_SECONDS = 30.0
_MAX_REST_SECONDS = 300.0
# An answer that takes more than this share of the timeout is about as slow as a compile.
_PROMPT = 0.1

# A client's destructor would close, or wait for, what belongs to the parent process.
_inherited: list[Remote | None] = []


def in_background(work: Callable[[], None]) -> bool:
    """On a thread that cannot keep the process from ending. Returns whether one could start."""
    try:
        threading.Thread(target=work, name="kernelcache-remote", daemon=True).start()
    except RuntimeError:
        # None can while the interpreter shuts down, or at the process's limit.
        return False
    return True


class Link:
    def __init__(self, address: Address, timeout: float) -> None:
        self.address = address
        self.timeout = timeout
        self._remote: Remote | None = None
        # While it rests: why, until when, and whether it answers at all.
        self.trouble = ""
        self._rests_until = 0.0
        self._answers = True
        self._rests = 0
        self._probing = False
        # Time lost to slow answers, less what prompt answers and hits have won back.
        self._debt = 0.0

    def start_child(self) -> None:
        _inherited.append(self._remote)
        self._remote, self._probing = None, False

    def remote(self) -> Remote:
        if self._remote is None:
            self._remote = open_remote(self.address, self.timeout)
        return self._remote

    def ask(self, action: Callable[[Remote], T], otherwise: T, *, insist: bool = False) -> T:
        """Returns `otherwise` while the remote rests, unless told to insist. Raises the fault that begins a rest."""
        if not insist:
            if self.is_resting():
                return otherwise
            if self._debt > self.timeout:
                raise self.rest(RemoteFault(f"the remote {self.address} is slower than compiling"), answers=True)
        try:
            self.remote()
            started = time.monotonic()
            answer = self.in_time(action)
        except RemoteFault as fault:
            raise self.rest(fault) from None
        self.charge(time.monotonic() - started)
        if insist:
            self.trouble = ""
        return answer

    def in_time(self, action: Callable[[Remote], T]) -> T:
        """A thread is the one bound that holds for a hung mount, a name server and a trickling answer alike."""
        remote, done = self.remote(), threading.Event()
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
        if not done.wait(self.timeout):
            cause = f"did not answer in {self.timeout:g} s (KERNELCACHE_REMOTE_TIMEOUT)"
            raise RemoteFault(f"the remote {self.address} {cause}")
        if errors:
            raise errors[0]
        return answers[0]

    def charge(self, waited: float) -> None:
        self.credit(_PROMPT * self.timeout - waited)

    def credit(self, seconds: float) -> None:
        self._debt = max(self._debt - seconds, 0.0)

    def rest(self, fault: RemoteFault, *, answers: bool = False) -> RemoteFault:
        if not self.trouble:
            self._rest_longer()
        self._answers, self.trouble = answers, str(fault)
        self.is_resting()
        return fault

    def is_resting(self) -> bool:
        """A probe in the background ends a rest, so no job waits to find out whether the remote is back."""
        if self.trouble and not self._probing:
            self._probing = True
            if not in_background(self._probe):
                self._probing = False
        return bool(self.trouble)

    def is_down(self) -> bool:
        """A remote that is only slow still takes uploads."""
        return self.is_resting() and not self._answers

    def _rest_longer(self) -> None:
        self._rests_until = time.monotonic() + min(REST_SECONDS * 2 ** min(self._rests, 20), _MAX_REST_SECONDS)
        self._rests += 1

    def _probe(self) -> None:
        while self.trouble:
            time.sleep(max(self._rests_until - time.monotonic(), 0))
            try:
                remote, started = self.remote(), time.monotonic()
                remote.probe()
                if time.monotonic() - started < self.timeout:
                    self.trouble, self._debt = "", 0.0
                    break
            except RemoteFault:
                # A new client reads its credentials afresh, and starts a helper that has died.
                self._remote = None
            self._rest_longer()
        self._probing = False
