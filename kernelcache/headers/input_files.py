"""InputFiles: the files that a compile reads, for an adapter's key."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kernelcache.errors import Cause, Uncacheable
from kernelcache.headers.disk import Disk
from kernelcache.headers.watch import Watch
from kernelcache.support.job_signals import passed_on


class InputFiles:
    """The files that one compile reads. As the `reads` of `Adapter.run`, it lets no result be stored if one changes.

    Each file is read once, so that all that the key says of it agrees.
    """

    def __init__(self) -> None:
        self._disk = Disk()

    @passed_on
    def read(self, path: str | os.PathLike[str]) -> bytes:
        """Returns a file's content. Raises Uncacheable if it is not a plain file that can be read."""
        name = os.fspath(path)
        if not self._disk.is_file(name):
            raise Uncacheable(f"it reads {name}, which is not a plain file")
        try:
            return self._disk.read(name)
        except OSError as error:
            raise Uncacheable(f"it reads {name}: {error.strerror or error}") from error

    def digest(self, path: str | os.PathLike[str]) -> str:
        """Hashes a file's content, for a part of the key."""
        self.read(path)
        return self._disk.digest(os.fspath(path))

    @contextmanager
    def watched(self) -> Iterator[Callable[[], None]]:
        """Goes round the compile. It gives a function that raises Uncacheable if a file is not as it was read."""
        statuses = self._disk.statuses

        def check() -> None:
            if changed := watch.changed(statuses, asked=statuses):
                raise Uncacheable(f"{changed} changed during its compile", Cause.CHANGED_INPUT)

        with Watch(statuses) as watch:
            yield check
