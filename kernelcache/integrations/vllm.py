"""Keeps vLLM's own files of compiled graphs from hiding those graphs from a recording, a prewarm or `run --verify`.

Those files are not proven, so they are never shared, and any other run uses them as it would alone. The graphs
themselves go through the adapter for Inductor.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kernelcache.cache.adapter import Adapter

ADAPTER = Adapter("vllm")


def install(module: ModuleType) -> None:
    """Hooks into the module that loads a whole model's file, or into the one that loads each graph's."""
    library = f"vllm {getattr(sys.modules['vllm'], '__version__', '')}".strip()
    if module.__name__.endswith(".decorators"):
        ADAPTER.wrap((module, "_try_load_aot_compiled_fn", _load), library=library)
    else:
        ADAPTER.wrap((module.CompilerManager, "load", _load), library=library)


def _load(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Wraps the loading of one of vLLM's files. After None, vLLM compiles."""
    return None if ADAPTER.is_recording or ADAPTER.is_verifying else original(*arguments, **options)
