"""Keeps a rehearsal out of the libraries' own caches, even those that the script names. Real jobs read them unchecked.

This does not depend on the adapters, so it holds after one of them has stepped aside.
"""

import os
import sys
from collections.abc import Callable
from typing import Any

from kernelcache.cache.adapter import Adapter
from kernelcache.integrations.stand_in.building import ORIGIN
from kernelcache.support import rehearsal

# One that has a kernel already would also hide its compile from the next prewarm.
_FOLDER_VARIABLES = (
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "PYTORCH_KERNEL_CACHE_PATH",
    "TILELANG_CACHE_DIR",
    "CUTE_DSL_CACHE_DIR",
    "QUACK_CACHE_DIR",
    "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR",
)


def moved_folders() -> dict[str, str]:
    """Makes a folder for each library in the rehearsal's, and returns the variables that name them."""
    for name in _FOLDER_VARIABLES:
        os.makedirs(rehearsal.folder_for(name), exist_ok=True)
    # TunableOp would write its timings to the working directory.
    tunable = {"PYTORCH_TUNABLEOP_ENABLED": "0", "PYTORCH_TUNABLEOP_FILENAME": rehearsal.folder_for("tunable.csv")}
    return {name: rehearsal.folder_for(name) for name in _FOLDER_VARIABLES} | tunable


def divert(module: Any) -> None:
    """Acts on a module that the start-up hook awaits in a rehearsal, before another module imports from it."""
    if module.__name__ == "torch._inductor.runtime.cache_dir_utils":
        Adapter(ORIGIN).wrap((module, "cache_dir", _inductors_folder), (module, "triton_cache_dir", _tritons_folder))
    elif module.__name__ == "torch._inductor.remote_cache":
        Adapter(ORIGIN).wrap((module, "create_cache", _only_if_local))
    elif module.__name__ == "torch.compiler._cache":
        Adapter(ORIGIN).wrap((module.CacheArtifactManager, "record_artifact", _only_if_watched))
    elif module.__name__ == "torch.cuda.tunable":
        Adapter(ORIGIN).wrap((module, "set_filename", _in_own_folder))
    elif module.__name__ == "vllm.envs":
        # Besides compiled graphs, that folder has timings and facts about the cards.
        module.environment_variables["VLLM_CACHE_ROOT"] = lambda: rehearsal.folder_for("VLLM_CACHE_ROOT")
    elif module.__name__ == "vllm.compilation.backends":
        Adapter(ORIGIN).wrap((module.VllmBackend, "__call__", _in_vllms_root))
    # Either of Triton and torch may come first. A knob that is set outweighs its variable.
    elif knobs := sys.modules.get("triton.knobs"):
        knobs.cache.dir = rehearsal.folder_for("TRITON_CACHE_DIR")


def _inductors_folder(original: Callable[..., str]) -> str:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = rehearsal.folder_for("TORCHINDUCTOR_CACHE_DIR")
    return original()


def _tritons_folder(original: Callable[..., str], device: int) -> str:
    os.environ["TRITON_CACHE_DIR"] = rehearsal.folder_for("TRITON_CACHE_DIR")
    return original(device)


def _in_own_folder(original: Callable[..., None], filename: str, *rest: Any, **more: Any) -> None:
    original(rehearsal.folder_for("tunable.csv"), *rest, **more)


def _in_vllms_root(original: Callable[..., Any], self: Any, *rest: Any, **more: Any) -> Any:
    """Wraps the compile of a model. With no folder named for its graphs, vLLM makes one under its root."""
    if not self.compilation_config.cache_dir.startswith(rehearsal.folder_for("VLLM_CACHE_ROOT")):
        self.compilation_config.cache_dir = ""
    return original(self, *rest, **more)


def _only_if_watched(original: Callable[..., None], *arguments: Any, **options: Any) -> None:
    """Wraps an addition to Mega-Cache's file. Only the adapter knows which graphs are free of the stand-in."""
    if not Adapter("inductor").is_closed:
        original(*arguments, **options)


def _only_if_local(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return original(*arguments, **options) if options.get("local_cache_cls") else None
