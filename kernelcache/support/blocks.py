"""The `__enter__` and `__exit__` of a `with` block whose end no interrupt can skip.

An interrupt can land on the first instruction of any Python function, before its `try`. So these methods get from the
`with` statement into a `try` that is already open through C alone, where none lands.
"""

import io
from collections.abc import Callable, Generator
from functools import partial
from operator import attrgetter
from typing import Any


class _Method(property):
    """A method whose getter gives the function to call."""

    def __call__(self, instance: object, *arguments: object) -> Any:
        # ExitStack calls it on the class.
        return self.__get__(instance)(*arguments)


# An `__enter__` that returns its object, as the default of `next` on an empty iterator.
ENTER = _Method(partial(partial, next, iter(())))


def exit_in(attribute: str) -> _Method:
    """Makes an `__exit__` that calls an attribute of its object, which may be a result of `sure_exit`."""
    return _Method(attrgetter(attribute))


def sure_exit(action: Callable[[], None]) -> Callable[..., None]:
    """Makes a function for `exit_in` that runs `action`, and runs it again if an interrupt cuts it short."""
    waiting = _on_close(action)
    next(waiting)
    # A file's `__exit__` is written in C, and calls `close`.
    file = io.IOBase()
    file.close = waiting.close  # type: ignore[method-assign]
    return file.__exit__


def _on_close(action: Callable[[], None]) -> Generator[None, None, None]:
    try:
        yield
    finally:
        try:
            action()
        except BaseException:
            action()
            raise
