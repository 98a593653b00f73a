"""Keeps interrupts out of the short steps that they would leave broken, as a process may catch one and go on."""

import _thread
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

# After this long a step may be stuck, and Ctrl-C is let through.
MAX_SECONDS = 10.0


@contextmanager
def put_off() -> Iterator[None]:
    """Holds Ctrl-C back until its block ends."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    deadline = time.monotonic() + MAX_SECONDS
    held: list[Any] = []

    def hold(*arguments: Any) -> None:
        if time.monotonic() < deadline:
            held[:] = arguments
        else:
            held.clear()
            handler(*arguments)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        # The block may have set a handler of its own.
        if signal.getsignal(signal.SIGINT) is hold:
            signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held)


def sheltered(step: Callable[[], None]) -> None:
    """Runs `step` whole or not at all, whichever signal interrupts the caller. It must need no lock of the caller's.

    Only the main thread is ever interrupted, so that one hands the step to a short-lived thread.
    """
    if _thread.get_ident() != threading.main_thread().ident:
        return step()
    outcome: SimpleQueue[BaseException | None] = SimpleQueue()

    def run() -> None:
        try:
            step()
        except BaseException as error:
            outcome.put(error)
        else:
            outcome.put(None)

    try:
        _thread.start_new_thread(run, ())
    except RuntimeError:
        # No thread can start while the interpreter shuts down, or at the process's limit.
        return step()
    if error := outcome.get():
        raise error
