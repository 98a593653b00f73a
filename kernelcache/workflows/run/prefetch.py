"""Prefetch: beside a job, fetches what its last runs used, and tells the remote what this one uses.

All of it is only a help. A fault is logged at the info level, since the job's own lookups warn of a bad remote.
"""

import random
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from kernelcache.compilers.machine_kind import gpu_targets, machine_kind
from kernelcache.errors import BundleError, DamagedRecord, KernelCacheError
from kernelcache.settings.settings import Settings
from kernelcache.storage.bundle import Bundle
from kernelcache.storage.local.connection import StoreFault
from kernelcache.storage.local.fetch_lock import FETCHED, FetchLock
from kernelcache.storage.local.locks_ahead import LocksAhead
from kernelcache.storage.local.prefetched import Prefetched
from kernelcache.storage.local.store import Store
from kernelcache.storage.remote import job_lists
from kernelcache.storage.remote.backend import Refusal, Remote, RemoteFault
from kernelcache.storage.remote.backends.routes import MAX_BATCHED_BYTES
from kernelcache.storage.remote.circuit_breaker import CircuitBreaker
from kernelcache.storage.remote.job_lists import JobList, Use
from kernelcache.storage.remote.progress import GRACE_TIMEOUTS
from kernelcache.support.blob import Blob
from kernelcache.support.locks import Flag, Lock
from kernelcache.support.log import inform, printable
from kernelcache.support.threads import in_background, side_by_side
from kernelcache.support.units import counted, format_size
from kernelcache.workflows.sharing.job_transfer import PARALLEL_FETCHES, uses_of

MAX_BYTES = 2_000_000_000
# Small entries wait on the distance and large ones on the link, which the job's own lookups need too.
LARGE_BYTES, PARALLEL_LARGE = MAX_BATCHED_BYTES, 4
# A job may run for weeks, or be killed, so its uses are also sent while it runs: at first soon, then ever more rarely.
FIRST_REPORT_SECONDS, _MAX_REPORT_SECONDS = 30.0, 3600.0
# How far the time of a use on the remote may lag behind a job that is still running.
_STALE_SECONDS = 6 * 3600.0


