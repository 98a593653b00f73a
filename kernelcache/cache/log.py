"""The `kernelcache` logger. Faults are logged, never warned, so that `-W error` cannot fail a job."""

import sys
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from kernelcache.cache import forks

if TYPE_CHECKING:
    import logging

_warned: dict[Hashable, object] = {}


def printable(text: str) -> str:
    """One line that a terminal shows as it is: control characters become their escapes."""
    if text.isprintable():
        return text
    return "".join(mark if mark.isprintable() else ascii(mark)[1:-1] for mark in text)


def warn(message: str) -> None:
    _logger().warning("kernelcache: %s", printable(message))


def warn_once(topic: Hashable, message: str) -> None:
    mine = object()
    if _warned.setdefault(topic, mine) is mine:
        warn(message)


def inform(message: Callable[[], str]) -> None:
    """Calls `message`, for printable lines, only if someone listens. Nobody does who has not imported logging."""
    if "logging" in sys.modules and _logger().isEnabledFor(sys.modules["logging"].INFO):
        _logger().info("kernelcache: %s", message())


def log_to_stderr(level: int) -> None:
    logger = _logger()
    logger.setLevel(level)
    if not logger.handlers:
        logger.addHandler(sys.modules["logging"].StreamHandler(sys.stderr))
        logger.propagate = False


def _logger() -> "logging.Logger":
    with forks.no_fork():
        import logging
    return logging.getLogger("kernelcache")
