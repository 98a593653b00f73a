"""Triton's own cache manager, with kernelcache behind it.

Every file lies where Triton alone would put it, since Inductor's static launcher and bundler look there.
"""

import inspect
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, TypeVar

import triton
from triton.runtime.cache import FileCacheManager

from kernelcache.cache.claim import Claim
from kernelcache.cache.client import client_of
from kernelcache.cache.request import Request
from kernelcache.entries.entry import KERNEL, Entry
from kernelcache.errors import CacheMissError
from kernelcache.events import recording
from kernelcache.integrations import registry
from kernelcache.integrations.common import report_fault, still_running, was_reached_by_version_1
from kernelcache.integrations.triton import entries
from kernelcache.integrations.triton.entries import ORIGIN
from kernelcache.settings.folder import LIBRARY_FILES
from kernelcache.support.log import warn_once

T = TypeVar("T")

_OUR_NAME = "kernelcache.integrations.triton:TritonCacheManager"
# The methods that are overridden, with their parameters.
_SEAM = {
    "__init__": ["self", "key", "override", "dump"],
    "get_file": ["self", "filename"],
    "get_group": ["self", "filename"],
    "put": ["self", "data", "filename", "binary"],
    "put_group": ["self", "filename", "group"],
}
# Triton's switches under which the user wants a real compile, or gets a binary that its key does not describe.
_SWITCHES = {
    "always_compile": "TRITON_ALWAYS_COMPILE",
    "override": "TRITON_KERNEL_OVERRIDE",
    "dump_ir": "TRITON_KERNEL_DUMP",
    "use_ir_loc": "USE_IR_LOC",
}


def install(library: ModuleType) -> None:
    """Makes TritonCacheManager Triton's manager. Raises NotRecognised if the user has chosen another."""
    if problem := _seam_problem():
        raise registry.NotRecognised(problem)
    if os.environ.get("TRITON_CACHE_MANAGER") == _OUR_NAME:
        return
    if not hasattr(library, "knobs"):
        raise registry.NotRecognised(
            f"Triton {library.__version__} is older than 3.4; set TRITON_CACHE_MANAGER={_OUR_NAME}"
        )
    chosen = library.knobs.cache.manager_class
    if chosen is None:
        library.knobs.cache.manager_class = TritonCacheManager
    elif not issubclass(chosen, TritonCacheManager):
        raise registry.NotRecognised(f"TRITON_CACHE_MANAGER names {chosen.__name__}")


