"""Uploads to one remote: made in the background, and waited for within a bound when the process ends."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from kernelcache.storage.remote.backend import RemoteFault
from kernelcache.storage.remote.circuit_breaker import CircuitBreaker
from kernelcache.storage.remote.progress import BYTES_A_TIMEOUT, GRACE_TIMEOUTS, Progress
from kernelcache.support import interrupts
from kernelcache.support.locks import Condition
from kernelcache.support.log import inform
from kernelcache.support.threads import in_background
from kernelcache.support.units import counted, format_size

# Small uploads wait on round trips, so many go at once. Large ones wait on bandwidth, and each holds buffers.
_THREADS = 32
_LARGE_BYTES, _LARGE_AT_ONCE = 1 << 20, 2
# The longest wait at exit, in timeouts, while uploads still move. One timeout of silence ends it too.
EXIT_TIMEOUTS = 60
# Buffers on the way can hide the progress of this many bytes for longer than a timeout.
_HIDDEN_BYTES = 100_000
_POLL_SECONDS = 0.5


class Unsent(RemoteFault):
    """The process ends without some of its uploads. The message counts them."""


class Upload(NamedTuple):
    """One record to send, and whom to tell if the remote is down."""

    entry_id: str
    size: int
    # What it keeps in memory while it waits.
    weight: int
    # It raises RemoteFault only if the remote is down, and is then called again once that is back.
    send: Callable[[], None]
    report: Callable[[RemoteFault], None]
    # Called if it is still moving when the wait for it ends.
    if_overdue: Callable[[], None]


class Uploads:
    """The queue of one remote's uploads, and the threads that send them."""

    def __init__(self, breaker: CircuitBreaker) -> None:
        self._breaker = breaker
        self.reset()

    def reset(self) -> None:
        """Empties the queue. A forked child leaves its parent's uploads to the parent."""
        self._changed = Condition()
        self._waiting: deque[Upload] = deque()
        # By entry id.
        self._sending: dict[str, tuple[Upload, Progress]] = {}
        self._threads = 0
        # Notes each finished upload, and each answer to a probe.
        self._answers = Progress()
        self._is_probing = False

    def add(self, upload: Upload) -> None:
        """Queues an upload. If no thread can start, the caller sends it."""
        with self._changed:
            self._waiting.append(upload)
            interrupts.sheltered(self._start_thread)
            if self._threads:
                return
            self._threads += 1
        self._work(can_wait=False)

    def weight(self) -> int:
        """Adds up what the uploads keep in memory."""
        with self._changed:
            return sum(upload.weight for upload in self._unfinished())

    def wait(self) -> None:
        """Waits for the uploads while they move, within a bound, and reports how many are left."""
        with self._changed:
            why, left = self._wait_while_moving(), self._unfinished()
        unsent = f"the remote {self._breaker.address} did not take {counted(len(left), 'upload')}"
        if why:
            left[-1].report(self._breaker.trip(Unsent(f"{unsent} in time: {why} (KERNELCACHE_REMOTE_TIMEOUT)")))
        elif left:
            # It has had its one warning.
            inform(lambda: f"{unsent}, as it is down")

    def _unfinished(self) -> list[Upload]:
        return [*(upload for upload, _ in self._sending.values()), *self._waiting]

    def _wait_while_moving(self) -> str:
        """Returns why it gave up, or "" if the queue is empty or the remote is known to be down."""
        timeout = self._breaker.timeout
        # A remote whose answers drip gets no more time than the uploads' sizes justify.
        justified = sum(max(upload.size / BYTES_A_TIMEOUT, 1) for upload in self._unfinished()) * max(timeout, 1)
        allowed = min(EXIT_TIMEOUTS * timeout, GRACE_TIMEOUTS * timeout + justified)
        deadline = time.monotonic() + allowed
        self._answers.note()
        while (self._sending or self._waiting) and not self._breaker.is_down():
            sending = self._sending.values()
            silence = min([self._answers.silence(), *(watch.silence() for _, watch in sending)])
            if silence >= timeout:
                return f"it was silent for {timeout:g} s"
            if time.monotonic() >= deadline:
                for upload, _ in sending:
                    upload.if_overdue()
                total = sum(upload.size for upload in self._unfinished())
                return f"the wait for these {format_size(total)} ends after {allowed:.3g} s"
            in_flight = sum(upload.size for upload, _ in sending)
            if silence > timeout / 8 and in_flight > _HIDDEN_BYTES and not self._is_probing:
                self._is_probing = in_background(self._probe, "remote")
            self._changed.wait(min(timeout / 8, timeout - silence))
        return ""

    def _probe(self) -> None:
        """Asks whether the remote is alive, since it says nothing while it takes in or stores a large upload."""
        with suppress(RemoteFault), self._answers.watching():
            self._breaker.remote().probe()
            self._answers.note()
        with self._changed:
            self._is_probing = False

    def _start_thread(self) -> None:
        if self._threads < _THREADS:
            self._threads += in_background(lambda: self._work(can_wait=True), "remote")

    def _work(self, *, can_wait: bool) -> None:
        while taken := self._next(can_wait):
            upload, watch = taken
            try:
                with watch.watching():
                    upload.send()
            except RemoteFault as fault:
                with self._changed:
                    self._waiting.appendleft(upload)
                    if not self._breaker.is_down():
                        upload.report(self._breaker.trip(fault))
            finally:
                with self._changed:
                    del self._sending[upload.entry_id]
                    self._answers.note()
                    self._changed.notify_all()

    def _next(self, can_wait: bool) -> tuple[Upload, Progress] | None:
        """Takes the next upload once the remote is up. With none that may start, it counts this thread out."""
        while True:
            is_down = self._breaker.is_down()
            with self._changed:
                if (upload := self._first_ready()) is None or (is_down and not can_wait):
                    self._threads -= 1
                    return None
                if not is_down:
                    self._waiting.remove(upload)
                    self._sending[upload.entry_id] = taken = upload, Progress()
                    return taken
            time.sleep(_POLL_SECONDS)

    def _first_ready(self) -> Upload | None:
        """Picks an upload that may start now. One that may not is sent by the thread that it is waiting for."""
        takes_large = sum(upload.size > _LARGE_BYTES for upload, _ in self._sending.values()) < _LARGE_AT_ONCE
        # Of two tuning results with one id, the later must arrive last.
        blocked = set(self._sending)
        for upload in self._waiting:
            if upload.entry_id not in blocked and (takes_large or upload.size <= _LARGE_BYTES):
                return upload
            blocked.add(upload.entry_id)
        return None
