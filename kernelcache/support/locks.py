"""Locks that an interrupt never leaves held, to use in place of those of `threading`.

An interrupt is any exception that a signal handler raises. It can land at the start of a Python function and after
a call into C. So `threading`'s Event and Condition, which take and free their locks in Python, can be left locked,
and on Python 3.14 so can any lock in a `with` statement.
"""

import _thread
import math
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

T = TypeVar("T")

_LISTEN_SECONDS = 0.2


class Lock(_thread.RLock):  # type: ignore[misc]
    """A re-entrant lock for `with` statements.

    It is taken in Python, which can take an interrupted step back, and freed in C, where no interrupt can land.
    """

    def __enter__(self) -> bool:  # type: ignore[override]
        try:
            return self.acquire()
        except BaseException:
            # The interrupt came either just after it was taken, or during a wait for another thread.
            try:  # noqa: SIM105, as a second interrupt could land in `suppress`
                self.release()
            except RuntimeError:
                pass
            raise


class Flag:
    """A fact that threads can wait for, as with `threading.Event`. It has no lock."""

    def __init__(self) -> None:
        self._is_set = False
        self._waiters: set[SimpleQueue[None]] = set()

    def is_set(self) -> bool:
        """Whether it is set."""
        return self._is_set

    def set(self) -> None:
        """Sets it, and wakes those who wait."""
        self._is_set = True
        for waiter in list(self._waiters):
            waiter.put(None)

    def clear(self) -> None:
        """Unsets it."""
        self._is_set = False

    def wait(self, timeout: float | None = None) -> bool:
        """Waits until it is set, or for `timeout` seconds. Returns whether it is set."""
        waiter: SimpleQueue[None] = SimpleQueue()
        try:
            self._waiters.add(waiter)
            if not self._is_set:
                with suppress(Empty):
                    next_from(waiter, timeout)
        finally:
            self._waiters.discard(waiter)
        return self._is_set


class Condition(Lock):  # type: ignore[misc]
    """A lock whose holder can wait for a change that another thread makes, as with `threading.Condition`."""

    def __init__(self) -> None:
        self._changed = Flag()

    def wait(self, timeout: float | None = None) -> bool:
        """Frees the lock, which must be held just once, until `notify_all`. Returns False after `timeout`."""
        changed = self._changed
        try:
            self.release()
            return changed.wait(timeout)
        finally:
            try:
                self.__enter__()
            except BaseException:
                # The caller's `with` block frees it.
                self.acquire()
                raise

    def notify_all(self) -> None:
        """Wakes those who wait."""
        self._changed.set()
        self._changed = Flag()


def next_from(queue: "SimpleQueue[T]", timeout: float | None = None) -> T:
    """Takes a queue's next item, as `get` does, but never sleeps through an interrupt. Raises Empty after `timeout`.

    A signal that comes just before a wait begins, or reaches another thread, does not wake the main one.
    """
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    if _thread.get_ident() == threading.main_thread().ident:
        while deadline - time.monotonic() > _LISTEN_SECONDS:
            with suppress(Empty):
                return queue.get(timeout=_LISTEN_SECONDS)
    return queue.get(timeout=None if timeout is None else max(deadline - time.monotonic(), 0))
