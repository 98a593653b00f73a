"""Opens files so that none is left open, and writes them so that none is seen half written."""

import fcntl
import io
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import xxhash

Stamp = tuple[int, int, int, int]
# Writing a file touches it all the time, so one that is this old was left by a killed process.
ABANDONED_SECONDS = 600
_POLL_SECONDS = 0.002
_DRAFT = ".kernelcache-"


class OpenFile(io.FileIO):
    """An unbuffered file that closes, with no warning, when it is dropped."""

    __del__ = io.FileIO.close


def open_file(path: str, flags: int, permissions: int = 0o666) -> OpenFile:
    """Opens a file with the flags of `os.open`."""
    mode = "r+" if flags & os.O_RDWR else "r"
    # Through `map`, no Python code runs while the descriptor is a bare number, which a KeyboardInterrupt would leak.
    return next(map(OpenFile, map(os.open, [path], [flags], [permissions]), [mode]))


def open_plain_file(path: str) -> OpenFile:
    """Opens a file to read. A link, a pipe or a folder is an OSError."""
    if not stat.S_ISREG(os.lstat(path).st_mode):
        raise OSError("it is not a plain file")
    return open_file(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)


def read_file(path: str, limit: int) -> bytes:
    """Reads a plain file. One of more than `limit` bytes is an OSError."""
    with open_plain_file(path) as file:
        if os.fstat(file.fileno()).st_size > limit:
            raise OSError(f"it is over {limit} bytes")
        return file.readall()


def remove_file(path: str) -> None:
    """Removes a file, if it is there and that is allowed."""
    with suppress(OSError):
        os.unlink(path)


def names_in(folder: str) -> list[str]:
    """Lists a folder. One that is missing or closed has no names."""
    with suppress(OSError):
        return os.listdir(folder)
    return []


def age_of(path: str) -> float:
    """Returns the seconds since a file or a folder last changed, or 0 if it is gone."""
    with suppress(OSError):
        return time.time() - os.lstat(path).st_mtime
    return 0.0


def stamp_of(status: os.stat_result) -> Stamp:
    """Returns numbers that change when a file is edited or replaced, even if its time of modification is put back."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def find_program(name: str, path: str | None = None) -> str | None:
    """Does what `shutil.which` does, whose import alone takes half as long as a warm start."""
    searched = os.environ.get("PATH", os.defpath) if path is None else path
    folders = [""] if os.sep in name else searched.split(os.pathsep)
    candidates = (os.path.join(folder, name) for folder in folders)
    return next((each for each in candidates if os.access(each, os.X_OK) and os.path.isfile(each)), None)


def is_same_file(file: io.FileIO, path: str) -> bool:
    """Whether `path` still names this open file."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), os.stat(path))
    except OSError:
        return False


def try_to_lock(file: io.FileIO) -> bool:
    """Takes the file's flock, unless another holds it. Closing the file, or the process's end, frees it."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def locked(file: io.FileIO, seconds: float) -> Iterator[bool]:
    """Holds the file's flock during a block. It gives False instead if another has held that for so many seconds."""
    deadline = time.monotonic() + seconds
    try:
        while not (is_ours := try_to_lock(file)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        yield is_ours
    finally:
        # A child that is forked meanwhile has the file open too, so closing it would not be enough.
        fcntl.flock(file, fcntl.LOCK_UN)


@contextmanager
def draft_in(folder: str) -> Iterator[tuple[io.BufferedWriter, str]]:
    """Gives a new hidden file and its path. Flush and rename it to keep it; otherwise it is removed."""
    while True:
        path = os.path.join(folder, f"{_DRAFT}{_host_tag()}-{os.urandom(8).hex()}")
        with open_file(path, os.O_RDWR | os.O_CREAT | os.O_EXCL) as file:
            try:
                # The lock tells `abandoned_drafts` that its writer lives. Not every file system has locks.
                with suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_EX)
                if os.path.lexists(path):
                    yield io.BufferedWriter(file), path
                    return
            finally:
                remove_file(path)


def abandoned_drafts(folder: str, *, delete: bool) -> int:
    """Counts, and may delete, the drafts that killed processes left in a folder."""
    count = 0
    for name in names_in(folder):
        if match := re.fullmatch(re.escape(_DRAFT) + r"([0-9a-f]{8})-[0-9a-f]{16}", name):
            with suppress(OSError), open_plain_file(path := os.path.join(folder, name)) as file:
                # Another machine's lock may not show here.
                if (match[1] == _host_tag() or age_of(path) > ABANDONED_SECONDS) and try_to_lock(file):
                    count += 1
                    if delete:
                        os.unlink(path)
    return count


def _host_tag() -> str:
    return xxhash.xxh32_hexdigest(os.fsencode(os.uname().nodename))
