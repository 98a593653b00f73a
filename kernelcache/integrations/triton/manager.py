"""Triton's own cache manager, with kernelcache behind it.

Files are unpacked into Triton's folder, since Inductor's static launcher and bundler look there. What that folder
holds already is never taken on trust, as nothing says how it was built.
"""

import gc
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
from kernelcache.cache.query import Query
from kernelcache.entries.entry import Entry
from kernelcache.errors import CacheMissError, Cause, NotRecognised, Uncacheable
from kernelcache.integrations import registry
from kernelcache.integrations.triton import (
    autotuner,
    comparing,
    entries,
    failed_configs,
    folders,
    installation,
    libraries,
    loaded,
    seen_targets,
    stand_in,
)
from kernelcache.integrations.triton.details import Compile, compile_under_way, details_of, target_name
from kernelcache.integrations.triton.entries import ADAPTER, ORIGIN
from kernelcache.integrations.triton.inputs import BACKENDS, Inputs, inputs_of, is_proven
from kernelcache.integrations.triton.recipes import is_inductors
from kernelcache.integrations.triton.switches import switch_in_use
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
_TUNING_FILE = ".autotune.json"
# The part that sets a kernel's key apart from that of an earlier kernelcache's entry which is not proven.
_PROVEN = {"inputs": "all were read"}


def install(library: ModuleType) -> None:
    """Makes TritonCacheManager Triton's manager. Raises NotRecognised if the user has chosen another."""
    if problem := _seam_problem():
        raise NotRecognised(problem)
    if os.environ.get("TRITON_CACHE_MANAGER") != _OUR_NAME:
        chosen = library.knobs.cache.manager_class
        if chosen is None:
            library.knobs.cache.manager_class = TritonCacheManager
        elif not issubclass(chosen, TritonCacheManager):
            raise NotRecognised(f"TRITON_CACHE_MANAGER names {chosen.__name__}")
    _patch_the_rest()
    loaded.install()


@cache
def _patch_the_rest() -> None:
    """Adds, once, what a manager cannot do. Kernels are cached without it."""
    installation.install()
    try:
        autotuner.install()
        # Only after that, which keeps the stand-in's timings from being stored.
        stand_in.install()
    except NotRecognised as problem:
        warn_once(ORIGIN, f"Triton's kernels are cached, but its tuning results are not: {problem}.")


