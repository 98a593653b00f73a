"""The threads that compile and run ahead of the caller."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_pools: dict[str, ThreadPoolExecutor] = {}
# A child has none of its parent's threads.
os.register_at_fork(after_in_child=_pools.clear)


def usable_cores() -> int:
    """Those that this process may run on, which under a scheduler are fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def compiling() -> ThreadPoolExecutor:
    return _pool("compile", usable_cores())


def running() -> ThreadPoolExecutor:
    """One thread, so that calls run in the order of their submission."""
    return _pool("run", 1)


def _pool(name: str, size: int) -> ThreadPoolExecutor:
    return _pools.get(name) or _pools.setdefault(name, ThreadPoolExecutor(size, f"kernelcache-{name}"))


def side_by_side(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """On threads of its own, so that it can be called from a pool's. It raises the first item's error."""
    if len(items) < 2 or usable_cores() < 2:
        return list(map(function, items))
    pool = ThreadPoolExecutor(min(len(items), usable_cores()), "kernelcache-compile")
    try:
        try:
            futures = [pool.submit(function, item) for item in items]
        except RuntimeError:
            # No thread can start while the interpreter shuts down, or at the process's limit.
            return list(map(function, items))
        return [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)


def in_order(submit: Callable[[T], Future[R]], items: Iterable[T], ahead: int) -> Iterator[R]:
    """Takes at most `ahead` items beyond the one whose result it yields next."""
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
    finally:
        # What has begun is waited for, so that nothing changes the caller's arrays afterwards.
        for future in [future for future in reversed(pending) if not future.cancel()]:
            future.exception()
