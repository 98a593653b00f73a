"""Keeps fork() out of the code that a child could not recover from.

A child forked while another thread is inside NVRTC, SQLite or the dynamic loader inherits locks
that nobody will release. Such code runs under `no_fork()`, and a fork waits for it to end.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class _Gate:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.threads_inside: set[int] = set()
        self.forks_waiting = 0


_gate = _Gate()
_before_fork: list[Callable[[], None]] = []


@contextmanager
def no_fork() -> Iterator[None]:
    """Any number of threads can be inside at once, and a thread can nest it."""
    gate, thread = _gate, threading.get_ident()
    if thread in gate.threads_inside:
        yield
        return
    try:
        with gate.changed:
            while gate.forks_waiting:
                gate.changed.wait()
            gate.threads_inside.add(thread)
        yield
    finally:
        with gate.changed:
            gate.threads_inside.discard(thread)
            gate.changed.notify_all()


def before_fork(action: Callable[[], None]) -> None:
    """Runs `action` before each fork, once no other thread is under `no_fork()`."""
    _before_fork.append(action)


def _close_gate() -> None:
    thread = threading.get_ident()
    _gate.changed.acquire()
    _gate.forks_waiting += 1
    _gate.changed.wait_for(lambda: _gate.threads_inside <= {thread})
    for action in _before_fork:
        action()


def _reopen_gate() -> None:
    _gate.forks_waiting -= 1
    _gate.changed.notify_all()
    _gate.changed.release()


def _replace_gate() -> None:
    global _gate
    _gate.changed.release()
    _gate = _Gate()


os.register_at_fork(before=_close_gate, after_in_parent=_reopen_gate, after_in_child=_replace_gate)
