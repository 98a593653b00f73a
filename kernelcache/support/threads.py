"""The threads that compile, run and wait beside the caller."""

import contextvars
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar

from kernelcache.support import interrupts
from kernelcache.support.imports import late
from kernelcache.support.locks import Condition, Flag, Lock, next_from

if TYPE_CHECKING:
    import concurrent.futures as standard_futures
    from concurrent.futures import Future
else:
    standard_futures = late("concurrent.futures")

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")

_pools: dict[str, "Pool"] = {}
_with_threads: set["Pool"] = set()
# A child has none of its parent's threads.
os.register_at_fork(after_in_child=_with_threads.clear)
os.register_at_fork(after_in_child=_pools.clear)
_this_thread = threading.local()


class Pool:
    """A thread pool that works on after an interrupt, where ThreadPoolExecutor can be left locked for ever.

    Its threads give up waiting for others' compiles once an error leaves its `with` block. Only the main thread gets
    a KeyboardInterrupt, and it would otherwise wait for them.
    """

    def __init__(self, size: int, name: str, inherited: Iterable[Flag] = (), *, is_daemon: bool = False) -> None:
        """The process waits for its threads before it ends, unless it `is_daemon`."""
        self.interrupted = Flag()
        self._size, self._name, self._is_daemon = size, name, is_daemon
        self._interruptions = (*inherited, self.interrupted)
        self._lock = Lock()
        self._threads: list[threading.Thread] = []
        # None tells the threads to end.
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._unfinished: set[Future[Any]] = set()
        self._is_shut_down = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self.interrupted.set()
        self.shutdown(cancel_futures=True)

    def submit(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> "Future[R]":
        """Queues a call. Raises RuntimeError after the pool or the program has ended, or if no thread can start."""
        future: Future[R] = standard_futures.Future()
        # An interrupt can leave a future's own lock held, which would stop the thread that comes to finish it.
        future._condition = Condition()  # type: ignore[assignment]
        self._unfinished.add(future)
        if len(self._threads) < min(self._size, len(self._unfinished)):
            interrupts.sheltered(self._add_thread)
        with self._lock:
            self._check_open()
            self._tasks.put((future, partial(function, *args, **kwargs)))
        return future

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Makes a call for each item, and returns the results in order. Raises the first item's error."""
        futures = [self.submit(function, item) for item in items]
        return [future.result() for future in futures]

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Ends the threads once they have made the calls that are queued, or with `cancel_futures`, under way."""
        with self._lock:
            self._is_shut_down = True
            self._tasks.put(None)
        if cancel_futures:
            for future in list(self._unfinished):
                future.cancel()
        if wait:
            for thread in self._threads:
                thread.join()
            _with_threads.discard(self)

    def _check_open(self) -> None:
        if self._is_shut_down or _is_exiting():
            raise RuntimeError("cannot schedule new futures after shutdown")

    def _add_thread(self) -> None:
        with self._lock:
            if not self._is_daemon:
                _with_threads.add(self)
            self._check_open()
            if len(self._threads) < self._size:
                name = f"kernelcache-{self._name}_{len(self._threads)}"
                thread = threading.Thread(target=self._work, name=name, daemon=self._is_daemon)
                thread.start()
                self._threads.append(thread)

    def _work(self) -> None:
        _this_thread.interruptions = self._interruptions
        while task := self._tasks.get():
            self._make(*task)
            # An idle thread must not keep the call's arrays alive.
            del task
        self._tasks.put(None)

    def _make(self, future: "Future[R]", call: Callable[[], R]) -> None:
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
        finally:
            self._unfinished.discard(future)
            # The error's traceback holds this frame, and the future holds the error.
            del future, call


def _finish_pools() -> None:
    for pool in list(_with_threads):
        pool.shutdown()


# `atexit` would be too late: Python first waits for every thread.
threading._register_atexit(_finish_pools)  # type: ignore[attr-defined]


def _is_exiting() -> bool:
    return getattr(threading, "_SHUTTING_DOWN", False)


def in_background(work: Callable[[], None], name: str) -> bool:
    """Runs `work` on a thread that cannot keep the process from ending. Returns whether one could start."""
    try:
        interrupts.sheltered(threading.Thread(target=work, name=f"kernelcache-{name}", daemon=True).start)
    except RuntimeError:
        # None can while the interpreter shuts down, or at the process's limit.
        return False
    return True


def raise_if_interrupted() -> None:
    """Raises KeyboardInterrupt in a thread whose result is no longer wanted. A long wait calls it often."""
    if any(flag.is_set() for flag in _interruptions()) or _only_holds_up_the_exit():
        raise KeyboardInterrupt


def _only_holds_up_the_exit() -> bool:
    """Whether the program has ended, and nothing is left of it that could use this thread's result.

    At exit Python joins every pool's threads, even when Ctrl-C is what ended the program.
    """
    main = threading.main_thread()
    if not _is_exiting() or threading.current_thread() is main:
        return False
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        return True
    working = [each for each in threading.enumerate() if each is not main and not each.daemon]
    return bool(_interruptions()) and all(each.name.startswith("kernelcache-") for each in working)


def _interruptions() -> tuple[Flag, ...]:
    return getattr(_this_thread, "interruptions", ())


def usable_cores() -> int:
    """Counts the cores that this process may run on, which under a scheduler are fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def compiling() -> Pool:
    """The pool that compiles ahead of the caller."""
    return _pool("compile", usable_cores())


def running() -> Pool:
    """The pool that runs submitted calls. It has one thread, so that they run in order."""
    return _pool("run", 1)


def _pool(name: str, size: int) -> Pool:
    return _pools.get(name) or _pools.setdefault(name, Pool(size, name))


def side_by_side(
    function: Callable[[T], R],
    items: Collection[T],
    at_once: int | None = None,
    through: Callable[[Iterator[R]], Iterable[R]] = iter,
) -> list[R]:
    """Maps a function over items, `at_once` at a time or else one for each core. Raises the first item's error.

    The results pass `through` a function as they come, such as one that draws a progress bar. The threads are the
    call's own, so that a pool's thread can make it. They have the caller's context, and are daemons if it is one.
    """
    threads = min(len(items), at_once or usable_cores())
    if threads < 2:
        return list(through(map(function, items)))
    with Pool(threads, "map", _interruptions(), is_daemon=threading.current_thread().daemon) as pool:
        calls: list[Callable[[], R]] = []
        for item in items:
            try:
                calls.append(pool.submit(contextvars.copy_context().run, function, item).result)
            except RuntimeError:
                # No thread can start while the interpreter shuts down, or at the process's limit.
                calls.append(partial(function, item))
        return list(through(call() for call in calls))


def as_finished(futures: Collection["Future[R]"]) -> Iterator["Future[R]"]:
    """Yields each future once it is done, as `as_completed` does, which an interrupt can leave holding their locks."""
    finished: SimpleQueue[Future[R]] = SimpleQueue()
    for future in futures:
        future.add_done_callback(finished.put)
    for _ in futures:
        yield next_from(finished)


def in_order(submit: Callable[[T], "Future[R]"], items: Iterable[T], ahead: int) -> Iterator[R]:
    """Yields each item's result from the `running` pool, with at most `ahead` later items submitted."""
    pending: deque[Future[R]] = deque()
    source = iter(items)
    try:
        while True:
            try:
                pending.append(submit(next(source)))
            except StopIteration:
                break
            except Exception:
                # The results before a failure of the source, or a bad batch, still come first.
                while pending:
                    yield pending.popleft().result()
                raise
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except KeyboardInterrupt:
        running().interrupted.set()
        # The pool's one thread gets to this after the call that it is in.
        running().submit(running().interrupted.clear)
        raise
    finally:
        # What has begun is waited for, so that nothing changes the caller's arrays afterwards.
        for future in [future for future in reversed(pending) if not future.cancel()]:
            future.exception()