class TritonCacheManager(FileCacheManager):  # type: ignore[misc]
    """Fills Triton's folder from the cache, and publishes what Triton compiles. Triton makes one for each lookup."""

    def __new__(cls, key: str, override: bool = False, dump: bool = False) -> Any:
        """Gives Triton its own manager wherever this one is not wanted, or would not work."""
        # Those two folders are for people to look into and edit.
        if override or dump or not registry.is_on(ORIGIN):
            return FileCacheManager(key, override=override, dump=dump)
        if problem := _seam_problem():
            warn_once(ORIGIN, f"{ORIGIN} keeps its own cache: {problem}. {registry.way_out(ORIGIN)}")
            return FileCacheManager(key)
        return super().__new__(cls)

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self._client = client_of(None)
        try:
            super().__init__(key, override=override, dump=dump)
        except OSError as error:
            # Triton alone would fail here, but a job with no home folder ran under kernelcache 0.2.
            if self._client.folder is None:
                raise
            self.cache_dir = self._client.folder.make(LIBRARY_FILES, key)
            self.lock_path = os.path.join(self.cache_dir, "lock")
            place = os.path.dirname(self.cache_dir)
            warn_once(
                place,
                f"Triton's own folder cannot be used ({error}), so its files go in {place}; set TRITON_CACHE_DIR.",
            )
        # The misses that Triton is now compiling, by file name.
        self._claims: dict[str, Claim] = {}
        self._is_group = False

    def get_group(self, filename: str) -> dict[str, str] | None:
        """Returns the paths of a kernel's files, or None if Triton must compile it."""
        self._is_group = True
        own: dict[str, str] | None = super().get_group(filename)
        if _switch_in_use():
            return own
        caller = sys._getframe(1)
        return self._guarded(lambda: self._look_up(filename, own, caller), own)

    def put_group(self, filename: str, group: dict[str, str]) -> Any:
        """Publishes a kernel's files, and then notes them in Triton's folder."""
        # In this order, no other process finds the kernel in Triton's folder alone.
        self._guarded(lambda: self._publish(filename, group), None)
        return super().put_group(filename, group)

    def get_file(self, filename: str) -> str | None:
        """Returns the path of a file, such as a launcher or autotuning results, or None if Triton must make it."""
        path: str | None = super().get_file(filename)
        if self._is_group:
            return path
        own = {filename: path} if path else None
        caller = sys._getframe(1)
        return (self._guarded(lambda: self._look_up(filename, own, caller), own) or {}).get(filename)

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        """Writes a file in Triton's folder, and publishes it unless it is one of a kernel's."""
        if not self._is_group and not filename.startswith("__grp__"):
            content = data if isinstance(data, bytes) else str(data).encode()
            self._guarded(lambda: self._publish_files(filename, {filename: content}), None)
        path: str = super().put(data, filename, binary)
        return path

    def _look_up(self, filename: str, own: dict[str, str] | None, caller: FrameType) -> dict[str, str] | None:
        """Returns the paths of an entry's files in Triton's folder. `own` are those that were there already."""
        request = Request(
            entries.key_of(self.key, filename),
            entries.name_of(filename),
            ORIGIN,
            role=entries.role_of(filename),
            in_progress=still_running(caller),
            in_version_1="TRITON_CACHE_MANAGER" in os.environ or was_reached_by_version_1(),
        )
        # A recording must hold every kernel, so there Triton's own copy does not do.
        claim = self._client.begin(request) if own and not recording.is_under_way() else self._client.claim(request)
        if claim.entry is not None:
            # This node's own timings are better than another's.
            return own if own and request.role != KERNEL else self._unpack(filename, claim.entry, own or {})
        if own and not recording.is_under_way():
            if request.role == KERNEL:
                # Nothing says how it was built, so it is used as Triton would, and not shared.
                self._client.bypass(request.name, ORIGIN, f"Triton's own folder had it already: {self.cache_dir}")
            return own
        self._claims[filename] = claim
        return None

    def _unpack(self, filename: str, entry: Entry, own: dict[str, str]) -> dict[str, str]:
        """Writes those of an entry's files that Triton's folder lacks. Triton has no checksums, so each is compared."""
        paths = {}
        for name, content in entries.files_in(entry).items():
            is_there = name in own and Path(own[name]).read_bytes() == content
            paths[name] = own[name] if is_there else FileCacheManager.put(self, content, name)
        if self._is_group and paths != own:
            FileCacheManager.put_group(self, filename, paths)
        return paths

    def _publish(self, filename: str, group: dict[str, str]) -> None:
        files = {name: Path(path).read_bytes() for name, path in group.items()}
        if switch := _switch_in_use():
            self._client.bypass(entries.name_of(filename), ORIGIN, f"{switch} is set")
        elif entries.metadata_in(files, filename).get("ir_override") and filename in self._claims:
            self._claims.pop(filename).bypass("its ir_override file is not in Triton's key")
        else:
            self._publish_files(filename, files)

    def _publish_files(self, filename: str, files: dict[str, bytes]) -> None:
        entry = entries.entry_with(entries.key_of(self.key, filename), files)
        if claim := self._claims.pop(filename, None):
            claim.publish(entry)
        else:
            # Triton builds a library again if the cached one does not load.
            self._client.keep(entry, replace=True)

    def _guarded(self, action: Callable[[], T], otherwise: T) -> T:
        try:
            return action()
        except CacheMissError:
            raise
        except Exception as error:
            report_fault(self._client, ORIGIN, error)
            while self._claims:
                self._claims.popitem()[1].release()
            return otherwise


def _switch_in_use() -> str:
    if not hasattr(triton, "knobs"):
        return next((name for name in _SWITCHES.values() if os.environ.get(name, "") not in ("", "0")), "")
    return next((name for knob, name in _SWITCHES.items() if getattr(triton.knobs.compilation, knob, None)), "")


@cache
def _seam_problem() -> str:
    """Says how this Triton differs from what the manager needs, or returns ""."""
    for name, parameters in _SEAM.items():
        method = getattr(FileCacheManager, name, None)
        if method is None or list(inspect.signature(method).parameters) != parameters:
            return f"the cache manager of Triton {triton.__version__} is not recognised"
    return ""
