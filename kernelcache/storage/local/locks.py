"""One compile per key and machine. The lock only saves work: nothing is wrong without it."""

import fcntl
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kernelcache.settings.folder import Folder, is_same_file
from kernelcache.support import forks
from kernelcache.support.log import printable, warn

# A holder touches its lock file at this interval, so a long compile can be told from a stopped one.
HEARTBEAT_SECONDS = 0.5
SILENCE_SECONDS = 5.0
# Even a live holder can hang, and few kernels take this long to compile.
MAX_WAIT_SECONDS = 120.0

# What a holder leaves in its lock file, to tell its own ending from a takeover.
_FINISHED = b"finished\n"

_thread_locks: dict[object, tuple[int, threading.Event]] = {}
_descriptors: set[int] = set()
_holding_threads: dict[str, int] = {}


@contextmanager
def one_thread(token: object) -> Iterator[None]:
    """Waits, once, for the thread that is working on `token`. It serves also where there is no folder."""
    mine = threading.get_ident(), threading.Event()
    try:
        thread, done = _thread_locks.setdefault(token, mine)
        if thread != mine[0]:
            done.wait(MAX_WAIT_SECONDS)
        yield
    finally:
        if _thread_locks.get(token) is mine:
            del _thread_locks[token]
        mine[1].set()


@contextmanager
def one_process(folder: Folder, entry_id: str, name: str) -> Iterator[None]:
    """Waits for whoever is compiling this entry.

    It goes on unlocked if the lock cannot be had, and also once a holder has finished: should that one have
    stored nothing, the waiters compile side by side rather than in a queue.
    """
    path = os.path.join(folder.root, "locks", entry_id)
    try:
        descriptor = None if _holding_threads.get(path) == threading.get_ident() else _acquire(folder, path, name)
    except OSError:
        descriptor = None
    if descriptor is None:
        yield
        return
    done, process = threading.Event(), os.getpid()
    heart = threading.Thread(target=_beat, args=(descriptor, done), name="kernelcache-lock", daemon=True)
    try:
        _holding_threads[path] = threading.get_ident()
        with suppress(OSError):
            os.pwrite(descriptor, f"process {process} on {os.uname().nodename}\n".encode(), 0)
        with suppress(RuntimeError):
            heart.start()
        yield
    finally:
        # A child forked inside the block has already let go of the descriptor.
        if process == os.getpid():
            done.set()
            if heart.is_alive():
                heart.join()
            _holding_threads.pop(path, None)
            with suppress(OSError):
                os.pwrite(descriptor, _FINISHED, 0)
            _unlink_if_current(descriptor, path)
            _close(descriptor)


def sweep(folder: Folder) -> None:
    """Deletes the lock files of killed processes."""
    with suppress(OSError), os.scandir(os.path.join(folder.root, "locks")) as files:
        for file in (file for file in files if re.fullmatch("[0-9a-f]{64}", file.name)):
            descriptor = _open(folder, file.path)
            if _try_lock(descriptor):
                _unlink_if_current(descriptor, file.path)
            _close(descriptor)


def _acquire(folder: Folder, path: str, name: str) -> int | None:
    deadline = time.monotonic() + MAX_WAIT_SECONDS
    while True:
        try:
            folder.make("locks")
            descriptor = _open(folder, path)
        except FileNotFoundError:
            # Its holder unlinked it between our attempts to create and to open it.
            if os.path.isdir(os.path.dirname(path)) and time.monotonic() < deadline:
                continue
            raise
        acquired = False
        try:
            trouble = _wait(descriptor, path, deadline)
            is_current, note = is_same_file(descriptor, path), os.pread(descriptor, 200, 0)
            if not is_current:
                if note.startswith(_FINISHED):
                    return None
                continue
            holder = "" if note.startswith(_FINISHED) else printable(note.decode(errors="replace").partition("\n")[0])
            if trouble or holder:
                how = trouble or "ended before it finished"
                warn(f"{holder or 'another process'} was compiling {name} but {how}; compiling it here")
            if not trouble:
                acquired = True
                return descriptor
            if time.monotonic() >= deadline:
                return None
            # The stopped holder keeps its lock on a file with no name; the waiters race for a new one.
            if is_same_file(descriptor, path):
                os.unlink(path)
        finally:
            if not acquired:
                _close(descriptor)


def _wait(descriptor: int, path: str, deadline: float) -> str:
    """Returns "" once the lock is held or its file is gone, or else why the wait was given up."""
    last_beat, heard, pause = 0, time.monotonic(), 0.001
    while not _try_lock(descriptor) and is_same_file(descriptor, path):
        now = time.monotonic()
        if (beat := os.fstat(descriptor).st_mtime_ns) != last_beat:
            # The jitter keeps waiters that began together from all taking over together.
            last_beat, heard = beat, now - os.urandom(1)[0] / 256 * HEARTBEAT_SECONDS
        if now - heard >= SILENCE_SECONDS:
            return f"has shown no sign of life for {SILENCE_SECONDS:g} s"
        if now >= deadline:
            return f"has not finished in {MAX_WAIT_SECONDS:g} s"
        time.sleep(pause)
        pause = min(pause * 1.5, 0.02)
    return ""


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _beat(descriptor: int, done: threading.Event) -> None:
    while not done.wait(HEARTBEAT_SECONDS):
        with suppress(OSError):
            os.utime(descriptor)


def _unlink_if_current(descriptor: int, path: str) -> None:
    if is_same_file(descriptor, path):
        with suppress(OSError):
            os.unlink(path)


def _open(folder: Folder, path: str) -> int:
    with forks.no_fork():
        descriptor = folder.open(path)
        _descriptors.add(descriptor)
    return descriptor


def _close(descriptor: int) -> None:
    with forks.no_fork():
        _descriptors.discard(descriptor)
        os.close(descriptor)


def _start_child() -> None:
    """A child that kept a copy of a descriptor would hold the lock on after its parent was killed."""
    _thread_locks.clear()
    _holding_threads.clear()
    while _descriptors:
        os.close(_descriptors.pop())


os.register_at_fork(after_in_child=_start_child)
