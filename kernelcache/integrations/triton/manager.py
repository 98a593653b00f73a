"""Triton's own cache manager, with kernelcache behind it.

Every file lies where Triton alone would put it, since Inductor's static launcher and bundler look there. Where
Triton's digest leaves out a global, that place serves every value in turn, so Triton is given a copy that lies apart.
"""

import inspect
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, TypeVar

import triton
from triton.runtime.cache import FileCacheManager

from kernelcache.cache.claim import Claim
from kernelcache.cache.client import client_of
from kernelcache.cache.request import Request
from kernelcache.entries.entry import KERNEL, TUNING, Entry
from kernelcache.entries.key import Key, digest
from kernelcache.errors import CacheMissError
from kernelcache.events import recording
from kernelcache.integrations import registry
from kernelcache.integrations.common import report_fault, still_running, was_reached_by_version_1
from kernelcache.integrations.triton import (
    autotuner,
    entries,
    failed_configs,
    installation,
    ranks,
    seen_targets,
    stand_in,
)
from kernelcache.integrations.triton.details import Compile, compile_under_way, details_of, target_name
from kernelcache.integrations.triton.entries import ORIGIN
from kernelcache.integrations.triton.globals_read import Globals, globals_of_source
from kernelcache.integrations.triton.switches import switch_in_use
from kernelcache.settings.folder import LIBRARY_FILES
from kernelcache.support import forks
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


def install(library: ModuleType) -> None:
    """Makes TritonCacheManager Triton's manager. Raises NotRecognised if the user has chosen another."""
    if problem := _seam_problem():
        raise registry.NotRecognised(problem)
    is_named = os.environ.get("TRITON_CACHE_MANAGER") == _OUR_NAME
    if not hasattr(library, "knobs"):
        if is_named:
            return
        raise registry.NotRecognised(
            f"Triton {library.__version__} is older than 3.4; set TRITON_CACHE_MANAGER={_OUR_NAME}"
        )
    if not is_named:
        chosen = library.knobs.cache.manager_class
        if chosen is None:
            library.knobs.cache.manager_class = TritonCacheManager
        elif not issubclass(chosen, TritonCacheManager):
            raise registry.NotRecognised(f"TRITON_CACHE_MANAGER names {chosen.__name__}")
    _patch_the_rest()


