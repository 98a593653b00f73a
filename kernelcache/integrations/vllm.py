"""Keeps vLLM's own files of compiled graphs from hiding those graphs from a recording, a prewarm or `run --verify`.

Those files are not proven, so they are never shared, and any other run uses them as it would alone. The graphs
themselves go through the adapter for Inductor. A file from before a revocation is written again.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from kernelcache.cache.adapter import Adapter
from kernelcache.integrations import own_copies
from kernelcache.integrations.launcher import wiring
from kernelcache.integrations.startup.sitecustomize import after_import

ADAPTER = Adapter("vllm")
# What was revoked when each whole model began to compile, by the path of its file.
_compiling: dict[str, str] = {}


def install(module: ModuleType) -> None:
    """Hooks into the module that loads a whole model's file, or into the one that loads each graph's."""
    library = f"vllm {getattr(sys.modules['vllm'], '__version__', '')}".strip()
    # It has a copy of DeepGEMM, which the start-up hook does not await.
    after_import("vllm.third_party.deep_gemm", "revocations", lambda _: wiring.move_deep_gemms_folder())
    if module.__name__.endswith(".decorators"):
        ADAPTER.wrap(
            (module, "_try_load_aot_compiled_fn", _load_model),
            (module, "_support_torch_compile", partial(_decorate, library)),
            library=library,
        )
    else:
        ADAPTER.wrap((module.CompilerManager, "load", _load_graph), library=library)


def _load_model(original: Callable[..., Any], model: Any, path: str, /) -> Any:
    """Wraps the loading of a whole model's file. After None, vLLM compiles."""
    _compiling[path] = ADAPTER.revocations_digest
    if own_copies.is_in_doubt(ADAPTER, path):
        if os.access(os.path.dirname(path), os.W_OK):
            return None
        own_copies.warn_of_unchecked(path, "its folder is read-only")
    return None if _must_see_all() else original(model, path)


def _decorate(library: str, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Wraps the decorator that gives a model's class its method for saving that file."""
    decorated = original(*arguments, **options)
    with ADAPTER.guard():
        ADAPTER.wrap((decorated, "save_aot_compiled_function", _save_model), library=library)
    return decorated


def _save_model(original: Callable[..., None], self: Any) -> None:
    # vLLM only logs a failure to save.
    counter = sys.modules["vllm.compilation.counter"].compilation_counter
    saved_before = counter.num_aot_artifacts_saved
    original(self)
    with ADAPTER.guard():
        if counter.num_aot_artifacts_saved > saved_before:
            own_copies.mark(self._aot_compilation_path, _compiling.get(self._aot_compilation_path, ""))


def _load_graph(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Wraps the loading of one graph's file, which vLLM tries only where it has none of the whole model."""
    return None if ADAPTER.revocations_digest or _must_see_all() else original(*arguments, **options)


def _must_see_all() -> bool:
    return ADAPTER.is_recording or ADAPTER.is_verifying
