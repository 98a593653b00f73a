"""Puts Ctrl-C off for the short steps that it would leave broken, in a process that may catch it and go on."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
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
