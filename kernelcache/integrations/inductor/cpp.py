"""Caches the libraries that Inductor builds from C++, and puts its precompiled header off until one must be built."""

import contextvars
import ctypes
import functools
import os
import sys
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kernelcache.cache.claim import Claim
from kernelcache.entries.entry import BINARY, Entry
from kernelcache.integrations.inductor import cpp_comparing, cpp_key, describing
from kernelcache.integrations.inductor.torch_state import ADAPTER
from kernelcache.support.imports import import_now
from kernelcache.support.locks import Lock

Original = Callable[..., Any]

# The name of the kernel that CppCodeCache is loading.
_kernel = contextvars.ContextVar("kernelcache_kernel", default="")
# Each of its CppBuilders' context. Torch builds on a thread pool, where its settings' variables do not follow it.
_contexts: "weakref.WeakKeyDictionary[Any, contextvars.Context]" = weakref.WeakKeyDictionary()
# The libraries that this process has dealt with. Torch asks twice for each.
_finished: set[str] = set()
# Without it, each thread of the pool would preprocess the header to learn its name.
_header_lock = Lock()


class _PutOffHeader(str):
    """Stands for a precompiled header's path in a command. Building one takes seconds, which a hit does not need."""

    build: Callable[[], str]


def load_library(original: Original, *arguments: Any, **options: Any) -> Any:
    """Wraps `CppCodeCache.load_async`, all of whose builds go through `build_library`."""
    token = _kernel.set("")
    with ADAPTER.guard():
        _kernel.set(describing.cpp_kernel_name())
    try:
        return original(*arguments, **options)
    finally:
        _kernel.reset(token)


def note_context(original: Original, self: Any, *rest: Any, **more: Any) -> None:
    """Remembers for which kernel, and under which settings, a CppBuilder was made."""
    original(self, *rest, **more)
    if _kernel.get():
        _contexts[self] = contextvars.copy_context()


def put_off_header(original: Original, header: str, *rest: Any, **more: Any) -> str:
    """Returns a stand-in for a kernel's precompiled header."""
    if not _kernel.get():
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
        codecache = sys.modules["torch._inductor.codecache"]
        # Torch's own lock, since a process without the adapter may share the folder.
        with import_now("torch.utils._filelock").FileLock(lock_path, timeout=codecache.LOCK_TIMEOUT):
            _contexts[builders[-1]].copy().run(_obtain, builders, target)
        _finished.add(target)


def _obtain(builders: list[Any], target: str) -> None:
    claims: list[Claim] = []

    def start(claim: Claim) -> None:
        claims.append(claim)
        _start_afresh(builders, claim)

    def build() -> None:
        if not os.path.exists(target):
            header_seconds = _build_what_is_missing(builders)
            for claim in claims:
                claim.discount(header_seconds)

    ADAPTER.run(
        _kernel.get(),
        key=lambda: cpp_key.key_of(builders),
        load=lambda entry: _unpack(entry, target),
        on_miss=start,
        build=build,
        save=lambda _: {BINARY: Path(target), **cpp_comparing.files_of(builders)},
        comparable=cpp_comparing.sections_of,
    )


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


def _start_afresh(builders: list[Any], claim: Claim) -> None:
    """Removes what torch's folder has of a library that is to be shared, since nothing says how that was built."""
    for builder in builders:
        Path(builder.get_target_file_path()).unlink(missing_ok=True)
    if claim.set_aside:
        cpp_comparing.build_like(claim.set_aside, builders)


def _build_what_is_missing(builders: list[Any]) -> float:
    """Runs the builders. Returns how long they waited for the precompiled header, which all kernels share."""
    header_seconds = 0.0
    for builder in builders:
        if os.path.exists(builder.get_target_file_path()):
            continue
        header = builder._build_option.precompiled_header
        if isinstance(header, _PutOffHeader):
            started = time.perf_counter()
            with _header_lock:
                path = builder._build_option.precompiled_header = header.build()
            header_seconds += time.perf_counter() - started
            builder._include_dirs_args = builder._include_dirs_args.replace(f"-include {header} ", f"-include {path} ")
        builder.build()
    return header_seconds
