"""Notes which GPU a kernel's `tl.target_info` saw while it was compiled.

That module asks the active driver, and not the compile's target. Triton's digest does not cover the answer, so a
kernel that took another GPU's branch would pass for the right build.
"""

import sys
import threading
from typing import Any

_MODULE = "triton.language.target_info"
_this_thread = threading.local()


def is_recognised() -> bool:
    """Whether `watch` will see each question. Triton 3.4 has no such module, so nothing there can ask."""
    return _MODULE not in sys.modules or hasattr(sys.modules[_MODULE], "driver")


def watch() -> list[Any]:
    """Returns a list that gains each target that this thread is told of from now on. None stands for no GPU."""
    module: Any = sys.modules.get(_MODULE)
    if module is not None and not isinstance(module.driver, _WatchedDrivers):
        module.driver = _WatchedDrivers(module.driver)
    seen: list[Any] = []
    _this_thread.seen = seen
    return seen


class _WatchedDrivers:
    """Stands for `triton.runtime.driver` in that one module, so that launches do not pay for the watch."""

    def __init__(self, drivers: Any) -> None:
        self._drivers = drivers

    def __getattr__(self, name: str) -> Any:
        return getattr(self._drivers, name)

    @property
    def active(self) -> Any:
        """The active driver. Triton raises RuntimeError if there is none."""
        target = None
        try:
            driver = self._drivers.active
            target = driver.get_current_target()
            return driver
        finally:
            seen = getattr(_this_thread, "seen", None)
            if seen is not None and target not in seen:
                seen.append(target)
