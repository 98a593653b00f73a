"""Keeps interrupts out of the short steps that they would leave broken, as a process may catch one and go on."""

import _thread
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any, NoReturn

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


def quietly(command: Callable[[], object]) -> None:
    """Runs one of our commands, so that Ctrl-C prints no traceback.

    The first Ctrl-C raises KeyboardInterrupt, for the command to clean up. A second one ends the process at once, as
    does one outside this call: the package's import has seen to that. The kernel then frees every lock on a file.
    """
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        command()
        return
    interrupted = []

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        interrupted.append(True)
        raise KeyboardInterrupt

    # Python prints and drops an interrupt that lands in a destructor.
    print_unraisable = sys.unraisablehook
    sys.unraisablehook = lambda error: die_of(signal.SIGINT) if interrupted else print_unraisable(error)
    try:
        try:
            signal.signal(signal.SIGINT, interrupt)
            command()
        finally:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
    except SystemExit:
        raise
    except BaseException:
        # Code that it cuts short may raise another error in its place.
        if not interrupted:
            raise
        die_of(signal.SIGINT)


def die_of(number: int) -> NoReturn:
    """Ends this process by a signal. A container's first process cannot, and exits with the status that shells give."""
    # SIGKILL and the C library's own signals have no handler to reset, and only the main thread may reset one.
    with suppress(OSError, ValueError):
        signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    os.kill(os.getpid(), number)
    os._exit(128 + number)