class Prefetch:
    """The background work of one run. Call `start` as the job starts, and `stop` and then `wait` when it has ended."""

    def __init__(
        self, job: str, breaker: CircuitBreaker, settings: Settings, store: Store, used: Callable[[], Sequence[str]]
    ) -> None:
        """`used` lists the ids of all entries that the job has used so far, in the order of their first use."""
        self._job, self._settings, self._store, self._used = job, settings, store, used
        self._breaker = breaker
        self._prefetched = Prefetched(store.folder, str(breaker.address), settings.signing_key)
        self._started = time.time()
        self._machine = ""
        self._knows_machine = Flag()
        self._has_read_list = Flag()
        self._has_ended = Flag()
        # Set once there is no more to fetch.
        self.has_fetched = Flag()
        # The job's lists as they were at its start, for this kind of machine if it has one. None until they are read.
        self.lists: list[JobList] | None = None
        # What the last runs used, and what has been fetched of that and not yet counted as a hit.
        self._used_before: list[str] = []
        self._fetched: set[str] = set()
        # Held while a record is put aside, so that none arrives after `stop` has cleared up.
        self._keeping = Lock()
        self._bytes_left = min(MAX_BYTES, settings.max_size // 2)
        self._reporting = Lock()
        self._reported: frozenset[str] = frozenset()
        self._reported_at = 0.0
        self._wait_for_report: Callable[[], object] = lambda: None

    def start(self) -> None:
        """Begins to fetch, and returns at once."""
        in_background(self._work, "remote")

    def report_ahead(self) -> None:
        """Begins to send the uses of a job that is exiting. That takes about as long as Python does to shut down."""
        if self._knows_machine.is_set() and self._has_read_list.is_set():
            in_background(self._report_uses, "remote")

    def stop(self) -> None:
        """Stops fetching, drops what the job did not take, and begins to send its uses."""
        with self._keeping:
            self._has_ended.set()
        timeout = self._breaker.timeout
        # The read of the list shows whether the remote is there.
        if self._used() and self._knows_machine.wait(timeout) and self._has_read_list.wait(GRACE_TIMEOUTS * timeout):
            self._wait_for_report = _beside(self._report_uses)
        self._prefetched.remove(self._used_before)

    def wait(self) -> None:
        """Waits until the uses are sent, or the remote has been silent for a timeout."""
        self._wait_for_report()

    def _work(self) -> None:
        try:
            gpus = gpu_targets()
            self._machine = machine_kind(gpus)
            self._knows_machine.set()
            self.lists = self._breaker.ask(self._read_lists, None)
            # Of other kinds of machine, only those that have, or may have, one of this one's GPUs use its kernels.
            lists = [
                each
                for each in self.lists or ()
                if each.machine == self._machine or not gpus or set(gpus) & set(each.machine.split(","))
            ]
            uses = job_lists.worth_fetching(lists, self._bytes_left)
            self._used_before = [use.id for use in uses]
            self._has_read_list.set()
            self._fetch_all(uses)
        except (KernelCacheError, OSError) as fault:
            _log(f"nothing is prefetched: {fault}")
        finally:
            self._has_read_list.set()
            self.has_fetched.set()
        pause = FIRST_REPORT_SECONDS
        # The nodes of a job start together. If they also reported together, each would find the list old, and write it.
        while not self._has_ended.wait(pause * random.SystemRandom().uniform(0.5, 1)):
            self._report_uses()
            pause = min(2 * pause, _MAX_REPORT_SECONDS)

    def _read_lists(self, remote: Remote) -> list[JobList] | None:
        """Reads this kind of machine's list, or else those of all others."""
        if own := job_lists.read_list(remote, self._job, self._machine):
            return [own]
        if self._has_ended.is_set() and not self._used():
            return None
        return job_lists.read_lists(remote, self._job)

    def _fetch_all(self, uses: list[Use]) -> None:
        self._prefetched.sweep()
        if not uses or self._has_ended.is_set():
            return
        held = set(self._store.ids())
        for path in self._settings.bundles:
            with suppress(BundleError):
                held.update(Bundle(path).ids())
        wanted = [use for use in uses if use.id not in held]
        size = format_size(sum(use.bytes for use in wanted))
        _log(f"prefetching {counted(len(wanted), 'entry')} ({size}) for the job {self._job}, on {self._machine}")
        small = [use.id for use in wanted if use.bytes <= LARGE_BYTES]
        large = [use.id for use in wanted if use.bytes > LARGE_BYTES]
        steps = [partial(self._fetch_small, small), partial(self._fetch_each, large, PARALLEL_LARGE)]
        side_by_side(lambda step: step(), steps, len(steps))
        if self._fetched and not self._has_ended.is_set():
            # On a fresh node this makes the store, which the job's first hit would otherwise wait for.
            with suppress(StoreFault):
                self._store.connection.write(lambda _: None)

    def _fetch_small(self, entry_ids: Sequence[str]) -> None:
        if entry_ids and self._breaker.remote().has_batches:
            self._fetch_each(self._fetch_in_batches(entry_ids), PARALLEL_LARGE)
        else:
            self._fetch_each(entry_ids, PARALLEL_FETCHES)

    def _fetch_in_batches(self, entry_ids: Sequence[str]) -> Sequence[str]:
        """Returns the ids of records that are too long for a batch, though the list did not say so."""
        folder, place = self._store.folder, self._prefetched.place
        with FetchLock(folder, place, f"the batches of {self._job}") as turn:
            # Each rank on this machine may have a run of its own, and one download serves them all.
            turn.take_or_join()
            held = set(self._store.ids())
            lacking = [each for each in entry_ids if each not in held and not self._prefetched.has(each)]
            with LocksAhead(folder, place, lacking) as locks:

                def take(entry_id: str, data: Blob | None) -> bool:
                    locks.move_on(is_fetched=data is not None and self._keep(entry_id, data))
                    return self._wants_more()

                try:
                    if lacking and self._wants_more():
                        return self._breaker.in_time(lambda remote: remote.get_many(lacking, take))
                except (KernelCacheError, OSError) as fault:
                    _log(f"a prefetch failed: {fault}")
        return []

    def _fetch_each(self, entry_ids: Sequence[str], at_once: int) -> None:
        queues = [deque(entry_ids)] * min(len(entry_ids), at_once)
        side_by_side(self._fetch_from, queues, len(queues))

    def _fetch_from(self, queue: deque[str]) -> None:
        try:
            while self._wants_more():
                with suppress(DamagedRecord):
                    self._fetch(queue.popleft())
        except IndexError:
            return
        except (KernelCacheError, OSError) as fault:
            # Only this thread ends, so that a remote that is overloaded gets fewer requests at a time.
            _log(f"a prefetch failed: {fault}")

    def _fetch(self, entry_id: str) -> None:
        folder = self._store.folder
        with FetchLock(folder, self._prefetched.place, entry_id) as lock:
            if not lock.take_if_free():
                return
            if not self._is_here(entry_id):
                # Only what the job then takes counts as used.
                data = self._breaker.in_time(lambda remote: remote.get(entry_id, use=False, scratch=folder.scratch))
                if data is None or not self._keep(entry_id, data):
                    return
            lock.outcome = FETCHED

    def _wants_more(self) -> bool:
        return self._bytes_left > 0 and not self._has_ended.is_set()

    def _is_here(self, entry_id: str) -> bool:
        """Whether the job, or the run of another rank, has been quicker."""
        return self._prefetched.has(entry_id) or bool(self._store.ids(entry_id))

    def _keep(self, entry_id: str, data: Blob) -> bool:
        """Puts a record aside for the job. Returns whether its entry is now on this machine."""
        if self._is_here(entry_id):
            return True
        with self._keeping:
            self._bytes_left -= len(data)
            if self._bytes_left < 0 or self._has_ended.is_set():
                return False
            self._prefetched.add(entry_id, data)
            self._fetched.add(entry_id)
        return True

    def _report_uses(self) -> None:
        """Tells the remote what the job has used, unless it has been told that lately."""
        with self._reporting:
            ids, now = self._used(), time.time()
            is_news = not self._reported.issuperset(ids) or now - self._reported_at >= _STALE_SECONDS
            if not ids or not is_news or self._breaker.is_down():
                return
            uses = uses_of(ids, self._store)
            since = max(self._started, now - _STALE_SECONDS)
            actions: list[Callable[[Remote], None]] = [lambda remote: remote.mark_used([use.id for use in uses])]
            if taken := self._fetched.intersection(ids):
                self._fetched -= taken
                actions.append(lambda remote: remote.count_hits(taken))
            if not self._settings.remote_read_only:
                actions.append(lambda remote: job_lists.add_uses(remote, self._job, self._machine, uses, since))
            # The end of the job waits for all of them. In a crowd they go one by one, so that the queue spreads the
            # nodes out, and most find the list written.
            side_by_side(self._tell, actions, 1 if self._breaker.is_crowded() else len(actions))
            if not self._breaker.trouble:
                self._reported, self._reported_at = frozenset(ids), now

    def _tell(self, action: Callable[[Remote], None]) -> None:
        try:
            self._breaker.in_time(action)
        except (KernelCacheError, OSError) as fault:
            if isinstance(fault, RemoteFault) and not isinstance(fault, Refusal):
                self._breaker.trip(fault)
            _log(f"the remote was not told what the job {self._job} used: {fault}")


def _beside(work: Callable[[], None]) -> Callable[[], object]:
    """Starts `work` in the background if a thread can be had, and returns a function that waits for it."""
    done = Flag()

    def work_to_the_end() -> None:
        try:
            work()
        finally:
            done.set()

    if not in_background(work_to_the_end, "remote"):
        work_to_the_end()
    return done.wait


def _log(message: str) -> None:
    inform(lambda: printable(message))
