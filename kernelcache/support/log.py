"""The `kernelcache` logger. Faults are logged, never warned, so that `-W error` cannot fail a job."""

import sys
from collections.abc import Callable, Hashable
from functools import cache
from typing import TYPE_CHECKING

from kernelcache.support import interrupts
from kernelcache.support.imports import late
from kernelcache.support.masking import masked

if TYPE_CHECKING:
    import logging
else:
    logging = late("logging")

# The levels of `logging`.
DEBUG, INFO = 10, 20
_warned: dict[Hashable, object] = {}


@cache
def the_logger() -> "logging.Logger":
    """Returns the logger. Our own commands import `logging` only once they have something to say."""
    return logging.getLogger("kernelcache")


# A job has `logging` already, and so never has to import it in the midst of a fault.
if "logging" in sys.modules:
    the_logger()


def printable(text: str) -> str:
    """Returns one line that a terminal shows as it is: control characters become their escapes."""
    if text.isprintable():
        return text
    return "".join(mark if mark.isprintable() else ascii(mark)[1:-1] for mark in text)


def warn(message: str) -> None:
    """Logs a warning."""
    line = printable(masked(message))
    # On Python 3.14, Ctrl-C can leave a handler's lock held.
    with interrupts.put_off():
        the_logger().warning("kernelcache: %s", line)


def warn_once(topic: Hashable, message: str) -> None:
    """Logs a warning, unless this process has logged one on the topic."""
    mine = object()
    if _warned.setdefault(topic, mine) is mine:
        warn(message)


def is_heard(level: int) -> bool:
    """Whether anyone listens at a level below that of warnings. Nobody can before `logging` is imported."""
    return "logging" in sys.modules and the_logger().isEnabledFor(level)


def inform(message: Callable[[], str], level: int = INFO) -> None:
    """Logs printable lines. `message` is called only if someone listens."""
    if is_heard(level):
        lines = masked(message())
        with interrupts.put_off():
            the_logger().log(level, "kernelcache: %s", lines)


def log_to_stderr(level: int) -> None:
    """Sets the logger's level, and gives it a handler if it has none."""
    logger = the_logger()
    logger.setLevel(level)
    if not logger.handlers:
        logger.addHandler(logging.StreamHandler(sys.stderr))
        logger.propagate = False
