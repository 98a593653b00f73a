"""The threads that compile and run ahead of the caller."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_pools: dict[str, "Pool"] = {}
# A child has none of its parent's threads.
os.register_at_fork(after_in_child=_pools.clear)
_this_thread = threading.local()


class Pool(ThreadPoolExecutor):
    """A thread pool whose threads give up waiting for others' compiles once an error leaves its `with` block.

    Only the main thread gets a KeyboardInterrupt, and it would otherwise wait for them.
    """

    def __init__(self, size: int, name: str, inherited: Iterable[threading.Event] = ()) -> None:
        self.interrupted = threading.Event()
        events = (*inherited, self.interrupted)
        super().__init__(size, f"kernelcache-{name}", setattr, (_this_thread, "interruptions", events))

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self.interrupted.set()
        self.shutdown(cancel_futures=True)


def raise_if_interrupted() -> None:
    """Raises KeyboardInterrupt in a thread whose result is no longer wanted. A long wait calls it often."""
    if any(event.is_set() for event in _interruptions()) or _only_holds_up_the_exit():
        raise KeyboardInterrupt


def _only_holds_up_the_exit() -> bool:
    """Whether the program has ended, and nothing is left of it that could use this thread's result.

    At exit Python joins every pool's threads, even when Ctrl-C is what ended the program.
    """
    main = threading.main_thread()
    if not getattr(threading, "_SHUTTING_DOWN", False) or threading.current_thread() is main:
        return False
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        return True
    working = [each for each in threading.enumerate() if each is not main and not each.daemon]
    return bool(_interruptions()) and all(each.name.startswith("kernelcache-") for each in working)


def _interruptions() -> tuple[threading.Event, ...]:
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


def side_by_side(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Maps a function over items in parallel, and raises the first item's error.

    It uses threads of its own, so that it can be called from a pool's.
    """
    if len(items) < 2 or usable_cores() < 2:
        return list(map(function, items))
    with Pool(min(len(items), usable_cores()), "compile", _interruptions()) as pool:
        try:
            futures = [pool.submit(function, item) for item in items]
        except RuntimeError:
            # No thread can start while the interpreter shuts down, or at the process's limit.
            return list(map(function, items))
        return [future.result() for future in futures]


def in_order(submit: Callable[[T], Future[R]], items: Iterable[T], ahead: int) -> Iterator[R]:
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
