"""Uploads to one remote: made in the background, and waited for within a bound when the process ends."""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from kernelcache.errors import DamagedRecord
from kernelcache.storage.remote.backend import Refusal, RemoteFault
from kernelcache.storage.remote.circuit_breaker import CircuitBreaker, in_background
from kernelcache.storage.remote.progress import GRACE_TIMEOUTS, Progress
from kernelcache.support import interrupts
from kernelcache.support.blob import MAX_IN_MEMORY
from kernelcache.support.limits import cause_of
from kernelcache.support.locks import Condition
from kernelcache.support.log import inform
from kernelcache.support.units import counted, format_size

# Small uploads wait on round trips, so many go at once. Large ones wait on bandwidth, and each holds buffers.
_THREADS = 32
_LARGE_BYTES, _LARGE_AT_ONCE = 1 << 20, 2
# What a dead remote can make a job hold in memory. A record in a file holds a descriptor, and counts as a fixed size.
MAX_WAITING_BYTES = 256_000_000
_BYTES_FOR_A_FILE = 2_000_000
# The longest wait at exit, in timeouts, while uploads still move. One timeout of silence ends it too.
EXIT_TIMEOUTS = 60
_SLOWEST_BYTES_A_SECOND = 10_000
# Buffers on the way can hide the progress of this many bytes for longer than a timeout.
_HIDDEN_BYTES = 100_000
_POLL_SECONDS = 0.5


class Unsent(RemoteFault):
    """The process ends without some of its uploads. The message counts them."""


