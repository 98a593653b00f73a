"""Uploads to one remote: made in the background, and waited for within a bound when the process ends."""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from kernelcache.errors import DamagedRecord
from kernelcache.storage.remote.backend import Refusal, Remote, RemoteFault
from kernelcache.storage.remote.circuit_breaker import CircuitBreaker, in_background
from kernelcache.support.limits import cause_of
from kernelcache.support.units import counted, format_size

_THREADS = 4
# What a dead remote can make a job hold in memory.
MAX_WAITING_BYTES = 256_000_000
# The wait at exit, in timeouts, while uploads still finish. One timeout in which none does ends it too.
_EXIT_TIMEOUTS = 5
_POLL_SECONDS = 0.5


class Upload(NamedTuple):
    """One record to send, and whom to tell if that fails."""

    send: Callable[[Remote], None]
    size: int
    report: Callable[[RemoteFault], None]
    entry_id: str
    is_retry: bool = False


class Uploads:
    """The queue of one remote's uploads, and the threads that send them."""

    def __init__(self, breaker: CircuitBreaker) -> None:
        self._breaker = breaker
        self.reset()

    def reset(self) -> None:
        """Empties the queue. A forked child leaves its parent's uploads to the parent."""
        self._changed = threading.Condition()
        self._waiting: deque[Upload] = deque()
        self._sending: list[Upload] = []
        self._threads = 0
        self._bytes = 0

    def add(self, upload: Upload) -> None:
        """Queues an upload, or reports that too much is waiting already."""
        with self._changed:
            if fits := not self._waiting or self._bytes + upload.size <= MAX_WAITING_BYTES:
                self._waiting.append(upload)
                self._bytes += upload.size
            if needs_thread := fits and self._threads < _THREADS:
                self._threads += 1
        if not fits:
            upload.report(RemoteFault(f"{format_size(self._bytes)} is waiting for the remote {self._breaker.address}"))
        if needs_thread and not in_background(lambda: self._work(can_wait=True)):
            self._work(can_wait=False)
        if _may_end_unannounced() and not self._breaker.is_tripped():
            started = time.monotonic()
            self.wait()
            self._breaker.note_wait(time.monotonic() - started)

    def wait(self) -> None:
        """Waits, within a bound, for the queue to empty. A remote that is down gets no further timeout."""
        breaker = self._breaker
        deadline = time.monotonic() + _EXIT_TIMEOUTS * breaker.timeout
        with self._changed:
            while (unsent := [*self._sending, *self._waiting]) and not breaker.is_down():
                left = deadline - time.monotonic()
                if left <= 0 or not self._changed.wait(min(breaker.timeout, left)):
                    late = f"the remote {breaker.address} did not take {counted(len(unsent), 'upload')} in time"
                    unsent[0].report(breaker.trip(RemoteFault(f"{late} (KERNELCACHE_REMOTE_TIMEOUT)")))
                    return

    def _work(self, *, can_wait: bool) -> None:
        while upload := self._next(can_wait):
            again = False
            try:
                upload.send(self._breaker.remote())
            except Refusal as refusal:
                upload.report(refusal)
            except RemoteFault as fault:
                if not self._breaker.is_down():
                    upload.report(self._breaker.trip(fault))
                again = not upload.is_retry
            except (OSError, MemoryError, DamagedRecord) as error:
                upload.report(Refusal(f"its entry cannot be read ({cause_of(error)})"))
            finally:
                with self._changed:
                    self._sending.remove(upload)
                    if again:
                        self._waiting.append(upload._replace(is_retry=True))
                    else:
                        self._bytes -= upload.size
                    self._changed.notify_all()

    def _next(self, can_wait: bool) -> Upload | None:
        while True:
            down = self._breaker.is_down()
            with self._changed:
                # Of two tuning results with one id, the later must arrive last. The thread with the first sends it.
                busy = {upload.entry_id for upload in self._sending}
                upload = next((upload for upload in self._waiting if upload.entry_id not in busy), None)
                if upload is None or (down and not (can_wait and self._threads == 1)):
                    self._threads -= 1
                    return None
                if not down:
                    self._waiting.remove(upload)
                    self._sending.append(upload)
                    return upload
            time.sleep(_POLL_SECONDS)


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
