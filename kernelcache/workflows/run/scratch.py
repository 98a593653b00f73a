"""A run's scratch folder, usually in TMPDIR, and the removal of those that killed runs have left."""

import fcntl
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import xxhash

from kernelcache.support.imports import late

if TYPE_CHECKING:
    import shutil
    import tempfile
else:
    shutil = late("shutil")
    tempfile = late("tempfile")

# Hidden, so that a job that empties TMPDIR with `rm -rf *` leaves it.
_STEM = ".kernelcache-run-"
# No lock shows whether a run of another machine, or of this one before a reboot, still lives.
_OTHERS_KEPT_SECONDS = 90 * 24 * 3600


@contextmanager
def scratch_folder() -> Iterator[str]:
    """Gives a new private folder, and removes it afterwards. Its lock tells other runs that this one lives."""
    prefix = _prefix()
    while True:
        path = _new_folder(prefix + os.urandom(8).hex())
        try:
            descriptor = _open(path)
        except FileNotFoundError:
            continue
        try:
            # Not every file system has locks. Nobody else gets one there either.
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            # Until it was locked, another run could take it for abandoned.
            if os.path.lexists(path):
                _remove_abandoned(os.path.dirname(path), prefix)
                yield path
                return
        finally:
            shutil.rmtree(path, ignore_errors=True)
            os.close(descriptor)


def is_full(path: str) -> bool:
    """Whether a scratch folder has no room left, so that the job may have failed to write to it."""
    with suppress(OSError):
        room = os.statvfs(path)
        return bool(room.f_blocks and not room.f_bavail)
    return False


def _new_folder(name: str) -> str:
    """Makes a folder where `tempfile` would. That is slow to import, so it is asked only if its first choice fails."""
    with suppress(OSError):
        named = map(os.path.abspath, filter(None, map(os.environ.get, ("TMPDIR", "TEMP", "TMP"))))
        # The job is told of the folder in a list of paths.
        first_choice = next((each for each in named if os.pathsep not in each), "/tmp")
        if not is_full(first_choice):
            os.mkdir(path := os.path.join(first_choice, name), 0o700)
            return path
    os.mkdir(path := os.path.join(_other_parent(), name), 0o700)
    return path


def _other_parent() -> str:
    try:
        return tempfile.gettempdir()
    except FileNotFoundError:
        # A container with a read-only root file system still has this.
        if os.access("/dev/shm", os.W_OK):
            return "/dev/shm"
        raise


def _prefix() -> str:
    """Names the running kernel, since TMPDIR may be shared with machines whose locks do not show here."""
    kernel = os.fsencode(os.uname().nodename)
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id", "rb") as file:
        kernel = file.read()
    return f"{_STEM}{xxhash.xxh32_hexdigest(kernel)}-"


def _remove_abandoned(parent: str, prefix: str) -> None:
    with suppress(OSError):
        for name in os.listdir(parent):
            if name.startswith(_STEM) and re.fullmatch("[0-9a-f]{8}-[0-9a-f]{16}", name.removeprefix(_STEM)):
                path = os.path.join(parent, name)
                with suppress(OSError):
                    if name.startswith(prefix) or os.lstat(path).st_mtime < time.time() - _OTHERS_KEPT_SECONDS:
                        _remove_if_abandoned(path)


def _remove_if_abandoned(path: str) -> None:
    descriptor = _open(path)
    try:
        if os.fstat(descriptor).st_uid == os.geteuid():
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path, ignore_errors=True)
    finally:
        os.close(descriptor)


def _open(path: str) -> int:
    return os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