class TritonCacheManager(FileCacheManager):  # type: ignore[misc]
    """Fills Triton's folder from the cache, and publishes what Triton compiles. Triton makes one for each lookup."""

    def __new__(cls, key: str, override: bool = False, dump: bool = False) -> Any:
        """Gives Triton its own manager wherever this one is not wanted, or would not work."""
        # Those two folders are for people to look into and edit.
        if override or dump or not registry.is_on(ORIGIN):
            return FileCacheManager(key, override=override, dump=dump)
        if problem := _seam_problem():
            ADAPTER.step_aside(NotRecognised(problem))
            return FileCacheManager(key)
        # Under TRITON_CACHE_MANAGER alone, nothing has called `install`.
        _patch_the_rest()
        loaded.install()
        return super().__new__(cls)

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        try:
            super().__init__(key, override=override, dump=dump)
        except OSError as error:
            # A job with no home folder can still run, as the files of a hit only need some place.
            if ADAPTER.cache.folder is None:
                raise
            self.cache_dir = ADAPTER.cache.folder.make(LIBRARY_FILES, key)
            self.lock_path = os.path.join(self.cache_dir, "lock")
            place = os.path.dirname(self.cache_dir)
            warn_once(
                place,
                f"Triton's own folder cannot be used ({error}), so its files go in {place}; set TRITON_CACHE_DIR.",
            )
        # The folder of Triton's digest, which `cache_dir` may leave.
        self._usual_folder: str = self.cache_dir
        self._is_group = False
        self._call: Compile | None = None
        self._inputs = Inputs()
        self._seen_targets: list[Any] = []
        self._query: Query | None = None
        # The miss that Triton is now compiling.
        self._claim: Claim | None = None
        # Why what Triton is now compiling is not shared.
        self._bypass = ""
        # What Triton has written. Another process may write over the files before they are published.
        self._written: dict[str, bytes] = {}

    def get_group(self, filename: str) -> dict[str, str] | None:
        """Returns the paths of a kernel's files, or None if Triton must compile it."""
        self._is_group = True
        caller = sys._getframe(1)
        group = self._guarded(lambda: self._find_kernel(filename, caller))
        # Under a switch the user may look for the files in their usual place.
        if self._bypass and not switch_in_use():
            self.cache_dir = folders.temporary()
        return group

    def put_group(self, filename: str, group: dict[str, str]) -> Any:
        """Publishes a kernel's files, and then notes them in Triton's folder."""
        if self._query:
            failed_configs.note_compile(self._query.key, is_finished=True)
            self._guarded(self._check_the_compile)
        self._guarded(lambda: self._end(filename, {name: self._written[name] for name in group}))
        if self._bypass and not switch_in_use() and self._call and is_inductors(self._call.src):
            self._guarded(lambda: self._move_to_folder_of_content(group))
        return super().put_group(filename, group)

    def get_file(self, filename: str) -> str | None:
        """Returns the path of a file, such as a launcher, or None if Triton must make it."""
        caller = sys._getframe(1)
        if not self._is_group and filename.endswith(_TUNING_FILE):
            self.cache_dir = folders.temporary()
            if result := autotuner.finish_call_in(caller):
                super().put(result, filename)
        path: str | None = super().get_file(filename)
        if self._is_group or not libraries.is_asked_by_builder(caller):
            return path
        return self._guarded(lambda: self._find_library(filename, path, caller))

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        """Writes a file in Triton's folder, and publishes it if it is a library."""
        content = self._written[filename] = data if isinstance(data, bytes) else str(data).encode()
        if filename.endswith(_TUNING_FILE):
            # Triton alone would take it up, though the timings may be the stand-in's.
            self.cache_dir = folders.temporary()
        elif not self._is_group:
            self._guarded(lambda: self._end(filename, {filename: content}))
        elif self._query and not self._bypass and (other := self._other_gpu()):
            self._bypass = f"its tl.target_info saw {other}, and not the target that it was compiled for"
            self.cache_dir = folders.temporary()
        path: str = super().put(content, filename, binary)
        return path

    def _find_kernel(self, filename: str, caller: FrameType) -> dict[str, str] | None:
        if ADAPTER.is_closed:
            raise Uncacheable("the adapter failed", Cause.ADAPTER_FAILED)
        self._seen_targets = seen_targets.watch()
        self._call = call = compile_under_way(caller)
        if call is None or call.target.backend not in BACKENDS:
            # Nothing is known of how it is made, so it keeps Triton's folder.
            ADAPTER.bypass(entries.name_of(filename), "its compiler or its back end is not known")
            return self._own_group(filename)
        self._inputs = inputs_of(call)
        usual = self._own_group(filename) if is_inductors(call.src) else None
        if parts := self._inputs.parts():
            self.cache_dir = folders.beside(self._usual_folder, repr(sorted(parts.items())).encode())
        own = self._own_group(filename)
        claim = self._first_look(filename, call)
        if not claim.is_cached:
            if brought := next((each for each in (own, usual) if each and loaded.is_loaded(each)), None):
                return brought
            if own and self._keeps_nothing():
                return own
            self._acquire(claim, caller)
        if claim.entry is not None:
            return self._unpack(filename, claim.entry, own or {})
        self._claim = claim
        if self._query:
            failed_configs.note_compile(self._query.key, is_finished=False)
        return None

    def _keeps_nothing(self) -> bool:
        """Whether the cache is disabled, so that without Triton's folder every process would compile."""
        return ADAPTER.keeps_nothing

    def _own_group(self, filename: str) -> dict[str, str] | None:
        group: dict[str, str] | None = super().get_group(filename)
        return group

    def _first_look(self, filename: str, call: Compile) -> Claim:
        """Looks a kernel up. If an entry that is not proven has taken its key, it gets another."""
        unproven = []

        def check(entry: Entry) -> bool:
            if not (is_right := is_proven(entry, call, self._inputs)):
                unproven.append(entry.id)
            return is_right

        self._query = self._query_for(filename, self._inputs.parts())._replace(accept=check, sibling=None)
        claim = ADAPTER.find(self._query)
        if claim.is_cached or self._inputs.parts():
            return claim
        other = entries.key_of(self.key, filename, _PROVEN)
        if unproven or (self._inputs.read.relies_on_names and other in ADAPTER.cache):
            self._query = self._query_for(filename, _PROVEN)
            return ADAPTER.find(self._query)
        return claim

    def _find_library(self, filename: str, own: str | None, caller: FrameType) -> str | None:
        name = entries.name_of(filename)
        try:
            libraries.check_all_is_known(caller)
        except Uncacheable:
            # Triton's folder would go on serving it after a header has changed.
            self.cache_dir = folders.temporary()
            raise
        self._query = self._query_for(filename, {})
        claim = ADAPTER.find(self._query)
        if claim.entry is None and own and (self._keeps_nothing() or not libraries.can_be_built()):
            ADAPTER.bypass(name, "only Triton's own folder has it, and it cannot be built and kept here")
            return own
        if entry := self._acquire(claim, caller).entry:
            return self._unpack(filename, entry, {filename: own} if own else {})[filename]
        self._claim = claim
        if ADAPTER.cache.settings.strict and not claim.is_cached:
            warn_once(
                (ORIGIN, name),
                f"Triton's library {name} is not cached. It is built although KERNELCACHE_STRICT is set, "
                "since only a machine with a GPU can build it.",
            )
        return None

    def _query_for(self, filename: str, parts: dict[str, str]) -> Query:
        key, call = entries.key_of(self.key, filename, parts), self._call
        return Query(
            key,
            entries.name_of(filename),
            ORIGIN,
            details_of(call) | self._inputs.read.details() if call else {},
            comparable=comparing.parts_of_kernel if call else comparing.parts_of_library,
        )

    def _acquire(self, claim: Claim, caller: FrameType) -> Claim:
        is_strict = ADAPTER.cache.settings.strict
        # A lone file is a library that links to the driver, so no prewarm without a GPU can have built it.
        is_required = self._is_group and not (is_strict and failed_configs.is_known(claim.query.key))
        self._is_running = _still_running(caller)
        return claim.acquire(required=is_required, in_progress=self._is_running)

    def _other_gpu(self) -> str:
        """Names a GPU that `tl.target_info` saw in this compile and that is not its target, or returns ""."""
        for seen in self._seen_targets:
            if self._call is None or seen != self._call.target:
                return "no GPU" if seen is None else target_name(seen.backend, seen.arch)
        return ""

    def _check_the_compile(self) -> None:
        """Raises Uncacheable if an input is no longer as the key says, as when another thread has set a knob."""
        if self._call and not self._bypass and inputs_of(self._call) != self._inputs:
            raise Uncacheable("a global or one of Triton's settings changed while it was compiled")

    def _move_to_folder_of_content(self, group: dict[str, str]) -> None:
        """Puts a kernel that has no key where Inductor can find it, and where no other build will go."""
        self.cache_dir = folders.beside(self._usual_folder, b"".join(self._written[name] for name in group))
        group.update({name: FileCacheManager.put(self, self._written[name], name) for name in group})

    def _unpack(self, filename: str, entry: Entry, own: dict[str, str]) -> dict[str, str]:
        """Writes those of an entry's files that Triton's folder lacks. Triton has no checksums, so each is compared."""
        paths = {}
        for name, content in entries.files_in(entry).items():
            is_there = name in own and Path(own[name]).read_bytes() == content
            paths[name] = own[name] if is_there else FileCacheManager.put(self, content, name)
        if self._is_group and paths != own:
            FileCacheManager.put_group(self, filename, paths)
        return paths

    def _end(self, filename: str, files: dict[str, bytes]) -> None:
        """Publishes what Triton has built, or counts it as bypassed."""
        if self._bypass and self._claim:
            self._claim.bypass(self._bypass)
        elif self._bypass:
            ADAPTER.bypass(entries.name_of(filename), self._bypass)
        elif self._query:
            entry = entries.entry_with(self._query.key, files, self._call, self._inputs.read)
            if self._claim:
                self._claim.publish(entry)
            else:
                # Triton builds a library again if the cached one does not load.
                ADAPTER.cache.insert(entry, replace=True)

    def _guarded(self, action: Callable[[], T]) -> T | None:
        """Runs a step. If it fails, Triton compiles, and nothing is shared."""
        try:
            return action()
        except CacheMissError:
            raise
        except Uncacheable as reason:
            self._bypass = str(reason)
        except Exception as error:
            ADAPTER.fail(error)
            self._bypass = "the adapter failed"
        return None


def _still_running(frame: FrameType) -> Callable[[], bool]:
    """Returns a test of whether a frame is still running. Triton says nothing when a compile fails."""
    watched = [frame]

    def is_running() -> bool:
        # CPython hands a frame to its collector when it ends.
        if watched and gc.is_tracked(watched[0]):
            watched.clear()
        return bool(watched)

    return is_running


@cache
def _seam_problem() -> str:
    """Says how this Triton differs from what the manager needs, or prepares it and returns ""."""
    if not hasattr(triton, "knobs"):
        return f"Triton {triton.__version__} is older than 3.4"
    for name, parameters in _SEAM.items():
        method = getattr(FileCacheManager, name, None)
        if method is None or list(inspect.signature(method).parameters) != parameters:
            return f"the cache manager of Triton {triton.__version__} is not recognised"
    if not seen_targets.is_recognised():
        return f"the tl.target_info of Triton {triton.__version__} is not recognised"
    try:
        folders.install()
    except NotRecognised as problem:
        return str(problem)
    return ""
