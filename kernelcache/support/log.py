"""The `kernelcache` logger. Faults are logged, never warned, so that `-W error` cannot fail a job."""

import logging
import sys
from collections.abc import Callable, Hashable

from kernelcache.support import interrupts
from kernelcache.support.masking import masked

logger = logging.getLogger("kernelcache")
_warned: dict[Hashable, object] = {}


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
        logger.warning("kernelcache: %s", line)


def warn_once(topic: Hashable, message: str) -> None:
    """Logs a warning, unless this process has logged one on the topic."""
    mine = object()
    if _warned.setdefault(topic, mine) is mine:
        warn(message)


def inform(message: Callable[[], str]) -> None:
    """Logs printable lines at the info level. `message` is called only if someone listens."""
    if logger.isEnabledFor(logging.INFO):
        lines = masked(message())
        with interrupts.put_off():
            logger.info("kernelcache: %s", lines)


def log_to_stderr(level: int) -> None:
    """Sets the logger's level, and gives it a handler if it has none."""
    logger.setLevel(level)
    if not logger.handlers:
        logger.addHandler(logging.StreamHandler(sys.stderr))
        logger.propagate = False