class Upload(NamedTuple):
    """One record to send, and whom to tell if that fails."""

    send: Callable[[], None]
    size: int
    report: Callable[[RemoteFault], None]
    entry_id: str
    is_retry: bool = False
    # If not, `send` reads the record from the store.
    holds_record: bool = True
    # Called if it is still moving when the wait for it ends.
    if_overdue: Callable[[], None] | None = None

    @property
    def weight(self) -> int:
        """What it counts for against MAX_WAITING_BYTES."""
        if not self.holds_record:
            return 0
        return self.size if self.size <= MAX_IN_MEMORY else _BYTES_FOR_A_FILE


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
        self._weight = 0
        # How many failed twice and are not yet counted in a warning, and whom to tell.
        self._dropped = 0
        self._report: Callable[[RemoteFault], None] = lambda _: None
        # Notes each finished upload, and each answer to a probe.
        self._answers = Progress()
        self._is_probing = False

    def add(self, upload: Upload) -> bool:
        """Queues an upload, or returns False if too much is waiting in memory already."""
        if not self.add_all([upload]):
            return False
        if _may_end_unannounced() and not self._breaker.is_tripped():
            started = time.monotonic()
            self.wait()
            self._breaker.note_wait(time.monotonic() - started)
        return True

    def add_all(self, uploads: Sequence[Upload]) -> bool:
        """Does what `add` does, for all or none, and never waits for another thread to send them."""
        weight = sum(upload.weight for upload in uploads)
        with self._changed:
            if not uploads or self._weight + weight > MAX_WAITING_BYTES:
                return not uploads
            self._report = uploads[-1].report
            self._waiting += uploads
            self._weight += weight
            if lacks_thread := self._threads < _THREADS and not self._start_thread():
                self._threads += 1
        if lacks_thread:
            self._work(can_wait=False)
        return True

    def wait(self) -> None:
        """Waits for the uploads while they move, within a bound, and reports how many are left."""
        breaker = self._breaker
        with self._changed:
            why = self._wait_while_moving()
            left, dropped = self._dropped + len(self._sending) + len(self._waiting), self._dropped
            self._dropped = 0
        unsent = f"the remote {breaker.address} did not take {counted(left, 'upload')}"
        if why:
            self._report(breaker.trip(Unsent(f"{unsent} in time: {why} (KERNELCACHE_REMOTE_TIMEOUT)")))
        elif left and breaker.is_down():
            # It has had its one warning.
            inform(lambda: f"{unsent}, as it is down")
        elif dropped:
            self._report(Unsent(unsent))

    def _wait_while_moving(self) -> str:
        """Returns why it gave up, or "" if the queue is empty or the remote is known to be down."""
        timeout = self._breaker.timeout
        uploads = [*self._waiting, *(upload for upload, _ in self._sending.values())]
        # A remote whose answers drip gets no more time than the uploads' sizes justify.
        justified = sum(max(upload.size / _SLOWEST_BYTES_A_SECOND, 1) for upload in uploads) * max(timeout, 1)
        allowed = min(EXIT_TIMEOUTS * timeout, GRACE_TIMEOUTS * timeout + justified)
        deadline = time.monotonic() + allowed
        self._answers.note()
        while (self._sending or self._waiting) and not self._breaker.is_down():
            sending = self._sending.values()
            silence = min([self._answers.silence(), *(watch.silence() for _, watch in sending)])
            in_flight = sum(upload.size for upload, _ in sending)
            if silence >= timeout:
                return f"it was silent for {timeout:g} s"
            if time.monotonic() >= deadline:
                for upload, _ in sending:
                    if upload.if_overdue:
                        upload.if_overdue()
                total = in_flight + sum(upload.size for upload in self._waiting)
                return f"the wait for these {format_size(total)} ends after {allowed:.3g} s"
            if silence > timeout / 8 and in_flight > _HIDDEN_BYTES and not self._is_probing:
                self._is_probing = in_background(self._probe)
            self._changed.wait(min(timeout / 8, timeout - silence))
        return ""

    def _probe(self) -> None:
        """Asks whether the remote is alive, since it says nothing while it takes in or stores a large upload."""
        with suppress(RemoteFault), self._answers.watching():
            self._breaker.remote().probe()
            self._answers.note()
        with self._changed:
            self._is_probing = False

    def _start_thread(self) -> bool:
        """Starts and counts one more sender, and returns whether it could. The caller holds the lock."""
        before = self._threads

        def start() -> None:
            self._threads += in_background(lambda: self._work(can_wait=True))

        interrupts.sheltered(start)
        return self._threads > before

    def _work(self, *, can_wait: bool) -> None:
        while taken := self._next(can_wait):
            upload, watch = taken
            failed = False
            try:
                with watch.watching():
                    upload.send()
            except Refusal as refusal:
                upload.report(refusal)
            except RemoteFault as fault:
                failed = True
                with self._changed:
                    if not self._breaker.is_down():
                        self._breaker.trip(fault)
                        left = counted(len(self._sending) + len(self._waiting), "upload")
                        upload.report(RemoteFault(f"{fault}; it has not taken {left}"))
            except (OSError, MemoryError, DamagedRecord) as error:
                upload.report(Refusal(f"its entry cannot be read ({cause_of(error)})"))
            finally:
                self._finish(upload, failed)

    def _finish(self, upload: Upload, failed: bool) -> None:
        with self._changed:
            del self._sending[upload.entry_id]
            if failed and not upload.is_retry:
                self._waiting.appendleft(upload._replace(is_retry=True))
            else:
                self._weight -= upload.weight
                self._dropped += failed
            self._answers.note()
            self._changed.notify_all()

    def _next(self, can_wait: bool) -> tuple[Upload, Progress] | None:
        while True:
            down = self._breaker.is_down()
            with self._changed:
                upload = self._first_ready()
                if upload is None or (down and not (can_wait and self._threads == 1)):
                    self._threads -= 1
                    return None
                if not down:
                    self._waiting.remove(upload)
                    self._sending[upload.entry_id] = taken = upload, Progress()
                    # After an outage, one thread is left for all that has piled up.
                    if can_wait and self._waiting and self._threads < _THREADS:
                        self._start_thread()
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


def _may_end_unannounced() -> bool:
    """Whether this process cannot count on its exit handlers, because they have run or it is a pool's worker.

    A pool may end its workers with SIGTERM once it has their results.
    """
    processes = sys.modules.get("multiprocessing.process")
    is_worker = processes and (
        processes.current_process().daemon
        or (processes.parent_process() and "concurrent.futures.process" in sys.modules)
    )
    return bool(is_worker) or not threading.main_thread().is_alive()
