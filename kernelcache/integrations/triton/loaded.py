"""Notes the kernels that the job itself has put in Triton's folder, by loading a torch.compile graph that holds them.

Those need no other proof. Inductor's compile workers look for them too, so the notes are files, in a folder that the
workers learn of through a variable.
"""

import dataclasses
import importlib.abc
import importlib.util
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelcache.entries.key import digest
from kernelcache.integrations.triton.origin import ADAPTER
from kernelcache.support import forks

_BUNDLER = "torch._inductor.triton_bundler"
_VARIABLE = "_KERNELCACHE_LOADED_KERNELS"


def install() -> None:
    """Watches Inductor's bundler: now if it is imported, and otherwise from its import on. It can be called again."""
    module = sys.modules.get(_BUNDLER)
    if hasattr(module, "TritonBundler"):
        _watch(sys.modules[_BUNDLER])
    elif not any(isinstance(each, _AfterImport) for each in sys.meta_path):
        sys.meta_path.insert(0, _AfterImport())


def is_loaded(group: Mapping[str, str]) -> bool:
    """Whether a kernel's files, by their paths, are as a graph of this job brought them."""
    notes = os.environ.get(_VARIABLE)
    with suppress(OSError):
        return bool(notes) and all(os.path.exists(_note(path, Path(path).read_bytes())) for path in group.values())
    return False


class _AfterImport(importlib.abc.MetaPathFinder):
    """Has the other finders find the bundler, and watches it once it has run."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        """Returns the bundler's spec, and None for any other module."""
        if name != _BUNDLER:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        if spec is not None:
            run = spec.loader.exec_module

            def run_and_watch(module: ModuleType) -> None:
                run(module)
                if module.__name__ == _BUNDLER:
                    _watch(module)

            with suppress(AttributeError):
                spec.loader.exec_module = run_and_watch
        return spec


@cache
def _watch(module: ModuleType) -> None:
    with ADAPTER.guard():
        ADAPTER.wrap((module.TritonBundler, "read_and_emit", _emit), library="torch")
        if _VARIABLE not in os.environ:
            notes, process = os.path.join(tempfile.gettempdir(), f"kernelcache-{os.urandom(12).hex()}"), os.getpid()
            os.environ[_VARIABLE] = notes
            forks.at_any_exit(lambda: shutil.rmtree(notes, ignore_errors=True) if os.getpid() == process else None)


def _emit(original: Callable[..., Any], bundle: Any) -> Any:
    """Lets torch write a graph's kernels. Where Triton's folder has one already torch keeps that, so it is replaced."""
    with ADAPTER.guard():
        bundle = _without_strangers(bundle)
    result = original(bundle)
    # None means that bundling is off, and that nothing was written.
    if result is not None:
        with ADAPTER.guard():
            for kernel in bundle.kernel_artifacts:
                _put_in_place(kernel)
    return result


def _without_strangers(bundle: Any) -> Any:
    """Drops the launchers that would read a cubin from Triton's folder that the graph does not bring."""
    brought = {(each.device, each.kernel_hash) for each in bundle.kernel_artifacts}
    name_of = sys.modules["torch._inductor.runtime.runtime_utils"].triton_hash_to_path_key

    def is_stranger(result: Any) -> bool:
        place = result.compile_meta.get("device", 0), name_of(result.kernel.hash)
        return place not in brought and os.path.exists(_folder_of(*place))

    kept = [each for each in bundle.static_autotuners if not any(map(is_stranger, each.kernel.compile_results))]
    return dataclasses.replace(bundle, static_autotuners=kept)


def _put_in_place(kernel: Any) -> None:
    folder = _folder_of(kernel.device, kernel.kernel_hash)
    os.makedirs(os.environ[_VARIABLE], mode=0o700, exist_ok=True)
    for artifact in kernel.artifacts:
        path, content = Path(folder, artifact.filename), artifact.payload
        if path.suffix == ".json":
            content = content.replace(sys.modules[_BUNDLER].TritonBundler._REPLACE_BYTES, folder.encode())
        if not path.exists() or path.read_bytes() != content:
            # Another rank may be reading it.
            new = Path(f"{folder}.{os.urandom(8).hex()}")
            new.write_bytes(content)
            new.replace(path)
        Path(_note(str(path), content)).touch()


def _folder_of(device: int, name: str) -> str:
    return os.path.join(sys.modules[_BUNDLER].triton_cache_dir(device), name)


def _note(path: str, content: bytes) -> str:
    """Names the empty file which says that a graph has brought this content to this path."""
    return os.path.join(os.environ[_VARIABLE], digest(os.fsencode(path) + content).partition(":")[2])
