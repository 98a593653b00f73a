"""Triton's own cache manager, with kernelcache behind it.

Files are unpacked into Triton's folder, since Inductor's static launcher and bundler look there. What that folder
holds already is never taken on trust, as nothing says how it was built.
"""

import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import triton
from triton.runtime.cache import FileCacheManager

from kernelcache.cache.claim import Claim
from kernelcache.cache.query import Query
from kernelcache.entries.entry import Entry
from kernelcache.errors import Cause, NotRecognised, Uncacheable
from kernelcache.integrations import registry, torch_precompile, worker_notes
from kernelcache.integrations.triton import (
    autotuner,
    calls,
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
from kernelcache.integrations.triton.details import details_of, target_name
from kernelcache.integrations.triton.inputs import BACKENDS, Inputs, inputs_of, is_proven
from kernelcache.integrations.triton.origin import ADAPTER, LIBRARY, ORIGIN, TRIAL_VARIABLE
from kernelcache.integrations.triton.recipes import is_inductors
from kernelcache.settings.folder import LIBRARY_FILES
from kernelcache.support.log import warn_once

_OUR_NAME = "kernelcache.integrations.triton:TritonCacheManager"
_OVERRIDDEN = ("__init__", "get_file", "get_group", "put", "put_group")
_TUNING_FILE = ".autotune.json"
# The part that sets a kernel's key apart from that of an earlier kernelcache's entry which is not proven.
_PROVEN = {"inputs": "all were read"}
_FAILED = "the adapter failed"


def install(library: ModuleType) -> None:
    """Makes TritonCacheManager Triton's manager. Raises NotRecognised if it cannot, or the user has chosen another."""
    _check_triton()
    # To read the knob is to import the class that the variable names, and this module may be half loaded.
    is_named = os.environ.get("TRITON_CACHE_MANAGER") == _OUR_NAME
    chosen = TritonCacheManager if is_named else library.knobs.cache.manager_class
    if chosen and not issubclass(chosen, TritonCacheManager):
        raise NotRecognised(f"TRITON_CACHE_MANAGER names {chosen.__name__}")
    _patch_triton()
    loaded.install()
    if chosen is None:
        library.knobs.cache.manager_class = TritonCacheManager
    torch_precompile.give_way(ADAPTER, lambda: setattr(library.knobs.cache, "manager_class", FileCacheManager))


@cache
def _check_triton() -> None:
    """Raises NotRecognised if this Triton differs from what the manager needs."""
    if not hasattr(triton, "knobs"):
        raise NotRecognised(f"{LIBRARY} is older than 3.4")
    for name in _OVERRIDDEN:
        ours, theirs = getattr(TritonCacheManager, name), getattr(FileCacheManager, name, None)
        if theirs is None or list(inspect.signature(theirs).parameters) != list(inspect.signature(ours).parameters):
            raise NotRecognised(f"the cache manager of {LIBRARY} is not recognised")
    if not seen_targets.is_recognised():
        raise NotRecognised(f"the tl.target_info of {LIBRARY} is not recognised")


@cache
def _patch_triton() -> None:
    """Adds, once, what a manager cannot do. Raises NotRecognised if kernels cannot be cached without a part of it."""
    folders.install()
    calls.install()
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
        # Under TRITON_CACHE_MANAGER alone, nothing has called `install`.
        try:
            _check_triton()
            _patch_triton()
        except NotRecognised as problem:
            ADAPTER.step_aside(problem)
            return FileCacheManager(key)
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
        self._call: calls.Compile | None = None
        self._inputs = Inputs()
        self._seen_targets: list[Any] = []
        self._query: Query | None = None
        # The miss that Triton is now compiling.
        self._claim: Claim | None = None
        # Why what Triton is now compiling is not shared.
        self._bypass: Uncacheable | None = None
        # What Triton has written. Another process may write over the files before they are published.
        self._written: dict[str, bytes] = {}

    def get_group(self, filename: str) -> dict[str, str] | None:
        """Returns the paths of a kernel's files, or None if Triton must compile it."""
        self._is_group = True
        with self._guard():
            return self._find_kernel(filename)
        if not self._is_turned_off():
            self.cache_dir = folders.temporary()
        return None

    def put_group(self, filename: str, group: dict[str, str]) -> Any:
        """Publishes a kernel's files, and then notes them in Triton's folder."""
        with self._guard():
            self._check_the_compile()
        with self._guard():
            self._end(filename, {name: self._written[name] for name in group})
        with self._guard():
            if self._bypass and not self._is_turned_off() and self._call and is_inductors(self._call.src):
                self._move_to_folder_of_content(group)
        return super().put_group(filename, group)

    def get_file(self, filename: str) -> str | None:
        """Returns the path of a file, such as a launcher, or None if Triton must make it."""
        if not self._is_group and filename.endswith(_TUNING_FILE):
            self.cache_dir = folders.temporary()
            if result := autotuner.finish_unwrapped_call():
                super().put(result, filename)
        path: str | None = super().get_file(filename)
        with self._guard():
            arguments = None if self._is_group else calls.library_of(filename)
            return self._find_library(filename, path, arguments) if arguments else path
        # Triton's folder would go on serving the library after a header has changed.
        self.cache_dir = folders.temporary()
        return None

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        """Writes a file in Triton's folder, and publishes it if it is a library."""
        content = self._written[filename] = data if isinstance(data, bytes) else str(data).encode()
        if filename.endswith(_TUNING_FILE):
            # Triton alone would take it up, though the timings may be the stand-in's.
            self.cache_dir = folders.temporary()
        elif not self._is_group:
            with self._guard():
                self._end(filename, {filename: content})
        elif self._query and not self._bypass and (other := self._other_gpu()):
            self._bypass = Uncacheable(f"its tl.target_info saw {other}, and not the target that it was compiled for")
            self.cache_dir = folders.temporary()
        path: str = super().put(content, filename, binary)
        return path

    def _find_kernel(self, filename: str) -> dict[str, str] | None:
        self._call = call = calls.compile_of(filename)
        if ADAPTER.is_closed:
            raise Uncacheable(_FAILED, Cause.ADAPTER_FAILED)
        self._seen_targets = seen_targets.watch()
        if call is None or call.target.backend not in BACKENDS:
            # Nothing is known of how it is made, so it keeps Triton's folder.
            reason = Uncacheable("its compiler or its back end is not known", Cause.UNSUPPORTED)
            ADAPTER.bypass(entries.name_of(filename), reason)
            return self._own_group(filename)
        if call.src.name == os.environ.get(TRIAL_VARIABLE):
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
            if own and ADAPTER.keeps_nothing:
                return own
            self._acquire(claim)
        if claim.entry is not None:
            self._note_for_graphs(claim.entry)
            return self._unpack(filename, claim.entry, own or {})
        self._claim = claim
        failed_configs.note_compile(claim.query.key, is_finished=False)
        return None

    def _own_group(self, filename: str) -> dict[str, str] | None:
        group: dict[str, str] | None = super().get_group(filename)
        return group

    def _first_look(self, filename: str, call: calls.Compile) -> Claim:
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

    def _find_library(self, filename: str, own: str | None, arguments: Mapping[str, Any]) -> str | None:
        name = entries.name_of(filename)
        key = entries.key_of(libraries.digest_of(arguments, self.key), filename)
        self._query = Query(key, name, comparable=comparing.parts_of_library)
        claim = ADAPTER.find(self._query)
        if claim.entry is None and own and (ADAPTER.keeps_nothing or not libraries.can_be_built()):
            reason = "only Triton's own folder has it, and it cannot be built and kept here"
            ADAPTER.bypass(name, Uncacheable(reason, Cause.LIBRARY_HAD_IT))
            return own
        if entry := self._acquire(claim).entry:
            return self._unpack(filename, entry, {filename: own} if own else {})[filename]
        self._claim = claim
        if ADAPTER.cache.settings.strict and not claim.is_cached:
            warn_once(
                (ORIGIN, name),
                f"Triton's library {name} is not cached. It is built although KERNELCACHE_STRICT is set, "
                "since a prewarm builds it only with a CUDA build of torch.",
            )
        return None

    def _query_for(self, filename: str, parts: dict[str, str]) -> Query:
        call, read = self._call, self._inputs.read
        assert call is not None
        return Query(
            entries.key_of(self.key, filename, parts),
            entries.name_of(filename),
            details=details_of(call, read.called) | read.details(),
            comparable=comparing.parts_of_kernel,
        )

    def _acquire(self, claim: Claim) -> Claim:
        is_strict = ADAPTER.cache.settings.strict
        # A lone file is a library that links to the driver, so not every prewarm can have built it.
        is_required = self._is_group and not (is_strict and failed_configs.is_known(claim.query.key))
        # Triton says nothing when a build fails, so outside a scope nothing would release the lock.
        return claim.acquire(lock=calls.is_in_scope(), required=is_required)

    def _other_gpu(self) -> str:
        """Names a GPU that `tl.target_info` saw in this compile and that is not its target, or returns ""."""
        for seen in self._seen_targets:
            if self._call is None or seen != self._call.target:
                return "no GPU" if seen is None else target_name(seen.backend, seen.arch)
        return ""

    def _check_the_compile(self) -> None:
        """Notes that a compile has ended. Raises Uncacheable if an input has changed, as when a thread sets a knob."""
        if not (self._query and self._call):
            return
        failed_configs.note_compile(self._query.key, is_finished=True)
        if not self._bypass and inputs_of(self._call) != self._inputs:
            raise Uncacheable("a global or one of Triton's settings changed while it was compiled", Cause.CHANGED_INPUT)

    def _is_turned_off(self) -> bool:
        """Whether the user has asked for a real compile, and so may look for its files in their usual place."""
        return self._bypass is not None and self._bypass.cause == Cause.TURNED_OFF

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
                self._note_for_graphs(self._claim.publish(entry))
            else:
                # Triton builds a library again if the cached one does not load.
                ADAPTER.cache.insert(entry, replace=True)

    def _note_for_graphs(self, entry: Entry) -> None:
        """Says which build a kernel's folder holds. Inductor copies that folder into its graph."""
        if self._is_group:
            worker_notes.note_build(os.path.basename(self.cache_dir), entry)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """Goes round a step. If that fails, the block ends, Triton builds the files, and they are not shared."""
        with ADAPTER.guard():
            try:
                yield
            except Uncacheable as reason:
                self._bypass = reason.with_traceback(None)
            return
        self._bypass = Uncacheable(_FAILED, Cause.ADAPTER_FAILED)
