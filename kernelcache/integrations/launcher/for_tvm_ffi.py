"""Sends the builds of `tvm_ffi.cpp`, such as `load_inline`, through kernelcache-cc."""

import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from kernelcache.cache.adapter import Adapter
from kernelcache.errors import Cause, Uncacheable
from kernelcache.integrations.launcher import ninja_files
from kernelcache.integrations.launcher.command import ORIGIN

ADAPTER = Adapter(ORIGIN)
_BUILD_FILE = "build.ninja"
_COMPILERS = ("cxx", "cc", "nvcc")


def install(extension: ModuleType) -> None:
    """Hooks into `tvm_ffi.cpp.extension`."""
    ADAPTER.wrap(
        (extension, "_maybe_write", _write),
        (extension, "build_ninja", _build),
        (extension, "_get_cuda_target", _cuda_target),
        library="tvm-ffi",
    )


def _write(original: Callable[..., None], path: str, content: str) -> None:
    if os.path.basename(path) == _BUILD_FILE and not ninja_files.is_built(path, content):
        content = ninja_files.with_launcher(content, *_COMPILERS)
        content = ninja_files.with_revocations(content, ADAPTER.revocations_digest)
    original(path, content)


def _build(original: Callable[..., None], build_dir: str) -> None:
    """ninja skips what is built already, and a recording or `--verify` must see it all."""
    is_hidden = ninja_files.has_run_in(build_dir) and (ADAPTER.is_recording or ADAPTER.is_verifying)
    original(build_dir)
    if not is_hidden:
        return
    content = Path(build_dir, _BUILD_FILE).read_text()
    objects = re.findall(r"^build (\S+): (?:compile|c_compile|compile_cuda) ", content, re.MULTILINE)
    content = re.sub(r"^default .*", f"default {' '.join(objects)}", content, flags=re.MULTILINE)
    if not objects:
        return
    try:
        # Not in its own folder, where another rank may be about to load the library.
        with tempfile.TemporaryDirectory(prefix="kernelcache-cc-") as scratch:
            Path(scratch, _BUILD_FILE).write_text(ninja_files.with_launcher(content, *_COMPILERS))
            original(scratch)
    except (RuntimeError, OSError):
        reason = Uncacheable(f"it is built in {build_dir}, and does not build elsewhere", Cause.LIBRARY_HAD_IT)
        ADAPTER.bypass(os.path.basename(build_dir), reason)


def _cuda_target(original: Callable[..., str]) -> str:
    """Under `prewarm`, gives the option that tvm-ffi would choose on the target's card."""
    if "TVM_FFI_CUDA_ARCH_LIST" not in os.environ and (capability := ADAPTER.prewarm_capability()):
        return "-gencode=arch=compute_{0}{1},code=sm_{0}{1}".format(*capability)
    return original()
