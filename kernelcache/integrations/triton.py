"""A cache manager for Triton: TRITON_CACHE_MANAGER=kernelcache.integrations.triton:TritonCacheManager.

Triton wants real files. They are unpacked into a temporary folder that lasts as long as the process, so that
nothing stored depends on where the cache is.
"""

import fcntl
import glob
import json
import os
import tempfile
import time
from contextlib import suppress
from functools import cache
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

import triton
from triton.runtime.cache import CacheManager, FileCacheManager

from kernelcache.cache.cache import tiers_of
from kernelcache.cache.tiers import Request
from kernelcache.entries.entry import Entry
from kernelcache.entries.key import Key
from kernelcache.settings.folder import remove_tree

_BINARY_SUFFIXES = (".cubin", ".hsaco")
# The label under which an entry keeps the file name of its binary.
_BINARY_FILE = "binary file"
_PREFIX = "kernelcache-triton-"
# Far longer than it takes a process to lock the folder that it has just made.
_SETTLING_SECONDS = 60


class TritonCacheManager(CacheManager):  # type: ignore[misc]
    """A kernel's files are one entry, and so is a lone file, such as a launcher or an autotuning result."""

    def __new__(cls, key: str, override: bool = False, dump: bool = False) -> Any:
        # Those two folders are for people to look into and edit.
        return FileCacheManager(key, override=override, dump=dump) if override or dump else super().__new__(cls)

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self.key = key
        self._tiers = tiers_of(None)
        self._written: dict[str, str] = {}
        self._in_group = False
        self._started = time.perf_counter()

    def get_group(self, filename: str) -> dict[str, str] | None:
        self._in_group = True
        # Triton would not use what was found, so it must not count as a hit.
        return None if os.environ.get("TRITON_ALWAYS_COMPILE") == "1" else self._look_up(filename)

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        self._store(filename, {name: Path(path).read_bytes() for name, path in group.items()})

    def get_file(self, filename: str) -> str | None:
        if filename not in self._written and not self._in_group:
            self._look_up(filename)
        return self._written.get(filename)

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        content = data if isinstance(data, bytes) else str(data).encode()
        if not self._in_group:
            self._store(filename, {filename: content})
        return self._write(filename, content)

    def _key(self, filename: str) -> Key:
        return Key({"triton key": self.key, "file": filename}, toolchain=f"triton {triton.__version__}")

    def _look_up(self, filename: str) -> dict[str, str] | None:
        entry = self._tiers.look_up(Request(self._key(filename), filename.partition(".")[0]))
        self._started = time.perf_counter()
        if entry is None:
            return None
        files = {**entry.files, os.path.basename(entry.labels[_BINARY_FILE]): entry.binary}
        return {name: self._write(name, content) for name, content in files.items()}

    def _store(self, filename: str, files: dict[str, bytes]) -> None:
        main = next((name for name in files if name.endswith(_BINARY_SUFFIXES)), next(iter(files)))
        self._tiers.adopt(
            Entry(
                self._key(filename),
                files[main],
                name=filename.partition(".")[0],
                built_for=_target(files.get(filename, b"")) if self._in_group else "",
                files={name: content for name, content in files.items() if name != main},
                labels={_BINARY_FILE: main},
                compile_seconds=time.perf_counter() - self._started,
            )
        )

    def _write(self, filename: str, content: bytes) -> str:
        """Each manager has a folder of its own, so no thread sees another's half-written file."""
        folder = os.path.dirname(next(iter(self._written.values()), "")) or _new_folder()
        path = self._written[filename] = os.path.join(folder, filename)
        # A library that has been loaded must not be overwritten in place.
        Path(path).unlink(missing_ok=True)
        Path(path).write_bytes(content)
        return path


def _new_folder() -> str:
    if not os.path.isdir(_scratch(os.getpid())):
        _scratch.cache_clear()
    return tempfile.mkdtemp(dir=_scratch(os.getpid()))


@cache
def _scratch(process: int) -> str:
    """Makes this process's folder, after removing those of processes that were killed."""
    for other in glob.glob(os.path.join(glob.escape(tempfile.gettempdir()), f"{_PREFIX}*")):
        with suppress(OSError):
            status = os.lstat(other)
            if status.st_uid == os.geteuid() and status.st_mtime < time.time() - _SETTLING_SECONDS:
                os.close(_lock(other))
                remove_tree(other)
    folder = tempfile.mkdtemp(prefix=f"{_PREFIX}{process}-")
    # Held until this process and its forked children have ended, however they end.
    with suppress(OSError):
        _lock(folder)
    # Unlike atexit, this also runs in a multiprocessing worker, and never in a forked child.
    Finalize(None, remove_tree, (folder,), exitpriority=0)
    return folder


def _lock(folder: str) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _target(metadata: bytes) -> str:
    try:
        target = json.loads(metadata)["target"]
        return f"sm_{target['arch']}" if target["backend"] == "cuda" else str(target["arch"])
    except (ValueError, LookupError, TypeError):
        return ""
