"""Caches the libraries that Inductor builds from C++, and puts its precompiled header off until one must be built."""

import contextvars
import ctypes
import functools
import os
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kernelcache.cache.claim import Claim
from kernelcache.cache.query import Query
from kernelcache.entries.entry import Entry
from kernelcache.errors import Uncacheable
from kernelcache.integrations.inductor import cpp_comparing, cpp_key, describing, torch_state
from kernelcache.integrations.inductor.torch_state import ADAPTER
from kernelcache.support.imports import import_now
from kernelcache.support.locks import Lock

Original = Callable[..., Any]

# Each CppBuilder's name and context. Torch builds on a thread pool, where its settings' variables do not follow it.
_contexts: "weakref.WeakKeyDictionary[Any, tuple[str, contextvars.Context]]" = weakref.WeakKeyDictionary()
# The libraries that this process has dealt with. Torch asks twice for each.
_finished: set[str] = set()
# Without it, each thread of the pool would preprocess the header to learn its name.
_header_lock = Lock()


class _PutOffHeader(str):
    """Stands for a precompiled header's path in a command. Building one takes seconds, which a hit does not need."""

    build: Callable[[], str]


def note_context(original: Original, self: Any, *rest: Any, **more: Any) -> None:
    """Remembers for which kernel, and under which settings, a CppBuilder was made."""
    original(self, *rest, **more)
    with ADAPTER.guard():
        _contexts[self] = describing.cpp_kernel_name(), contextvars.copy_context()


def put_off_header(original: Original, header: str, *rest: Any, **more: Any) -> str:
    """Returns a stand-in for a precompiled header, if its user will go through `build_library`."""
    if sys._getframe(2).f_code.co_name != "load_async":
        return str(original(header, *rest, **more))
    stand_in = _PutOffHeader(header)
    stand_in.build = functools.partial(original, header, *rest, **more)
    return stand_in


def build_library(original: Original, lock_path: str, cpp_builders: Any) -> None:
    """Puts the last builder's library in place, from the cache or by running them all."""
    builders = list(cpp_builders)
    target = builders[-1].get_target_file_path()
    if not target.endswith(".so") or builders[-1] not in _contexts:
        original(lock_path, cpp_builders)
    elif not (target in _finished and os.path.exists(target)):
        name, context = _contexts[builders[-1]]
        codecache = sys.modules["torch._inductor.codecache"]
        # Torch's own lock, since a process without the adapter may share the folder.
        with import_now("torch.utils._filelock").FileLock(lock_path, timeout=codecache.LOCK_TIMEOUT):
            context.copy().run(_obtain, name, builders, target)
        _finished.add(target)


def _obtain(name: str, builders: list[Any], target: str) -> None:
    claim = None
    with ADAPTER.guard():
        paths = cpp_comparing.Paths(builders)
        claim = _look_up(name, builders, target, paths)
    if claim is None:
        if not os.path.exists(target):
            _build([builder for builder in builders if not os.path.exists(builder.get_target_file_path())])
    elif claim.entry is None:
        with claim:
            # Even those whose output is there: nothing says how that was built.
            _build(builders)
            with ADAPTER.guard():
                claim.publish(Path(target), files=paths.files())


def _look_up(name: str, builders: list[Any], target: str, paths: cpp_comparing.Paths) -> Claim | None:
    """Returns a hit whose library is in place, or a miss to build. None leaves it to torch."""
    try:
        if ADAPTER.is_closed:
            raise Uncacheable("the adapter failed")
        if torch_state.is_caching_disabled():
            raise Uncacheable("torch's caches are turned off")
        key = cpp_key.key_of(builders, ADAPTER.cache.folder)
    except Uncacheable as reason:
        ADAPTER.bypass(name, str(reason))
        return None
    query = Query(key, name, load=lambda entry: _unpack(entry, target))
    if not ADAPTER.is_verifying:
        return ADAPTER.find(query).acquire()
    claim = ADAPTER.find(query._replace(accept=paths.note, sibling=None, comparable=paths.comparable)).acquire()
    paths.build_as_stored()
    return claim


def _unpack(entry: Entry, target: str) -> None:
    """Puts a library in torch's folder. If it does not load, removes it and raises."""
    if not os.path.exists(target) or Path(target).read_bytes() != entry.binary:
        entry.write_to(target)
    try:
        # Torch would fail the job, as where this node's C++ library is older than the first node's.
        ctypes.CDLL(target)
    except OSError:
        os.remove(target)
        raise


def _build(builders: list[Any]) -> None:
    for builder in builders:
        header = builder._build_option.precompiled_header
        if isinstance(header, _PutOffHeader):
            with _header_lock:
                path = builder._build_option.precompiled_header = header.build()
            builder._include_dirs_args = builder._include_dirs_args.replace(f"-include {header} ", f"-include {path} ")
        # A linker would write into a file that another process may have loaded.
        Path(builder.get_target_file_path()).unlink(missing_ok=True)
        builder.build()
