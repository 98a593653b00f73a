"""Keeps TileLang's own caches from hiding a compile. Their keys leave out the headers and the compilers.

Its cubins are never read. A kernel's folder is read only while the files that built it are unchanged, and nothing
has been revoked since, which a stamp in it tells. Nothing from these folders is shared.
"""

import dataclasses
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from kernelcache.cache.adapter import Adapter, Wrapped
from kernelcache.entries.key import digest
from kernelcache.errors import CacheMissError, Cause, Uncacheable
from kernelcache.headers.disk import status_of
from kernelcache.integrations import own_copies, registry
from kernelcache.integrations.launcher.command import ORIGIN
from kernelcache.integrations.launcher.toolchain import PATH_VARIABLES
from kernelcache.support.imports import import_now
from kernelcache.support.job_signals import passed_on

ADAPTER = Adapter("tilelang")
_STAMP = "kernelcache.json"
_VARIABLES = (*PATH_VARIABLES, "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "TL_TEMPLATE_PATH", "TL_CUTLASS_PATH")


class _Build(NamedTuple):
    """One kernel's way through TileLang's cache."""

    log: str
    started_ns: int
    revocations: str
    # Where each stale folder has been moved to.
    set_aside: dict[str, str]


# The autotuner builds in several threads.
_build: ContextVar[_Build | None] = ContextVar("TileLang's build", default=None)


def seams() -> list[Wrapped]:
    """Lists what to wrap."""
    kernels = import_now("tilelang.cache.kernel_cache").KernelCache
    savers = [each for each in (kernels, *kernels.__subclasses__()) if "_save_so_cubin_to_disk" in vars(each)]
    return [
        (kernels, "cached", _cached),
        (kernels, "_load_kernel_from_disk", _load_kernel),
        *((each, "_save_so_cubin_to_disk", _save_library) for each in savers),
        (import_now("tilelang.cache.cuda_binary_cache").CUDABinaryCache, "load", _load_cubin),
        (import_now("tilelang.autotuner.tuner").AutoTuner, "_load_result_from_disk", _load_tuning),
    ]


def is_in_use() -> bool:
    """Whether kernelcache keeps TileLang's builds. If not, TileLang's own caches are left as they are."""
    return not (ADAPTER.is_closed or ADAPTER.keeps_nothing or ADAPTER.cache.settings.disable) and registry.is_on(ORIGIN)


def log_of_headers() -> str:
    """Returns the file in which the launcher is to list the headers of this thread's kernel, or ""."""
    return build.log if (build := _build.get()) else ""


def _must_see_all() -> bool:
    return ADAPTER.is_recording or ADAPTER.is_verifying


def _cached(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    set_aside: dict[str, str] = {}
    with ExitStack() as stack:
        stack.callback(_put_back, set_aside)
        with suppress(OSError):
            log = stack.enter_context(tempfile.NamedTemporaryFile(prefix="kernelcache-headers-"))
            stack.callback(
                _build.reset, _build.set(_Build(log.name, time.time_ns(), ADAPTER.revocations_digest, set_aside))
            )
        try:
            return original(*arguments, **options)
        except Exception:
            if not set_aside or _must_see_all() or ADAPTER.cache.settings.strict:
                raise
    # Without kernelcache, the job would have had the kernel from the folder.
    return original(*arguments, **options)


def _put_back(set_aside: dict[str, str]) -> None:
    """Restores each folder that no new build has replaced, as it may be the only copy."""
    for folder, stale in set_aside.items():
        try:
            os.rename(stale, folder)
        except OSError:
            shutil.rmtree(stale, ignore_errors=True)


def _load_kernel(original: Callable[..., Any], self: Any, key: str, *rest: Any, **more: Any) -> Any:
    with ADAPTER.guard():
        # Newer versions also read from folders that are not theirs to write.
        folder = (getattr(self, "_get_write_cache_path", None) or self._get_cache_path)(key)
        # It may have been filled ahead of time, for a node that cannot build.
        if (build := _build.get()) and is_in_use() and all(_compilers()) and _is_stale(folder):
            # TileLang would not replace it.
            with suppress(OSError):
                os.rename(folder, stale := f"{folder}.{os.urandom(4).hex()}")
                build.set_aside[folder] = stale
    kernel = original(self, key, *rest, **more)
    with ADAPTER.guard():
        if kernel is not None and is_in_use() and not _may_be_read(kernel._tilelang_cache_path):
            reason = Uncacheable("TileLang's folder has it, and it cannot be built again there", Cause.LIBRARY_HAD_IT)
            ADAPTER.bypass(str(kernel.prim_func.attrs["global_symbol"]), reason)
            if _may_be_revoked(kernel._tilelang_cache_path):
                own_copies.warn_of_unchecked(kernel._tilelang_cache_path, "it cannot be built again")
    return kernel


def _is_stale(folder: str) -> bool:
    # One that is missing now may be another rank's new build a moment later.
    return os.path.isdir(folder) and not _may_be_read(folder)


def _save_library(
    original: Callable[..., None], self: Any, kernel: Any, cache_path: str, *rest: Any, **more: Any
) -> None:
    """Adds the stamp to a folder that TileLang is about to publish. This is the last step that builds."""
    original(self, kernel, cache_path, *rest, **more)
    with ADAPTER.guard(), suppress(OSError):
        if (build := _build.get()) and is_in_use():
            headers = sorted(
                {os.path.abspath(os.fsdecode(each)) for each in Path(build.log).read_bytes().split(b"\0")[:-1]}
            )
            if all(status and status.changed_ns < build.started_ns for status in map(status_of, headers)):
                stamp = {"headers": headers, "state": _state_of(headers), "revocations": build.revocations}
                Path(cache_path, _STAMP).write_text(json.dumps(stamp))


def _may_be_read(folder: str) -> bool:
    if _must_see_all() or _may_be_revoked(folder):
        return False
    try:
        stamp = json.loads(Path(folder, _STAMP).read_bytes())
        return bool(stamp["state"] == _state_of(stamp["headers"]))
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _may_be_revoked(folder: str) -> bool:
    """Whether a kernel's folder was written under other revocations than there are now."""
    if not (revocations := ADAPTER.revocations_digest):
        return False
    with suppress(OSError, ValueError, LookupError, TypeError):
        return bool(json.loads(Path(folder, _STAMP).read_bytes())["revocations"] != revocations)
    return True


def _state_of(headers: list[str]) -> str:
    # Not the inode, as the folder may be a volume that outlives its container.
    statuses = [(path, status_of(path)) for path in (*_compilers(), *headers)]
    files = [(path, status and (status.size, status.modified_ns)) for path, status in statuses]
    return digest(ascii((files, [os.environ.get(name) for name in _VARIABLES])).encode())


def _compilers() -> list[str]:
    """Returns the paths of nvcc and of the host's compiler, with "" for one that is missing."""
    nvcc = ""
    with suppress(RuntimeError):
        nvcc = import_now("tilelang.contrib.nvcc").get_nvcc_compiler()
    return [shutil.which(each or "") or "" for each in (nvcc, import_now("tilelang.contrib.cc").get_cplus_compiler())]


def _load_cubin(original: Callable[..., bytes | None], cls: Any, key: str, compile_format: str) -> bytes | None:
    with ADAPTER.guard():
        if is_in_use() and all(_compilers()):
            return None
    return original(cls, key, compile_format)


def _load_tuning(original: Callable[..., Any], self: Any, key: str) -> Any:
    """Takes the autotuner's choice from its folder, but not the winner's binary, which has no stamp."""
    # A fresh node tunes again, so a recording must hold the kernel of every config.
    if _must_see_all() and is_in_use():
        return None
    result = original(self, key)
    if result is None or not (is_in_use() and all(_compilers())):
        return result
    return _rebuilt(self, result)


@passed_on
def _rebuilt(tuner: Any, result: Any) -> Any:
    """Returns a stored tuning result with its kernel built through the cache, or if that fails, as it is."""
    try:
        # The stored one has been through JSON, which makes lists of tuples.
        config = next(each for each in tuner.configs if json.loads(json.dumps(each)) == result.config)
        kernel = tuner._ensure_jit_functions()[0](**config)
        kernel = kernel.update_tuner_result(latency=result.latency, config=config, ref_latency=result.ref_latency)
        return dataclasses.replace(result, kernel=kernel, libcode=kernel.get_kernel_source())
    except CacheMissError:
        raise
    except Exception:
        reason = Uncacheable("the autotuner's folder has it, and it cannot be built again", Cause.LIBRARY_HAD_IT)
        ADAPTER.bypass(str(result.func.attrs["global_symbol"]), reason)
        return result
