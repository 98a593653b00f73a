"""Notes the kernels that the job itself has put in Triton's folder, by loading a torch.compile graph that holds them.

Those need no other proof. Inductor's compile workers look for them too, so they are `worker_notes`.
"""

import dataclasses
import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelcache.entries.key import digest
from kernelcache.integrations import worker_notes
from kernelcache.integrations.triton.origin import ADAPTER

_BUNDLER = "torch._inductor.triton_bundler"


def install() -> None:
    """Watches Inductor's bundler: now if it is imported, and otherwise from its import on. It can be called again."""
    module = sys.modules.get(_BUNDLER)
    if hasattr(module, "TritonBundler"):
        _watch(sys.modules[_BUNDLER])
    elif not any(isinstance(each, _AfterImport) for each in sys.meta_path):
        sys.meta_path.insert(0, _AfterImport())


def is_loaded(group: Mapping[str, str]) -> bool:
    """Whether a kernel's files, by their paths, are as a graph of this job brought them."""
    with suppress(OSError):
        return all(_line(path, Path(path).read_bytes()) in _note_beside(path) for path in group.values())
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
        worker_notes.start()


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
    folder, lines = _folder_of(kernel.device, kernel.kernel_hash), []
    os.makedirs(folder, exist_ok=True)
    for artifact in kernel.artifacts:
        path, content = Path(folder, artifact.filename), artifact.payload
        if path.suffix == ".json":
            content = content.replace(sys.modules[_BUNDLER].TritonBundler._REPLACE_BYTES, folder.encode())
        if not path.exists() or path.read_bytes() != content:
            # Another rank may be reading it.
            new = Path(f"{folder}.{os.urandom(8).hex()}")
            new.write_bytes(content)
            new.replace(path)
        lines.append(_line(str(path), content))
    worker_notes.add(f"{kernel.kernel_hash}.loaded", "".join(lines))


def _folder_of(device: int | None, name: str) -> str:
    # Under `compile_on_one_rank` a kernel names no device, and is loaded from the current one's folder.
    if device is None and (cuda := sys.modules["torch.cuda"]).is_initialized():
        device = cuda.current_device()
    return os.path.join(sys.modules[_BUNDLER].triton_cache_dir(device), name)


def _note_beside(path: str) -> str:
    """Returns the note on the kernel that a file belongs to."""
    return worker_notes.read(f"{Path(path).parent.name}.loaded") or ""


def _line(path: str, content: bytes) -> str:
    """Writes the line of a note which says that a graph has brought this content to this path."""
    return f"{digest(os.fsencode(path) + content)}\n"