@cache
def _patch_the_rest() -> None:
    """Adds, once, what a manager cannot do. Kernels are cached without it."""
    installation.install()
    try:
        autotuner.install()
        # Only after that, which keeps the stand-in's timings from being stored.
        stand_in.install()
    except registry.NotRecognised as problem:
        warn_once(ORIGIN, f"Triton's kernels are cached, but tuning or prewarming may not be: {problem}.")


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
        self._call: Compile | None = None
        self._seen_targets: list[Any] = []
        self._is_set_aside = False
        self._globals = Globals()
        # The folder of Triton's digest, which `cache_dir` may leave.
        self._usual_folder: str = self.cache_dir
        self._is_shared = True

    def get_group(self, filename: str) -> dict[str, str] | None:
        """Returns the paths of a kernel's files, or None if Triton must compile it."""
        self._is_group = True
        own: dict[str, str] | None = super().get_group(filename)
        caller = sys._getframe(1)
        self._seen_targets = seen_targets.watch()
        self._call = self._guarded(lambda: compile_under_way(caller), None)
        if switch_in_use():
            return own
        if self._call:
            self._globals = globals_of_source(self._call.src)
        if self._globals.unknown:
            self._set_aside()
            return None
        if self._globals.unhashed:
            self._move_to_folder_of_globals()
            own = super().get_group(filename)
        group = self._guarded(lambda: self._look_up(filename, own, caller), own)
        if group:
            self._guarded(lambda: self._copy_to_usual_folder(filename, group), None)
        return group

    def put_group(self, filename: str, group: dict[str, str]) -> Any:
        """Publishes a kernel's files, and then notes them in Triton's folder."""
        # In this order, no other process finds the kernel in Triton's folder alone.
        self._guarded(lambda: self._publish(filename, group), None)
        self._guarded(lambda: self._copy_to_usual_folder(filename, group), None)
        return super().put_group(filename, group)

    def get_file(self, filename: str) -> str | None:
        """Returns the path of a file, such as a launcher or autotuning results, or None if Triton must make it."""
        path: str | None = super().get_file(filename)
        if self._is_group:
            return path
        own = {filename: path} if path else None
        caller = sys._getframe(1)
        if entries.role_of(filename) == TUNING and self._guarded(lambda: ranks.may_meet_in_caller(caller), True):
            self._is_shared = False
            return path
        return (self._guarded(lambda: self._look_up(filename, own, caller), own) or {}).get(filename)

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        """Writes a file in Triton's folder, and publishes it unless it is one of a kernel's."""
        if self._is_group:
            if self._other_gpu():
                self._set_aside()
        elif entries.role_of(filename) == TUNING and stand_in.is_in_use():
            self._set_aside()
        elif self._is_shared and not filename.startswith("__grp__"):
            content = data if isinstance(data, bytes) else str(data).encode()
            self._guarded(lambda: self._publish_files(filename, {filename: content}), None)
        path: str = super().put(data, filename, binary)
        return path

    def _look_up(self, filename: str, own: dict[str, str] | None, caller: FrameType) -> dict[str, str] | None:
        """Returns the paths of an entry's files in Triton's folder. `own` are those that were there already."""
        request = self._request(filename, caller)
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
        if self._is_group:
            failed_configs.note_compile(request.key, is_finished=False)
        elif request.role == KERNEL and self._client.settings.strict:
            warn_once(
                (ORIGIN, request.name),
                f"Triton's library {request.name} is not cached. It is built although KERNELCACHE_STRICT is set, "
                "since only a machine with a GPU can build it.",
            )
        return None

    def _key(self, filename: str) -> Key:
        return entries.key_of(self.key, filename, self._globals)

    def _request(self, filename: str, caller: FrameType) -> Request:
        key, call = self._key(filename), self._call
        was_managed = "TRITON_CACHE_MANAGER" in os.environ or was_reached_by_version_1()
        is_strict = self._client.settings.strict
        return Request(
            key,
            entries.name_of(filename),
            ORIGIN,
            self._guarded(lambda: details_of(call) | self._globals.details(), dict[str, str]()) if call else {},
            entries.role_of(filename),
            in_progress=still_running(caller),
            in_version_1=was_managed and not self._globals.unhashed,
            # A lone file is a library that links to the driver, so no prewarm without a GPU can have built it.
            is_required=self._is_group and not (is_strict and failed_configs.is_known(self._client, key)),
        )

    def _other_gpu(self) -> str:
        """Names a GPU that `tl.target_info` saw in this compile and that is not its target, or returns ""."""
        for seen in self._seen_targets:
            if self._call is None or seen != self._call.target:
                return "no GPU" if seen is None else target_name(seen.backend, seen.arch)
        return ""

    def _set_aside(self) -> None:
        """Sends this manager's files to a folder that goes with the process, so that no later lookup finds them."""
        if not self._is_set_aside:
            self._is_set_aside = True
            self.cache_dir = tempfile.mkdtemp(dir=_folder_of_process(os.getpid()))

    def _move_to_folder_of_globals(self) -> None:
        """Sends this manager's files to a folder beside the usual one, which only these globals' values lead to."""
        self.cache_dir = f"{self._usual_folder}-{digest(self._globals.unhashed.encode()).partition(':')[2]}"
        try:
            os.makedirs(self.cache_dir, exist_ok=True)
        except OSError:
            self.cache_dir = tempfile.mkdtemp(dir=_folder_of_process(os.getpid()))

    def _copy_to_usual_folder(self, filename: str, group: dict[str, str]) -> None:
        """Puts a kernel that its globals keep apart where Inductor looks too, in place of another value's build."""
        if self.cache_dir == self._usual_folder or self._other_gpu():
            return
        usual = FileCacheManager.__new__(FileCacheManager)
        vars(usual).update(key=self.key, cache_dir=self._usual_folder, lock_path=self.lock_path)
        # Triton itself needs none of this, so a folder that is read-only will do.
        with suppress(OSError):
            usual.put_group(filename, {name: usual.put(Path(path).read_bytes(), name) for name, path in group.items()})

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
        failed_configs.note_compile(self._key(filename), is_finished=True)
        if switch := switch_in_use():
            self._client.bypass(entries.name_of(filename), ORIGIN, f"{switch} is set")
        elif self._globals.unknown:
            self._client.bypass(entries.name_of(filename), ORIGIN, self._globals.unknown)
        elif self._is_set_aside:
            if claim := self._claims.pop(filename, None):
                claim.bypass(f"its tl.target_info saw {self._other_gpu()}, and not the target that it was compiled for")
        elif entries.metadata_in(files, filename).get("ir_override") and filename in self._claims:
            self._claims.pop(filename).bypass("its ir_override file is not in Triton's key")
        else:
            self._publish_files(filename, files)

    def _publish_files(self, filename: str, files: dict[str, bytes]) -> None:
        entry = entries.entry_with(self._key(filename), files, self._call, self._globals)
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


@cache
def _folder_of_process(process: int) -> str:
    folder = tempfile.mkdtemp(prefix="kernelcache-triton-")

    def remove() -> None:
        if os.getpid() == process:
            shutil.rmtree(folder, ignore_errors=True)

    forks.at_any_exit(remove)
    return folder


@cache
def _seam_problem() -> str:
    """Says how this Triton differs from what the manager needs, or returns ""."""
    for name, parameters in _SEAM.items():
        method = getattr(FileCacheManager, name, None)
        if method is None or list(inspect.signature(method).parameters) != parameters:
            return f"the cache manager of Triton {triton.__version__} is not recognised"
    if not seen_targets.is_recognised():
        return f"the tl.target_info of Triton {triton.__version__} is not recognised"
    return ""
