"""The files of a shared folder's records, also on a bucket mount, which may not rename, overwrite or remove them.

There a record is written in place, so a killed writer can leave a part of one. A file that cannot be replaced is
superseded by NAME.1, that by NAME.2, and so on. The last of an unbroken series is the record.
"""

import errno
import itertools
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress

from kernelcache.settings.folder import Folder
from kernelcache.storage.remote import progress
from kernelcache.support.blob import Blob

# What a network file system says when another machine has just replaced or removed something.
PASSING = (errno.ESTALE, errno.EBUSY, errno.ENOENT)
# What a mount says of something that it never does, or was not told to allow.
UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV, errno.EINVAL)
FIRST_SUCCESSOR = ".1"


def series_of(path: str, siblings: Collection[str] | None = None) -> list[str]:
    """Lists a record's path and its successors'. `siblings` are the names in its folder, if they are at hand."""
    folder, name = os.path.split(path)
    if siblings is None:
        siblings = set(names_in(folder)) if os.path.lexists(path + FIRST_SUCCESSOR) else ()
    numbers = itertools.takewhile(lambda number: f"{name}.{number}" in siblings, itertools.count(1))
    return [path, *(f"{path}.{number}" for number in numbers)]


def write_in_place(folder: Folder, series: Sequence[str], data: Blob, *, is_whole: bool) -> None:
    """Writes a record to the last path of its series, or to the next if what is there cannot be replaced."""
    # A file that is not whole may have a writer still, whose bytes must not mix with these.
    if is_whole:
        with _if_allowed(), passing():
            return _write(folder, series[-1], data, os.O_TRUNC)
    with _if_allowed(), passing():
        os.unlink(series[-1])
    successors = (f"{series[0]}.{number}" for number in itertools.count(len(series)))
    for free in itertools.chain(series[-1:], successors):
        progress.check()
        if not os.path.lexists(free):
            with suppress(FileExistsError):
                return _write(folder, free, data, os.O_CREAT | os.O_EXCL)


def _write(folder: Folder, path: str, data: Blob, flags: int) -> None:
    """Writes a file from start to end, and waits until a mount has uploaded it."""

    def opener(name: str, _: int) -> int:
        return os.open(name, os.O_WRONLY | os.O_NOFOLLOW | flags, 0o666)

    with open(path, "wb", opener=opener) as file:
        folder.share(path)
        file.writelines(progress.watched(data.chunks()))
        file.flush()
        with suppress_errors(errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL):
            os.fsync(file.fileno())


def names_in(path: str) -> list[str]:
    """Lists a folder, which may be missing."""
    with passing():
        return os.listdir(path)
    return []


@contextmanager
def suppress_errors(*numbers: int) -> Iterator[None]:
    """Ends the block quietly at an OSError with one of these numbers."""
    try:
        yield
    except OSError as error:
        if error.errno not in numbers:
            raise


def passing() -> AbstractContextManager[None]:
    """Ends the block quietly at an error that another machine's work has caused."""
    return suppress_errors(*PASSING)


def _if_allowed() -> AbstractContextManager[None]:
    return suppress_errors(*UNSUPPORTED, errno.EACCES)
